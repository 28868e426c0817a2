"""The commands, as a user types them."""

import json
import os
import queue
import shlex
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import typer
from platforms import IS_WINDOWS
from safetensors.numpy import save_file
from typer.testing import CliRunner

import gramlet
from gramlet._cli import COMMANDS, app, display


def test_a_table_from_plan_to_decompress(cli, tmp_path, rng):
    source, pack = tmp_path / "[bold]rows.npy", tmp_path / "pack"
    np.save(source, rng.standard_normal((3000, 128), np.float32))
    planned = json.loads(cli("plan", source, "--json").stdout)["formats"]
    planned = next(row for row in planned if (row["bits"], row["effort"]) == (3, "default"))

    written = cli("compress", source, pack, "--bits", 3, "--threads", 1).stdout
    assert "[bold]rows" in written
    assert "1.5 MB to 150.0 kB" in written
    assert f"{gramlet.isa()} kernels on 1 thread" in " ".join(written.split())
    (table,) = json.loads(cli("inspect", pack, "--json").stdout)["tables"]
    assert table["bytes"] == planned["bytes"] == 3000 * 50
    assert table["error"] == pytest.approx(planned["error"], rel=0.02)
    assert "is intact" in cli("verify", pack).stdout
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
        ("train a.txt --out=", "an argument is empty"),
    ],
)
def test_a_failure_is_one_line(cli, arguments, message):
    result = cli(*arguments.split(), status=1)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_wide_table_is_split_and_no_figure_is_broken(monkeypatch, capsys):
    monkeypatch.setattr(display, "COLUMNS", 40)
    display.print_table(["table", "first", "second"], [["rows", "0.123 [0.111, 0.135]", "45.6 [40.1, 50.2]"]])
    lines = [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("rows")
    ]
    assert lines == ["rows 0.123 [0.111, 0.135]", "rows 45.6 [40.1, 50.2]"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    shown = CliRunner().invoke(app, [name, "-h"]).output
    examples = [shlex.split(line) for line in shown.partition("Example:")[2].strip().splitlines()]
    assert examples and max(map(len, shown.splitlines())) <= 100
    for program, command, *arguments in examples:
        assert (program, command) == ("gramlet", name)
        typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.fixture
def layers(tmp_path, rng):
    names = [f"{'a.long.path.' * 5}layers.{n}.{part}.weight" for n in (0, 1) for part in ("embed", "proj")]
    save_file(
        {name: rng.standard_normal((300, 32), np.float32) for name in names}, tmp_path / "m.safetensors"
    )
    return tmp_path / "m.safetensors", names


def test_a_pattern_chooses_tensors_and_the_output_fits(layers, tmp_path):
    source, names = layers
    shown = CliRunner().invoke(
        app, ["compress", str(source), str(tmp_path / "pack"), "--tensor", "*.embed.*"]
    )
    assert list(gramlet.open(tmp_path / "pack")) == [names[0], names[2]]
    report, _, steps = shown.output.partition("Next:")
    assert "zeros would give 1" in report and "gramlet.open" in steps
    assert max(len(line) for line in report.splitlines() if str(tmp_path) not in line) <= 100
    with pytest.raises(gramlet.GramletError, match=r"no matrix of .* matches \*head\*"):
        gramlet.compress(source, tmp_path / "other", tensor="*head*")


def test_a_pattern_does_not_pass_over_an_absent_shard(tmp_path, rng):
    save_file({"a.embed.weight": rng.standard_normal((300, 32), np.float32)}, tmp_path / "1.safetensors")
    files = {"a.embed.weight": "1.safetensors", "b.embed.weight": "2.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(gramlet.GramletError, match="lacks the shard 2"):
        gramlet.compress(tmp_path, tmp_path / "pack", tensor="*embed*")


def test_a_finished_job_is_done_only_if_nothing_has_changed(tmp_path, rng):
    source, pack = tmp_path / "rows.npy", tmp_path / "pack"
    np.save(source, rng.standard_normal((3000, 32), np.float32))
    (twin := tmp_path / "twin").mkdir()
    np.save(twin / source.name, np.load(source) * (np.arange(3000) != 5).astype("f4")[:, None])
    first, again = (CliRunner().invoke(app, ["compress", str(source), str(pack)]) for _ in range(2))
    assert "Wrote" in first.output and again.exit_code == 0
    assert "is already complete" in " ".join(again.output.split())  # a long path moves the line breaks

    def is_done(source=source, **options):
        try:
            return gramlet.compress(source, pack, **options).path == pack
        except gramlet.GramletError as error:
            assert "already holds a pack" in str(error)
            return False

    assert is_done() and not any(is_done(**o) for o in ({"bits": 3}, {"ladder": 2}, {"effort": "best"}))
    assert not is_done(twin / source.name)
    before = source.stat()
    np.load(source, mmap_mode="r+")[1717, 5] = 9  # one value, and the file gets its old time back
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_done()


def test_the_rate_leaves_out_preparation_and_an_earlier_runs_work(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr("rich.console.monotonic", lambda: clock[0])
    with display.meter("compressing") as progress:
        for clock[0], done in [(500, 200), (510, 300), (520, 400), (530, 500)]:
            progress(done, 2300)
        progress.log_until(Mock(wait=Mock(side_effect=[False, True])))
    assert (progress.resumed_at, progress.rate) == (200, 10)
    assert capsys.readouterr().err.endswith("compressing: 500 of 2,300 rows, 3 min left\n")


def test_a_log_names_the_work_before_the_first_report(monkeypatch):
    monkeypatch.setattr(display, "LOG_SECONDS", 0.01)
    lines = queue.SimpleQueue()
    monkeypatch.setattr("rich.console.Console.out", lambda _, line: lines.put(line))
    with display.meter("compressing", first="preparing"):
        assert lines.get(timeout=60) == "compressing: preparing"


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has another error for a closed pipe")
def test_results_are_printed_even_if_nobody_reads_the_progress():
    code = (
        "from gramlet._cli.display import meter\nwith meter('a') as m: m.bar.console.out('b')\nprint('done')"
    )
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=writer, text=True)
    os.close(writer)
    assert result.stdout == "done\n"


def test_a_terminal_names_the_work_before_the_first_report(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with display.meter("compressing", first="preparing;") as progress:
        assert "preparing;" in capsys.readouterr().err
        progress(5, 10)
    assert "5 of 10 rows" in capsys.readouterr().err


def test_help_waits_for_no_slow_import():
    slow = {"ml_dtypes", "rich", "scipy", "torch", "wrapt"}
    program = f"import sys, gramlet._cli; print(*{slow} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", program]).strip()
