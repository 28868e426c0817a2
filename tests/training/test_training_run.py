"""Whole runs: they learn, repeat, resume, and leave other people's files alone."""

import json
import math
import signal
import subprocess
import sys

import pytest
import torch
import typer
from safetensors.torch import load_file
from tiny_runs import SENTENCES, TINY, interrupt_at, weights, write_corpus
from typer.testing import CliRunner

from gramlet import load_model
from gramlet._cli.train import train as train_command
from gramlet._errors import GramletError
from gramlet._training.run import train


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus.jsonl")


@pytest.mark.parametrize("memory", ["none", "engram", "qwen", "longcat"])
def test_the_checkpoint_continues_its_text(memory, corpus, tmp_path):
    result = train(corpus, tmp_path / "out", memory=memory, config=TINY | {"epochs": 8})
    model = load_model(tmp_path / "out")
    prompt = torch.tensor([model.tokenizer.encode("pack my").ids])
    assert model.tokenizer.decode(model.generate(prompt, max_new_tokens=30)[0].tolist()) == SENTENCES[1]
    assert result.loss < math.log(300) / 4
    files = {path.name for path in (tmp_path / "out").iterdir()}
    assert files == {
        "README.md",
        "config.json",
        "model.safetensors",
        "runs",
        "tokenizer.json",
        "tokenizer_config.json",
        "training.json",
    }


def test_the_seed_alone_decides_the_weights(corpus, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.rand(3)
        train(corpus, tmp_path / name, config=TINY, seed=seed)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


@pytest.mark.parametrize(
    ("memory", "more"),
    [
        ("none", {}),
        ("qwen", {"even_row_norms": True}),
        ("longcat", {}),
        ("engram", {"table_precision": "bfloat16"}),
        ("xgram", {"xgram": {"vip_tokens": 4, "buckets": 4}, "warmup_steps": 5}),
    ],
)
def test_an_interrupted_run_resumes_exactly(memory, more, corpus, tmp_path):
    options = {"memory": memory, "config": TINY | {"epochs": 2} | more}
    whole = train(corpus, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(corpus, tmp_path / "out", **options, checkpoint_seconds=0, progress=interrupt_at(3))
    reports = []
    assert train(corpus, tmp_path / "out", **options, progress=reports.append) == whole
    assert [report.done for report in reports] == list(range(4, whole.steps + 1))
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_run_killed_while_saving_resumes_exactly(corpus, tmp_path):
    script = f"""
import os, pathlib, signal, sys
from gramlet._training import state
from gramlet._training.run import train

def write_pieces(tensors, folder, ranks, write=state.write_pieces):
    write(tensors, folder, ranks)
    if len(tensors["losses"]) == 4:
        os.truncate(next(folder.iterdir()), 100)
        os.kill(os.getpid(), signal.SIGKILL)

state.write_pieces = write_pieces
train(sys.argv[1], sys.argv[2], config={TINY}, checkpoint_seconds=0)
"""
    assert (
        subprocess.run([sys.executable, "-c", script, corpus, tmp_path / "out"]).returncode == -signal.SIGKILL
    )
    reports = []
    train(corpus, tmp_path / "out", config=TINY, progress=reports.append)
    train(corpus, tmp_path / "whole", config=TINY)
    assert reports[0].done == 4
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


def test_even_row_norms_are_saved_even(corpus, tmp_path):
    spreads = {}
    for even in (False, True):
        train(corpus, tmp_path / str(even), config=TINY | {"even_row_norms": even})
        norms = load_file(tmp_path / str(even) / "model.safetensors")["layers.0.engram.embed.weight"].norm(
            dim=1
        )
        spreads[even] = norms.max() / norms.min()
    assert spreads[True] < 1.0001 and spreads[False] > 2


def test_a_finished_run_is_returned_and_a_different_one_refused(corpus, tmp_path):
    out, reports = tmp_path / "out", []
    result, before = train(corpus, out, config=TINY), weights(out)
    assert train(corpus, out, config=TINY, progress=reports.append) == result
    with pytest.raises(GramletError, match=r"differs in its seed \(0, not 1\)"):
        train(corpus, out, config=TINY, seed=1)
    corpus.write_text(corpus.read_text().replace("fox", "cat"))
    with pytest.raises(GramletError, match="differs in its texts"):
        train(corpus, out, config=TINY)
    assert not reports and weights(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "unfinished/notes.txt", "training.json"])
def test_a_folder_with_other_files_is_left_alone(name, corpus, tmp_path):
    mine = tmp_path / "out" / name
    mine.parent.mkdir(parents=True)
    mine.write_text('{"inputs": 3}')
    with pytest.raises(GramletError, match="holds no training run"):
        train(corpus, tmp_path / "out", config=TINY)
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [mine]


def test_two_runs_cannot_share_a_folder(corpus, tmp_path):
    with pytest.raises(GramletError, match="another process is training"):
        train(
            corpus,
            tmp_path / "out",
            config=TINY,
            progress=lambda _: train(corpus, tmp_path / "out", config=TINY),
        )


def test_a_run_that_diverged_gives_its_folder_to_the_corrected_one(corpus, tmp_path):
    with pytest.raises(GramletError, match="lower the learning rates"):
        train(corpus, tmp_path / "out", config=TINY | {"learning_rate": 1e30})
    assert math.isfinite(train(corpus, tmp_path / "out", config=TINY).loss)


def test_a_run_that_failed_in_its_last_save_can_be_repeated(corpus, tmp_path, monkeypatch):
    def fail(*_):
        raise GramletError("another rank died")

    with monkeypatch.context() as patch, pytest.raises(GramletError, match="rank died"):
        patch.setattr("gramlet._training.saves.describe_decoder", fail)
        train(corpus, tmp_path / "out", config=TINY)
    assert math.isfinite(train(corpus, tmp_path / "out", config=TINY).loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "hunyuan"}, "unknown memory family 'hunyuan'"),
        ({"device": "cuda:99"}, "cannot train on the device"),
        ({"seed": -1}, "the seed"),
        ({"tokenizer": "./missing/tokenizer.json"}, "cannot read missing"),
        ({"config": "missing.toml"}, "cannot read missing.toml"),
        ({"config": {"context": 10**9}}, "context must be an integer from 2 to 1,048,576"),
        ({"config": {"layers": 10**9}}, "layers must be an integer from 1 to 1,024"),
        ({"config": {"memory_layers": [0] * 10**5}}, "the limit is 65,536"),
        ({"config": {"hiden_size": 8}}, "unknown setting 'hiden_size'"),
        ({"config": {"epochs": "2"}}, "epochs must be a positive number"),
        ({"config": {"layers": True}}, "layers must be an integer"),
        ({"config": {"memory_layers": 1}}, "memory_layers must be"),
        ({"config": TINY | {"memory_layers": [2]}}, "blocks are 0 to 1"),
        ({"config": TINY | {"memory_layers": [-1]}}, "memory_layers must be"),
        ({"config": TINY | {"memory_layers": [1]}, "memory": "longcat"}, "LongCat.*memory_layers"),
        ({"config": TINY | {"attention_heads": 3}}, "does not divide"),
        ({"config": TINY | {"xgram": {"preset": "2x"}}}, "describe an X-GRAM, but the memory is 'engram'"),
        ({"memory": "xgram", "config": TINY | {"xgram": {"aliases": 2}}}, "the table is too small"),
        ({"config": {"steps": 3, "epochs": 2}}, "give one of them"),
        ({"config": {"precision": "fp16"}}, "precision must be float32 or bfloat16"),
        ({"config": {"weight_decay": -1}}, "weight_decay must be a positive number or 0"),
        ({"held_out": "missing.txt"}, "missing.txt does not exist"),
        ({"control": "elsewhere", "memory": "none"}, "choose a memory"),
        ({"texts": []}, "no text file"),
        ({"texts": "missing.txt"}, "missing.txt does not exist"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(options, message, corpus, tmp_path):
    with pytest.raises(GramletError, match=message):
        train(**{"texts": corpus, "out": tmp_path / "out", "config": TINY} | options)
    assert not (tmp_path / "out").exists()


def test_xgram_trains_on_a_text_with_a_small_vocabulary(corpus, tmp_path):
    train(corpus, tmp_path / "out", memory="xgram", config=TINY)
    model = load_model(tmp_path / "out")
    rows = {len(table.weight) for table in model.xgram.tables_by_name().values()}
    assert rows == {model.config.vocab_size}


@pytest.mark.parametrize("name", ["settings.toml", "settings.json"])
def test_the_command_passes_its_options_on(name, corpus, tmp_path):
    toml = "\r\n".join(f"{key} = {value}" for key, value in TINY.items())
    (tmp_path / name).write_text(toml if name.endswith("toml") else json.dumps(TINY), encoding="utf-8-sig")
    app = typer.Typer()
    app.command()(train_command)
    arguments = [
        corpus,
        "--out",
        tmp_path / "out",
        "--memory",
        "qwen",
        *("--seed", 3, "--steps", 4, "--precision", "bfloat16", "--accumulation", 2, "--weight-decay", 0),
        *("--warmup-steps", 2, "--set", "layers=1", "--set", "text_field = text"),
        "--config",
        tmp_path / name,
    ]
    outcome = CliRunner().invoke(app, [str(argument) for argument in arguments])
    changes = {"steps": 4, "precision": "bfloat16", "accumulation": 2, "weight_decay": 0, "warmup_steps": 2}
    changes["layers"] = 1
    result = train(corpus, tmp_path / "expected", memory="qwen", seed=3, config=TINY | changes)
    assert "hidden_size 16, layers 1" in outcome.stderr and "tokens/s" in outcome.stderr
    assert f"final training loss {result.loss:.3f}" in outcome.stdout
    assert weights(tmp_path / "out") == weights(tmp_path / "expected")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("memory", ["engram", "qwen", "longcat", "xgram"])
@pytest.mark.parametrize("host_tables", [False, True])
def test_a_gpu_reaches_the_loss_of_the_cpu(memory, host_tables, corpus, tmp_path):
    config = (
        TINY | {"hidden_size": 32} | ({"xgram": {"vip_tokens": 4, "buckets": 4}} if memory == "xgram" else {})
    )
    cpu, gpu = (
        train(corpus, tmp_path / d, memory=memory, config=config, device=d, host_tables=host_tables).loss
        for d in ("cpu", "cuda")
    )
    assert gpu == pytest.approx(cpu, rel=0.03)
