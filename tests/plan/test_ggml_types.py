import json
import shlex

import layouts
import pytest
from ggufs import outline, save_gguf

import gramlet
from benchmarks import RESULTS
from gramlet._sources.gguf.types import BLOCK_TYPES


def test_only_legal_types_are_set_beside_the_formats(tmp_path, rng):
    report = gramlet.plan(save_gguf(tmp_path / "m.gguf", *outline("qwen", rng)))
    types = {row["type"]: row for row in report["ggml_types"]}
    assert list(types) == ["MXFP4", "Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
    assert (types["Q4_0"]["bytes"], types["Q4_0"]["measured"], types["IQ4_NL"]["measured"]) == (
        512 * 90,
        True,
        False,
    )
    assert types["Q4_0"]["error"] == pytest.approx(BLOCK_TYPES["Q4_0"].error, rel=0.03)


def test_the_printed_commands_run(tmp_path, rng, cli):
    save_gguf(tmp_path / "my model.gguf", *outline("deepseek", rng))
    lines = cli("plan", "my model.gguf").stdout.partition("from llama.cpp:\n")[2].splitlines()
    shrink, run = map(shlex.split, lines[:2])
    assert shlex.join(run) in cli(*shrink[1:]).stdout


def test_commands_are_printed_only_for_what_llama_cpp_serves(tmp_path, rng):
    layouts.qwen(tmp_path / "qwen", rng)
    layouts.longcat(tmp_path / "longcat", rng)
    assert gramlet.plan(tmp_path / "qwen")["llama_cpp"][1] == "gramlet attach MODEL.gguf pack attached"
    assert gramlet.plan(tmp_path / "longcat")["llama_cpp"] == []


def test_the_quoted_errors_are_the_benchmarks():
    figures = json.loads((RESULTS / "codec-avx2.json").read_text())["ggml"]
    measured = {figure["what"]: figure["value"] for figure in figures}
    assert {name: kind.error for name, kind in BLOCK_TYPES.items()} == pytest.approx(
        {name: measured[name] for name in BLOCK_TYPES}, rel=0.04
    )
