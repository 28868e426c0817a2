"""Sizes, baselines of equal size, the limit on KL, and what the output opens with."""

import json
import pickle
import shutil
from functools import partial

import gguf
import pytest
import torch
import torch.nn.functional as F
from stock_models import EMBEDDING, load_stock, logits, save_model
from tiny_models import WORDS

import gramlet
from benchmarks.evaluation.quantisers import METHODS, at_size
from gramlet import GramletError
from gramlet._cli.evaluate import print_results
from gramlet._evaluation.baselines import BASELINES
from gramlet._evaluation.report import render_report
from gramlet._pack.cost import Cost, Loss

SHORT = {"context": 16, "max_tokens": 160}


@pytest.fixture(scope="module")
def tied(world, tmp_path_factory):
    """A model of 128 x 64 tied values, its text, and packs by their bits."""
    folder, made = tmp_path_factory.mktemp("tied"), world("qwen_exp")
    model = save_model(folder / "model", "llama_tied", hidden_size=64)
    for file in made.model.glob("tokenizer*"):
        shutil.copy(file, model)
    packs = {
        bits: gramlet.compress(model, folder / f"cp{bits}", bits=bits, basis=False, effort="fast").path
        for bits in (1, 2, 4)
    }
    return model, made.text, packs


@pytest.fixture(scope="module")
def results(tied):
    model, text, packs = tied
    return gramlet.evaluate(model, list(packs.values()), text=text, **SHORT)


def named(results):
    return {variant["name"]: variant for variant in results["text"]["variants"]}


def test_sizes_are_those_of_the_weights_and_of_the_pack(tied, results):
    model, _, packs = tied
    found, packed = named(results), gramlet.inspect(packs[2])["bytes"]
    whole = 4 * load_stock(model).num_parameters()
    assert (found["original"]["model_bytes"], found["original"]["bits_per_value"]) == (whole, 32)
    assert found["cp2"]["model_bytes"] == whole - 4 * 128 * 64 + packed
    assert found["cp2"]["bits_per_value"] == 8 * packed / (128 * 64)
    assert found["Q4_0"]["bits_per_value"] == 4.5


def test_a_benchmarks_baseline_has_the_packs_size(tied, monkeypatch):
    model, text, packs = tied
    size = gramlet.inspect(packs[2])["bytes"]
    for name, method in METHODS.items():
        monkeypatch.setitem(BASELINES, name, partial(at_size, method, {EMBEDDING: size}))
    found = named(gramlet.evaluate(model, packs[2], text=text, baselines=["zeroed", *METHODS], **SHORT))
    assert min(found[name]["bytes"] for name in METHODS) >= size
    assert max(found["best-step"]["bytes"], found["codebook"]["bytes"]) < size + 128  # a byte a row
    assert found["cp2"]["kl"]["value"] < found["min-max"]["kl"]["value"] < found["zeroed"]["kl"]["value"]


def test_q4_0_costs_what_it_costs_a_stock_model(tied, results):
    model, text, _ = tied
    tokens = torch.tensor([WORDS.index(word) for word in text.read_text().split()[:160]]).view(-1, 16)
    stock, kind = load_stock(model), gguf.GGMLQuantizationType.Q4_0
    before = logits(stock, tokens[:, :-1]).flatten(0, 1).log_softmax(-1)
    rows = stock.get_parameter(EMBEDDING).detach().numpy()
    rows[:] = gguf.dequantize(gguf.quantize(rows, kind), kind)
    after = logits(stock, tokens[:, :-1]).flatten(0, 1).log_softmax(-1)
    expected = F.kl_div(after, before, log_target=True, reduction="batchmean")
    assert named(results)["Q4_0"]["kl"]["value"] == pytest.approx(float(expected), rel=1e-3)


def test_a_tied_table_is_decoded_once_however_many_batches_read_it(tied, monkeypatch):
    model, text, packs = tied
    monkeypatch.setattr("gramlet._text.workloads.BATCH_TOKENS", 16)
    sizes, lookup = [], gramlet.Table.lookup
    monkeypatch.setattr(
        gramlet.Table,
        "lookup",
        lambda table, ids, *a, **k: sizes.append(len(ids)) or lookup(table, ids, *a, **k),
    )
    gramlet.evaluate(model, packs[2], text=text, baselines=[], **SHORT)
    assert sizes.count(1) == 10 and sizes.count(128) <= 3  # matching the pack to the model reads it twice


def test_terminal_and_report_open_with_the_verdict(results, capsys):
    print_results(results)
    printed, page, pack = capsys.readouterr().out, render_report(results), named(results)["cp2"]
    assert max(map(len, printed.splitlines())) <= 100
    figures = [
        "cp2: The pack ",
        f"{pack['model_bytes'] / 1e3:.1f} kB",
        f"{pack['kl']['value']:.3g}",
        f"{pack['kl_tail']['p99']['value']:.3g}",
        f"{pack['perplexity']['value']:.2f}",
        f"{pack['against']['Q4_0']['value']:.2f} [",
    ]
    opening, top = printed[: printed.index("windows of text")], page[: page.index("<h2>")]
    assert all(figure in opening and figure in top for figure in figures)
    assert "<svg" in top


def test_the_limit_is_a_gate_after_everything_is_shown_and_written(tied, results, cli, tmp_path):
    model, text, packs = tied
    limit = 2 * named(results)["cp4"]["kl"]["value"]
    passed = gramlet.evaluate(model, packs[4], text=text, baselines=["zeroed"], max_kl=limit, **SHORT)
    assert passed["limit"] == {"max_kl": limit, "passed": True, "failures": []}

    options = ["--text", text, "--context", 16, "--max-tokens", 160, "--json", "r.json", "--report", "r.html"]
    ended = cli("eval", model, "--pack", packs[4], "--pack", packs[1], "--max-kl", limit, *options, status=1)
    assert "error: KL exceeds the limit" in ended.stderr and "cp4" not in ended.stderr
    assert "cp4: " in ended.stdout and "Failed" in (tmp_path / "r.html").read_text()
    assert [f["name"] for f in json.loads((tmp_path / "r.json").read_text())["limit"]["failures"]] == ["cp1"]


def test_a_ladder_is_limited_as_a_whole_and_at_the_budgets_asked_for(world):
    made = world("engram")

    def failures(**options):
        with pytest.raises(GramletError, match="exceeds the limit of 0") as raised:
            gramlet.evaluate(
                made.model, made.ladder, text=made.text, baselines=[], max_kl=0, **SHORT, **options
            )
        return [f["name"] for f in pickle.loads(pickle.dumps(raised.value)).results["limit"]["failures"]]

    assert failures() == ["ladder, level 4"]
    assert failures(bits_read=[1.5]) == ["ladder, level 4", "ladder, damage at 1.5"]


@pytest.mark.parametrize(
    ("pack", "usual", "max_kl", "sentence"),
    [
        (
            0.03,
            0.05,
            None,
            "is good. Its KL is 0.03 on the text, which is below Q4_0's 0.05 and the limit",
        ),
        (0.07, 0.05, None, "is usable, but worse than Q4_0"),
        (0.2, 2.5, None, "harms the model. Its KL is 0.2 on the text, which is above the limit of 0.1"),
        (0.07, None, None, "is good. Its KL is 0.07 on the text, which is below the limit of 0.1"),
        (0.2, 0.05, 0.3, "is good. Its KL is 0.2 on the text, which is below the limit of 0.3"),
    ],
)
def test_the_judgement_is_by_both_q4_0_and_the_limit(pack, usual, max_kl, sentence):
    assert Cost("KL", (Loss("the text", pack, usual),), max_kl).verdict().startswith(f"The pack {sentence}")
