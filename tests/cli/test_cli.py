"""The commands, as a user types them."""

import json

import numpy as np
import pytest

import gramlet
from gramlet._cli import display


def test_a_table_from_plan_to_decompress(cli, tmp_path, rng):
    source, pack = tmp_path / "[bold]rows.npy", tmp_path / "pack"
    np.save(source, rng.standard_normal((3000, 128), np.float32))
    planned = json.loads(cli("plan", source, "--json").stdout)["formats"]
    planned = next(row for row in planned if (row["bits"], row["effort"]) == (3, "default"))

    written = cli("compress", source, pack, "--bits", 3, "--threads", 1).stdout
    assert "[bold]rows" in written
    assert "1.5 MB to 150.0 kB" in written
    assert f"{gramlet.isa()} kernels on 1 thread" in written
    (table,) = json.loads(cli("inspect", pack, "--json").stdout)["tables"]
    assert table["bytes"] == planned["bytes"] == 3000 * 50
    assert table["error"] == pytest.approx(planned["error"], rel=0.02)
    assert "is whole" in cli("verify", pack).stdout
    cli("decompress", pack, tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").stat().st_size > 3000 * 128 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compress none.npy out", "none.npy does not exist"),
        ("compress none.npy out --bits 7", "bits must be a number from 1 to 6"),
        ("compress none.npy out --bits 2.5 --no-basis", "without a basis, bits must be 1, 2, 3 or 4"),
        ("compress none.npy out --effort most", "effort must be fast, default or best"),
        ("compress none.npy out --threads 0", "threads must be an integer from 1"),
        ("plan .", "holds no .safetensors, .npy or .gguf file"),
        ("verify .", "is not a pack"),
    ],
)
def test_a_failure_is_one_line(cli, arguments, message):
    result = cli(*arguments.split(), status=1)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("make", "finding"),
    [
        (lambda rng, rows: rows, None),
        (lambda rng, rows: rng.standard_t(3, rows.shape), "heavy tails"),
        (lambda rng, rows: rows[:, :16] @ rng.normal(size=(16, 64)) + 0.1 * rows, "correlated columns"),
        (lambda rng, rows: rows * rng.lognormal(size=(1000, 1)), "uneven norms"),
        (lambda rng, rows: rows[np.arange(1000) // 2] + 0.1 * rng.normal(size=rows.shape), "similar rows"),
    ],
)
def test_plan_tells_rows_that_break_the_premise(make, finding, tmp_path, rng):
    np.save(tmp_path / "t.npy", make(rng, rng.normal(size=(1000, 64))))
    findings = gramlet.plan(tmp_path / "t.npy")["tables"][0]["premise"]["findings"]
    assert [text.split(":")[0] for text in findings][:1] == ([finding] if finding else [])


def test_a_wide_table_is_split_and_no_figure_is_broken(monkeypatch, capsys):
    monkeypatch.setattr(display, "PIPE_COLUMNS", 40)
    display.print_table(["table", "first", "second"], [["rows", "0.123 [0.111, 0.135]", "45.6 [40.1, 50.2]"]])
    lines = [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("rows")
    ]
    assert lines == ["rows 0.123 [0.111, 0.135]", "rows 45.6 [40.1, 50.2]"]
