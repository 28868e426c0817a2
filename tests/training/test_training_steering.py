"""Watching a run, sampling it, starting from it, and comparing it with its control."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import ModelCard
from platforms import sends_a_signal
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import word_tokenizer
from tiny_runs import SENTENCES, TINY, weights, write_corpus

import gramlet
from gramlet import GramletError
from gramlet._cli.against import print_comparison
from gramlet._training.interrupt import delayed_interrupt
from gramlet._training.settings import merged

XGRAM = {"memory": "xgram", "config": TINY | {"xgram": {"vip_tokens": 4, "buckets": 4}}}
DOCUMENTS, HELD_OUT = SENTENCES * 30, ["the quick zebras run", "pack my brown fox"]
FROZEN = Path(__file__).parents[1] / "frozen"
FROZEN_RUN = {
    "hidden_size": 4,
    "layers": 1,
    "attention_heads": 1,
    "rows_per_head": 5,
    "row_width": 2,
    "max_order": 2,
    "context": 16,
    "steps": 8,
    "checkpoint_seconds": 0,
}


def train(out, **options):
    return gramlet.train(DOCUMENTS, out, **{"config": TINY} | options)


def stop_at(step):
    def progress(done, total):
        if done == step:
            raise KeyboardInterrupt

    return progress


def loss_of(model, documents):
    """Each document alone, through the model's plain call."""
    sequences = [torch.tensor([*model.tokenizer.encode(text).ids, model.eos]) for text in documents]
    losses = [F.cross_entropy(model(s[None, :-1]).logits[0], s[1:], reduction="none") for s in sequences]
    return torch.cat(losses).mean().item()


def test_the_held_out_loss_reaches_the_callback_the_log_and_the_result(tmp_path):
    seen = {}

    def progress(done, total, loss, *, held_out_loss, seconds_left):
        seen[done] = loss, held_out_loss, seconds_left
        if len(seen) == done == 5 and not seen.get("stopped"):
            seen["stopped"] = True
            raise KeyboardInterrupt

    options = {"held_out": HELD_OUT, "steps": 7, "held_out_every": 2, "keep_every": 3, "progress": progress}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **options)
    result = train(tmp_path, **options)  # takes steps 4 and 5 again
    assert result["held_out_loss"] == pytest.approx(loss_of(gramlet.load_model(tmp_path), HELD_OUT), rel=1e-5)
    curve = {step: seen[step][1] for step in range(1, 8) if seen[step][1]}
    assert list(curve) == [2, 4, 6, 7] and seen[6][2] > seen[7][2] == 0
    record = json.loads((tmp_path / "training.json").read_text())
    assert record["held_out_losses"] == {str(step): loss for step, loss in curve.items()}
    log = EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [(e.step, e.value) for e in log.Scalars("train/loss")] == [(s, seen[s][0]) for s in range(1, 8)]
    assert {event.step: event.value for event in log.Scalars("held_out/loss")} == pytest.approx(curve)


def test_watching_and_saving_change_no_weight(tmp_path):
    plain = train(tmp_path / "plain", **XGRAM, steps=6, progress=lambda done, total: None)
    train(tmp_path / "watched", **XGRAM, steps=6, held_out=HELD_OUT, held_out_every=1, keep_every=2)
    assert weights(tmp_path / "plain") == weights(tmp_path / "watched")
    assert set(plain) == {"steps", "tokens", "loss"}


def test_every_saved_step_is_the_model_of_that_step(tmp_path):
    """Also while X-GRAM is still fading in."""
    options = XGRAM | {
        "steps": 6,
        "warmup_steps": 5,
        "keep_every": 2,
        "held_out": HELD_OUT,
        "held_out_every": 1,
    }
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **options, checkpoint_seconds=0, progress=stop_at(3))
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-3"}
    with pytest.warns(UserWarning, match="has not finished, so its step 3"):
        losses = {"3": loss_of(gramlet.load_model(tmp_path), HELD_OUT)}
    with pytest.raises(
        gramlet.GramletError, match=r"has not finished: .* name a step such as .*checkpoint-3$"
    ):
        gramlet.compress(tmp_path, tmp_path / "pack")
    train(tmp_path, **options)
    losses |= {
        path.name[-1]: loss_of(gramlet.load_model(path), HELD_OUT) for path in tmp_path.glob("checkpoint-*")
    }
    curve = json.loads((tmp_path / "training.json").read_text())["held_out_losses"]
    assert losses == pytest.approx({step: curve[step] for step in "234"}, rel=1e-5)


def test_a_frozen_run_ends_with_the_loss_of_one_that_never_stopped(tmp_path):
    out, steps = shutil.copytree(FROZEN / "unfinished-v2", tmp_path / "out"), []
    options = FROZEN_RUN | {"tokenizer": FROZEN / "unfinished-v2/checkpoint-3/tokenizer.json"}
    result = gramlet.train(DOCUMENTS, out, **options, progress=lambda done, total: steps.append(done))
    assert steps == [4, 5, 6, 7, 8]
    assert result["loss"] == pytest.approx(0.08514, rel=0.01)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_a_run_of_an_earlier_release_goes_on_from_its_weights(in_one_file, tmp_path, capsys):
    out = shutil.copytree(FROZEN / "unfinished-v1", tmp_path / "out")
    tokenizer = shutil.copy(out / "checkpoint-3/tokenizer.json", tmp_path)
    before = load_file(out / "checkpoint-3/model.safetensors")
    if in_one_file:  # as release 0.1 saved it
        state = out / "training.unfinished/state-3"
        tensors = {f"model/{name}": tensor for name, tensor in before.items()}
        save_file(
            tensors | load_file(*(state / "optimizers").iterdir()), state.with_name("state.safetensors")
        )
        shutil.rmtree(state)
    options = FROZEN_RUN | {"tokenizer": tokenizer}
    with pytest.raises(KeyboardInterrupt):
        gramlet.train(DOCUMENTS, out, **options, progress=stop_at(4))
    assert "earlier release" in capsys.readouterr().err
    after = load_file(out / "checkpoint-4/model.safetensors")
    torch.testing.assert_close(after["lm_head.weight"], before["lm_head.weight"], atol=0.0021, rtol=0)
    steps = []
    result = gramlet.train(DOCUMENTS, out, **options, progress=lambda done, total: steps.append(done))
    assert steps == [5, 6, 7, 8] and "earlier release" not in capsys.readouterr().err
    assert gramlet.train(DOCUMENTS, out, **options) == result


@pytest.fixture
def in_a_terminal():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    yield
    signal.signal(signal.SIGINT, earlier)


@sends_a_signal
def test_ctrl_c_that_kills_the_compiler_is_still_an_interrupt(in_a_terminal):
    with pytest.raises(KeyboardInterrupt), delayed_interrupt():
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("the compiler died")


@sends_a_signal
@pytest.mark.parametrize(("presses", "resumed_steps"), [(1, [4]), (2, [1, 2, 3, 4])])
def test_ctrl_c_saves_the_step_unless_it_is_pressed_again(presses, resumed_steps, tmp_path, in_a_terminal):
    def press(done, total):
        for _ in range(presses * (done == 2)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "out", steps=4, progress=press)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    steps = []
    train(tmp_path / "out", steps=4, progress=lambda done, total: steps.append(done))
    train(tmp_path / "whole", steps=4)
    assert steps == resumed_steps and weights(tmp_path / "out") == weights(tmp_path / "whole")


def tokenizer_of(size, folder):
    words = ["<|endoftext|>", "<unk>", *dict.fromkeys(" ".join(SENTENCES).split())]
    words += [f"w{number}" for number in range(size - len(words))]
    word_tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.mark.parametrize("xgram", [{}, {"xgram": {"preset": "2x"}}], ids=["default", "2x"])
@pytest.mark.parametrize(("size", "adjusted"), [(300, {"hashing": False}), (3700, {"buckets": 33})])
def test_an_adjusted_xgram_resumes_and_can_be_started_from(xgram, size, adjusted, tmp_path):
    options = {"memory": "xgram", "config": TINY | xgram, "steps": 2, "checkpoint_seconds": 0}
    first = options | {"tokenizer": tokenizer_of(size, tmp_path)}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "first", **first, progress=stop_at(1))
    train(tmp_path / "first", **first)
    train(tmp_path / "same settings", **options, start_from=tmp_path / "first")
    gramlet.train(DOCUMENTS, tmp_path / "no settings", start_from=tmp_path / "first", steps=1)
    for name in ("first", "same settings", "no settings"):
        assert adjusted.items() <= json.loads((tmp_path / name / "config.json").read_text())["xgram"].items()


def test_an_xgram_of_an_earlier_release_keeps_its_buckets(tmp_path, monkeypatch):
    options = {"memory": "xgram", "tokenizer": tokenizer_of(3700, tmp_path), "checkpoint_seconds": 0}
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        earlier.setattr("gramlet._families.xgram.routing._hashes_low_bits", lambda *_: False)
        earlier.setattr("gramlet._training.inputs.RUN_VERSION", 1)
        train(tmp_path / "first", **options, steps=2, progress=stop_at(1))
    train(tmp_path / "first", **options, steps=2)
    gramlet.train(DOCUMENTS, tmp_path / "second", start_from=tmp_path / "first", steps=1)
    assert json.loads((tmp_path / "second/config.json").read_text())["xgram"]["buckets"] == 32


def test_keywords_get_all_the_figures_of_a_step_and_so_does_the_log(tmp_path):
    seen = []
    train(
        tmp_path,
        steps=4,
        warmup_steps=2,
        decay_steps=0,
        progress=lambda *steps, **figures: seen.append(figures),
    )
    assert [figures["learning_rate"] for figures in seen] == [0.005, 0.01, 0.01, 0.01]
    assert "held_out_loss" not in seen[0] and seen[0]["gradient_norm"] > 0
    log = EventAccumulator(str(tmp_path / "runs")).Reload()
    for name in ("loss", "learning_rate", "gradient_norm"):
        assert [e.value for e in log.Scalars(f"train/{name}")] == pytest.approx([own[name] for own in seen])


def test_accumulated_batches_equal_one_large_batch(tmp_path):
    whole = train(tmp_path / "a", steps=4, batch_size=6)
    assert train(tmp_path / "b", steps=4, batch_size=2, accumulation=3) == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("options", [{"memory": name} for name in ("engram", "qwen", "longcat")] + [XGRAM])
def test_bfloat16_follows_float32(options, tmp_path):
    exact, rounded = (
        train(tmp_path / p, **options, steps=6, precision=p)["loss"] for p in ("float32", "bfloat16")
    )
    assert rounded == pytest.approx(exact, rel=0.01) and rounded != exact


def test_weight_decay_shrinks_the_head(tmp_path):
    heads = []
    for decay in (0, 50):
        train(tmp_path / str(decay), steps=1, weight_decay=decay, warmup_steps=0, decay_steps=0)
        heads.append(gramlet.load_model(tmp_path / str(decay)).lm_head.weight)
    torch.testing.assert_close(heads[1], heads[0] / 2, atol=TINY["learning_rate"] / 1.99, rtol=0)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    result = train(folder / "xgram", **XGRAM, steps=12, held_out=HELD_OUT, control=folder / "control")
    return folder / "xgram", folder / "control", result


def test_a_control_is_the_same_run_without_the_memory(pair, tmp_path):
    """X-GRAM's backbone has half the key-value heads, which "none" has not by itself."""
    alone = train(tmp_path / "a", memory="none", steps=12, held_out=HELD_OUT, key_value_heads=1)
    assert weights(tmp_path / "a") == weights(pair[1]) and pair[2]["control"] == alone
    train(tmp_path / "b", **XGRAM, steps=1, learning_rate=1e-30, control=tmp_path / "c")
    ours, control = (load_file(tmp_path / name / "model.safetensors") for name in "bc")
    torch.testing.assert_close({name: ours[name] for name in control}, control)


def test_two_models_are_compared_window_by_window(pair, tmp_path, capsys):
    (facts := tmp_path / "facts.csv").write_text("question,answer\nthe quick,brown\npack my,zebras\n")
    results = gramlet.evaluate(
        pair[0], against=pair[1], text=SENTENCES, facts=facts, json_file=tmp_path / "j"
    )
    totals, counts = [], []
    for model in map(gramlet.load_model, pair[:2]):
        windows = [torch.tensor([model.tokenizer.encode(text).ids]) for text in SENTENCES]
        counts = torch.tensor([window.numel() - 1 for window in windows])
        totals.append(torch.tensor([model(w, labels=w).loss.item() for w in windows]) * counts)
    gaps = totals[0] - totals[1]
    gap = gaps.sum() / counts.sum()
    margin = (
        4.303 * (gaps - gap * counts).std() / counts.float().mean() / 3**0.5
    )  # Student's t for three units
    expected = {"value": gap.item(), "low": (gap - margin).item(), "high": (gap + margin).item()}
    assert results["text"]["difference"] == pytest.approx(expected, abs=1e-3)
    assert results == json.loads((tmp_path / "j").read_text()) and not results["notes"]
    print_comparison(results)
    assert f"{gap:+.3f}"[:5] in capsys.readouterr().out


def test_an_unfair_comparison_is_named(pair, tmp_path):
    train(tmp_path / "none", memory="none", steps=2)
    (note,) = gramlet.evaluate(pair[0], against=tmp_path / "none", text=SENTENCES)["notes"]
    assert "key_value_heads (1 and 2), steps (12 and 2)" in note
    train(tmp_path / "bytes", memory="none", steps=1, vocab_size=257)
    with pytest.raises(GramletError, match="different tokens"):
        gramlet.evaluate(pair[0], against=tmp_path / "bytes", text=SENTENCES)


@pytest.mark.parametrize(("start", "options"), [(0, {}), (1, {}), (1, {"memory": "qwen", "config": TINY})])
def test_a_run_starts_from_another_and_may_give_it_a_memory(start, options, pair, tmp_path):
    rates = {"learning_rate": 1e-30, "table_learning_rate": 1e-30, "steps": 2, "warmup_steps": 9}
    result = gramlet.train(SENTENCES, tmp_path, start_from=pair[start], held_out=HELD_OUT, **options, **rates)
    before, after = (load_file(folder / "model.safetensors") for folder in (pair[start], tmp_path))
    torch.testing.assert_close({name: after[name] for name in before}, before)
    if options:
        assert any(".ple." in name for name in after)
    else:
        assert result["held_out_loss"] == pytest.approx(
            loss_of(gramlet.load_model(pair[start]), HELD_OUT), rel=1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "qwen"}, "has the memory 'xgram', not 'qwen'"),
        ({"hidden_size": 32}, "hidden_size is 32, but 16 in"),
        ({"layers": 4}, "layers is 4, but 2 in"),  # which is the default
        ({"xgram": {"preset": "2x"}}, "a different xgram"),
        ({"tokenizer": "gpt2"}, "has its own tokenizer"),
        ({"control": "control"}, "already has a memory"),
        ({"held_out": DOCUMENTS}, "is also in the training text"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(options, message, pair, tmp_path):
    with pytest.raises(GramletError, match=message):
        gramlet.train(DOCUMENTS, tmp_path / "out", start_from=pair[0], **options)
    assert not (tmp_path / "out").exists()


def test_a_start_keeps_the_sizes_that_are_not_given(tmp_path):
    train(start := tmp_path / "start", steps=1)
    gramlet.train(DOCUMENTS, tmp_path / "on", start_from=start, steps=1, rows_per_head=200, context=256)
    before, after = (json.loads((f / "config.json").read_text()) for f in (start, tmp_path / "on"))
    assert after == before | {"max_position_embeddings": 256}
    with pytest.raises(GramletError, match="give the memory a different"):
        gramlet.train(DOCUMENTS, tmp_path / "other", start_from=start, rows_per_head=20_000)


def test_changes_to_one_table_of_settings_add_up():
    first, second = ({"xgram": {"views": {site: [3]}}} for site in "vh")
    assert merged(first, second) == {"xgram": {"views": {"v": [3], "h": [3]}}}


def test_a_folder_of_text_may_hold_the_run_and_its_held_out_text(tmp_path):
    corpus, held_out = write_corpus(tmp_path / "a.jsonl"), write_corpus(tmp_path / "b.jsonl", seed=1)
    options = {"config": TINY, "steps": 2, "held_out": held_out}
    result = gramlet.train(tmp_path, tmp_path / "out", **options)
    assert gramlet.train(tmp_path, tmp_path / "out", **options) == result
    assert gramlet.train(corpus, tmp_path / "other", **options) == result


def test_the_card_counts_the_parameters_and_its_example_runs(pair, registered, caplog):
    card, stored = ModelCard.load(pair[0] / "README.md"), load_file(pair[0] / "model.safetensors")
    sizes = {name: tensor.numel() for name, tensor in stored.items() if tensor.is_floating_point()}
    in_tables = sum(size for name, size in sizes.items() if name.endswith("table.weight"))
    assert f"of {sum(sizes.values()):,} parameters" in card.text
    assert f"{in_tables:,} of the parameters are in" in card.text
    assert (card.data.pipeline_tag, card.data.base_model) == (
        "text-generation",
        None,
    ) and "`xgram`" in card.text
    exec(card.text.split("```python")[1].split("```")[0].replace("this/folder", str(pair[0])), scope := {})
    assert scope["generate"].model.config.memory == "xgram" and "not supported" not in caplog.text


def test_a_setting_without_effect_is_an_error_unless_it_is_in_the_shared_config(tmp_path):
    with pytest.raises(GramletError, match="rows_per_head has no effect with the memory 'none'"):
        train(tmp_path / "out", memory="none", steps=1, rows_per_head=77)
    assert not (tmp_path / "out").exists()
    result = train(tmp_path / "out", memory="none", steps=1, config=TINY | {"rows_per_head": 77})
    assert train(tmp_path / "out", memory="none", steps=1, rows_per_head=77) == result  # it was begun so


def test_a_run_without_tensorboard_says_that_it_keeps_no_log(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert train(tmp_path, steps=1)["steps"] == 1
    assert "tensorboard is not installed" in capsys.readouterr().err and not (tmp_path / "runs").exists()
