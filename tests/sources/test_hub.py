"""Sources and packs on the Hub, served by a mock on this machine."""

import layouts
import numpy as np
import pytest
from layouts import every_row

import gramlet
from gramlet import GramletError


def data_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_only_the_tables_are_fetched_and_all_at_one_commit(hub, tmp_path, rng):
    layouts.deepseek(tmp_path / "old", rng)
    layouts.deepseek(tmp_path / "new", rng)
    commit = hub.publish("org/model", tmp_path / "old")
    hub.faults += [503, "drop", 429]
    gramlet.compress(
        "org/model", tmp_path / "a", progress=lambda *_: hub.publish("org/model", tmp_path / "new")
    )
    gramlet.compress(tmp_path / "old", tmp_path / "b")

    assert data_files(tmp_path / "a") == data_files(tmp_path / "b")
    assert not hub.faults
    assert (
        {request.revision for request in hub.requests}
        == {commit}
        == {gramlet.inspect(tmp_path / "a")["revision"]}
    )
    assert not any("00001" in request.file for request in hub.requests)
    assert max(request.bytes for request in hub.requests) == 508 * 256  # a table, never a whole file


def test_resuming_after_a_push_names_the_old_revision(hub, tmp_path, rng):
    layouts.deepseek(tmp_path / "old", rng)
    layouts.deepseek(tmp_path / "new", rng)
    commit = hub.publish("org/model", tmp_path / "old")
    with pytest.raises(ZeroDivisionError):
        gramlet.compress("org/model", tmp_path / "pack", progress=lambda done, total: done and 1 / 0)
    hub.publish("org/model", tmp_path / "new")
    with pytest.raises(GramletError, match=f"--revision {commit}"):
        gramlet.compress("org/model", tmp_path / "pack")
    assert len(gramlet.compress("org/model", tmp_path / "pack", revision=commit)) == 2


@pytest.mark.parametrize(
    ("repo", "faults", "message"),
    [
        ("org/other", [], "neither a local path nor a Hub model"),
        ("org/model", [503] * 20, "could not read .*503"),
        ("org/model", ["whole"], "other bytes"),
    ],
)
def test_a_failing_hub_is_named(repo, faults, message, hub, tmp_path, rng):
    layouts.longcat(tmp_path / "model", rng)
    hub.publish("org/model", tmp_path / "model")
    hub.faults += faults
    with pytest.raises(GramletError, match=message):
        gramlet.plan(repo)


def test_a_pack_opens_from_the_hub(hub, tmp_path, rng):
    np.save(tmp_path / "t.npy", rng.normal(1, 1, (500, 64)))
    local = gramlet.compress(tmp_path / "t.npy", tmp_path / "pack")
    hub.publish("org/pack", tmp_path / "pack")
    assert gramlet.inspect("org/pack") == gramlet.inspect(tmp_path / "pack")
    assert [request.file for request in hub.requests] == ["manifest.json"]
    assert np.array_equal(every_row(gramlet.open("org/pack")["t"]), every_row(local["t"]))
