"""When `compress` takes a basis, what it gains, and how it resumes."""

import json

import numpy as np
import pytest
from layouts import BF16, contents, every_row, relative_error, save, save_checkpoint
from tiny_bases import sloping_rows

import gramlet
from gramlet import GramletError
from gramlet._codecs.basis import Basis
from gramlet._compress import choice

SHAPE = 8000, 64


def compress(rows, folder, **options):
    if rows is not None:
        np.save(folder / "t.npy", rows.astype(np.float32))
    return gramlet.compress(folder / "t.npy", folder / "pack", effort="fast", **options)


@pytest.mark.parametrize(
    ("draw", "most"),
    [
        (lambda rng: rng.standard_t(3, SHAPE), 0.078),
        (lambda rng: rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.05), 0.078),
        (lambda rng: rng.normal(size=SHAPE) * np.where(np.arange(64) == 7, 30, 1), 0.02),
    ],
    ids=["heavy tails", "sparse", "an outlier column"],
)
def test_uneven_rows_get_a_basis_unasked(draw, most, rng, tmp_path):
    rows = draw(rng)
    pack = compress(rows, tmp_path)
    assert relative_error(every_row(pack["t"]), rows) < most
    (table,) = gramlet.inspect(pack)["tables"]
    coded = table["bytes"] - table["exact_rows"] * (8 + 4 * 64)
    assert gramlet.plan(tmp_path / "t.npy")["formats"][1]["bytes"] == coded < 1.04 * 8000 * 18
    assert table["exact_rows"] < 20


@pytest.mark.parametrize(
    "draw",
    [lambda rng: rng.normal(3, 1, SHAPE), lambda rng: rng.standard_t(3, (300, 64))],
    ids=["Gaussian", "too short to pay for one"],
)
def test_other_rows_keep_the_plain_code_and_are_never_fitted(draw, rng, tmp_path, monkeypatch):
    monkeypatch.delattr(choice, "fit_basis")
    manifest = json.loads((compress(draw(rng), tmp_path).path / "manifest.json").read_text())
    assert manifest["tables"][0]["program"] and not manifest["tables"][0]["basis"]


@pytest.mark.parametrize("options", [{}, {"bits": 1}, {"bits": 4}, {"ladder": 2}], ids=str)
def test_a_long_gaussian_table_is_never_fitted(options, rng, tmp_path, monkeypatch):
    monkeypatch.delattr(choice, "fit_basis")
    pack = compress(rng.normal(size=(100_000, 64)), tmp_path, **options)
    assert not gramlet.inspect(pack)["tables"][0]["bases"]


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"ladder": 2}], ids=str)
def test_a_short_table_gets_a_costly_basis_if_the_plain_code_would_ruin_it(options, rng, tmp_path):
    rows = rng.normal(size=(1000, 256)) * np.where(np.arange(256) < 4, 30, 1)
    table = compress(rows, tmp_path, **options)["t"]
    assert relative_error(table.lookup(np.arange(1000), level=1), rows) < 0.05


def test_a_table_that_would_be_lost_is_refused_unless_the_plain_code_is_asked_for(tmp_path):
    rows = np.eye(64, 2048)  # too short for a basis
    with pytest.raises(GramletError, match="most of t would be lost"):
        compress(rows, tmp_path)
    assert not (tmp_path / "pack").exists()
    assert relative_error(every_row(compress(rows, tmp_path, basis=False)["t"]), rows) > 0.5


def test_a_table_is_refused_even_if_its_sample_hides_the_loss(rng, tmp_path):
    rows = rng.normal(size=(200, 512)) * np.where(np.arange(512) < 4, 30, 1)
    rows[0] = 20 * rng.normal(size=512)  # compresses well, and has most of the sample's energy
    with pytest.raises(GramletError, match=r"most of t would be lost: its error would be about 0\.[78]"):
        compress(rows, tmp_path)
    assert not (tmp_path / "pack").exists()


def test_a_basis_that_a_faulty_library_fitted_is_refused(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(Basis, "inverse", lambda basis, inverse=Basis.inverse: -inverse(basis))
    with pytest.raises(GramletError, match="most of t would be lost"):
        compress(rng.normal(size=SHAPE), tmp_path, basis=True)


def test_a_slope_too_gentle_to_pay_is_tried_and_left(rng, tmp_path):
    rows = rng.normal(size=(3000, 64)) * np.geomspace(1, 2.2, 64)
    assert not gramlet.inspect(compress(rows, tmp_path))["tables"][0]["bases"]


def test_a_table_of_zeros_comes_back_as_zeros(tmp_path):
    assert not every_row(compress(np.zeros((100, 32)), tmp_path, bits=2.5)["t"]).any()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((40, 64), {"basis": True}, "too short for a basis"),
        ((40, 64), {"bits": 5}, "too short for a basis"),
        ((2, 4104), {"bits": 2.5}, "too wide for a basis"),
        ((40, 8), {"ladder": 2, "basis": True}, "too short for a ladder with a basis"),
        ((40, 8), {"bits": float("nan")}, "bits must be a number from 1 to 6"),
        ((40, 8), {"ladder": 2, "signs": True, "basis": True}, "cannot be combined with --basis"),
    ],
)
def test_what_cannot_have_a_basis_is_named(shape, options, message, rng, tmp_path):
    with pytest.raises(GramletError, match=message):
        compress(rng.normal(size=shape), tmp_path, **options)
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize("basis", [True, False])
def test_resuming_keeps_the_first_choice_wherever_it_runs(basis, rng, tmp_path, small_parts, monkeypatch):
    """The second machine would fit another basis, or judge otherwise whether one pays."""

    def stop(done, total):
        if done >= 640:
            raise KeyboardInterrupt

    monkeypatch.setattr(choice, "WORTHWHILE", 0.1 if basis else 0.999)
    expected = contents(compress(sloping_rows(rng, 1500, 64), tmp_path).path)
    assert ("table-000.basis.safetensors" in expected) == basis
    (tmp_path / "pack").rename(tmp_path / "clean")
    with pytest.raises(KeyboardInterrupt):
        compress(None, tmp_path, progress=stop)
    monkeypatch.setattr(choice, "WORTHWHILE", 0.1)
    monkeypatch.setattr("gramlet._codecs.fitting.LONGEST_QUANTILE", 0.5)
    monkeypatch.delattr(np.linalg, "inv")
    assert contents(compress(None, tmp_path).path) == expected


def test_the_fit_of_another_table_in_the_same_file_is_not_taken(rng, tmp_path, small_parts):
    def stop(done, total):
        if done:
            raise KeyboardInterrupt

    tables = {
        "a": sloping_rows(rng, 300, 64),
        "b": sloping_rows(rng, 300, 64),
        "c": sloping_rows(rng, 300, 32),
    }
    source, options = save(tmp_path / "t.safetensors", tables), {"bits": 2.5, "effort": "fast"}
    for name in "bc":
        with pytest.raises(KeyboardInterrupt):
            gramlet.compress(source, tmp_path / name, tensor="a", progress=stop, **options)
        with pytest.raises(GramletError, match="unfinished pack of other tables"):
            gramlet.compress(source, tmp_path / name, tensor=name, **options)
        pack = gramlet.compress(source, tmp_path / name, tensor=name, overwrite=True, **options)
        assert contents(pack.path) == contents(
            gramlet.compress(source, tmp_path / f"{name}2", tensor=name, **options).path
        )


def test_gemmas_slices_are_coded_apart(rng, tmp_path):
    name, rows = "model.embed_tokens_per_layer.weight", rng.normal(size=(200, 3, 64)) * [[30], [1], [0.03]]
    config = {"hidden_size_per_layer_input": 64, "num_hidden_layers": 3, "vocab_size_per_layer_input": 200}
    save_checkpoint(
        tmp_path / "model", config, {"model.safetensors": {name: rows.reshape(200, -1).astype(BF16)}}
    )
    pack = gramlet.compress(tmp_path / "model", tmp_path / "pack")
    back = every_row(pack[name]).reshape(rows.shape)
    assert max(relative_error(back[:, layer], rows[:, layer]) for layer in range(3)) < 0.078
    assert gramlet.inspect(pack)["bytes"] == 200 * 3 * 18


def test_a_ladders_basis_is_chosen_for_its_first_level(rng, tmp_path):
    rows = rng.standard_normal((10_000, 256)) * np.where(np.arange(256) < 96, 3.5, 1)
    pack = gramlet.compress(rows, tmp_path / "pack", ladder=4, effort="fast")
    assert gramlet.inspect(pack)["tables"][0]["level_errors"][0] < 0.2
