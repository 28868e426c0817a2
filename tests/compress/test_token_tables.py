"""A token table is found, fitted to its model, given enough bits, and measured."""

import json
import math
import shutil
import textwrap
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from layouts import every_row
from safetensors.torch import save_file
from stock_models import EMBEDDING, load_stock, rewrite, save_model, stock_on_decoded_rows
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import gramlet
from gramlet import GramletError
from gramlet._compress.bits import RATES, TARGET_SHARE, fewest_bits
from gramlet._compress.sensitivity.exact import exact_ids
from gramlet._pack.cost import Cost, Loss

SIZES = {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
LAYER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = {f"{half}coder_{size}": n for half in ("en", "de") for size, n in (("layers", 1), ("ffn_dim", 64))}
KINDS = {
    "LlamaForCausalLM": LAYER | {"tie_word_embeddings": True},
    "BertModel": LAYER | {"type_vocab_size": 512},  # and 512 positions: all three tables have one shape
    "BertForMaskedLM": LAYER,
    "T5ForConditionalGeneration": {"d_model": 64, "d_ff": 64, "d_kv": 8, "num_layers": 1}
    | {"decoder_start_token_id": 0, "task_specific_params": {"translation": {"prefix": "in German: "}}},
    "BartForConditionalGeneration": BART | {"d_model": 64},
}  # fmt: skip
UNSEEN = Path(textwrap.__file__)


def save(folder, kind, **settings):
    """With a tokenizer of bytes, so that it reads the built-in sample."""
    stock = getattr(transformers, kind)
    torch.manual_seed(0)
    model = stock(stock.config_class(**SIZES | KINDS[kind] | settings))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    tokens = ["<pad>", "</s>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, mask_token="<mask>").save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("decoder") / "model", "LlamaForCausalLM")
    return folder, gramlet.compress(folder, folder.parent / "pack", effort="fast")


@torch.no_grad()
def kl_with(folder, rows):
    """By the stock model, on text that is not the sample's."""
    ids = transformers.AutoTokenizer.from_pretrained(folder)(UNSEEN.read_text()[:4096]).input_ids
    model, tokens = load_stock(folder), torch.tensor(ids[:4096]).view(-1, 128)
    before = model(tokens).logits.log_softmax(-1)
    model.get_input_embeddings().weight.copy_(torch.from_numpy(rows))
    return float((before.exp() * (before - model(tokens).logits.log_softmax(-1))).sum(-1).mean())


def test_with_no_flags_it_is_within_q4_0_and_the_recorded_cost_is_the_true_one(decoder):
    folder, pack = decoder
    rows, kind = load_stock(folder).get_parameter(EMBEDDING).detach().numpy(), gguf.GGMLQuantizationType.Q4_0
    usual, found = (
        kl_with(folder, own) for own in (gguf.dequantize(gguf.quantize(rows, kind), kind), pack[EMBEDDING][:])
    )
    assert 0.4 * min(usual, 0.1) < found < min(usual, 0.1)
    cost = gramlet.inspect(pack)["cost"]
    (code,) = (row for row in cost["texts"] if row["text"] == "code")
    assert (code["pack"], code["Q4_0"]) == pytest.approx((found, usual), rel=0.25)
    assert cost["passed"] and "The pack is good" in (pack.path / "README.md").read_text()


def test_a_bound_chooses_the_bits_and_given_bits_are_obeyed_and_measured(decoder, tmp_path):
    def made(**options):
        report = gramlet.inspect(
            gramlet.compress(decoder[0], tmp_path, effort="fast", overwrite=True, **options)
        )
        return report["tables"][0], report["cost"]

    (loose, _), (tight, cost) = made(max_kl=0.16), made(max_kl=0.01)
    assert tight["bits"] - loose["bits"] == pytest.approx(2, abs=0.5) and 0.004 < cost["value"] < 0.01
    table, cost = made(bits=1)
    assert table["bits"] == 1 and cost["value"] > 0.1 and "harms the model" in cost["judgement"]
    table, cost = made(bits=2, basis=False)
    assert (table["bases"], table["exact_rows"]) == (0, 0) and cost["value"] > 0
    with pytest.raises(GramletError, match="even 6 bits per value are too few"):
        made(max_kl=1e-5)


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_every_kind_of_model_is_shrunk_and_judged(kind, tmp_path):
    folder = save(tmp_path / "model", kind)
    out = gramlet.shrink(folder, tmp_path / "small", effort="fast")
    report, pack = gramlet.inspect(out), gramlet.open(out)
    (table,) = report["tables"]
    assert table["name"].endswith(("word_embeddings.weight", "shared.weight")) and table["reader"]
    assert report["cost"]["passed"] and not report["notes"]
    assert report["cost"]["measure"] == ("cosine distance" if kind == "BertModel" else "KL")
    assert ("the task 'in German'" in [row["text"] for row in report["cost"]["texts"]]) == kind.startswith(
        "T5"
    )

    tokens = torch.arange(5, 25).view(2, 10)
    given = {"decoder_input_ids": tokens} if kind.endswith("Generation") else {}
    found, expected = (
        m(tokens, **given)[0] for m in (gramlet.load_model(out), stock_on_decoded_rows(folder, pack))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (tmp_path / "unseen.txt").write_text(UNSEEN.read_text())
    results = gramlet.evaluate(
        folder, pack, text=tmp_path / "unseen.txt", baselines=["Q4_0"], max_tokens=2048, context=48
    )
    assert results["judgements"]["pack"]["judgement"].startswith("The pack is good")


def test_a_narrow_text_adds_to_the_sample_and_cannot_be_evaluated_on(decoder, tmp_path):
    (text := tmp_path / "narrow.txt").write_text("0 1 " * 4000)
    pack = gramlet.compress(decoder[0], tmp_path / "pack", text=text, effort="fast")
    kinds = [row["text"] for row in gramlet.inspect(pack)["cost"]["texts"]]
    assert {"code", "the calibration text"} < set(kinds)
    assert kl_with(decoder[0], pack[EMBEDDING][:]) < 1.3 * kl_with(decoder[0], decoder[1][EMBEDDING][:])
    (tmp_path / "corpus").mkdir()
    shutil.copy(text, tmp_path / "corpus/renamed.txt")
    with pytest.raises(GramletError, match="was fitted on"):
        gramlet.evaluate(decoder[0], pack, text=tmp_path / "corpus")


@pytest.mark.parametrize(("kind", "bits"), [("llama_tied", 6), ("llama_head", 6), ("llama_untied", 2)])
def test_a_head_that_cannot_be_measured_takes_enough_bits_and_says_why(kind, bits, tmp_path):
    folder, tensor = save_model(tmp_path / "model", kind), "lm_head.weight" if kind == "llama_head" else None
    with pytest.warns(UserWarning, match="it has no tokenizer"):
        report = gramlet.inspect(gramlet.compress(folder, tmp_path / "pack", tensor=tensor, effort="fast"))
    assert report["tables"][0]["bits"] == bits and not report["cost"] and "no tokenizer" in report["notes"][0]
    with pytest.raises(GramletError, match="--max-kl needs to run the model, but it has no tokenizer"):
        gramlet.compress(folder, tmp_path / "no", tensor=tensor, max_kl=0.1)


def test_without_torch_a_tied_table_is_safe_too(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="needs torch.*6 bits"):
        pack = gramlet.compress(decoder[0], tmp_path, effort="fast")
    monkeypatch.undo()
    assert kl_with(decoder[0], pack[EMBEDDING][:]) < kl_with(decoder[0], decoder[1][EMBEDDING][:])


def test_a_head_too_small_for_a_basis_is_kept_exact(tmp_path):
    folder = save_model(tmp_path / "model", "llama_tied", vocab_size=20)
    with pytest.warns(UserWarning, match="kept exact, since it is too short"):
        pack = gramlet.compress(folder, tmp_path / "pack")
    assert np.array_equal(every_row(pack[EMBEDDING]), load_stock(folder).get_parameter(EMBEDDING).detach())


def test_a_row_too_wide_for_one_basis_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("gramlet._compress.compress.MAX_BASIS_WIDTH", 40)
    folder = save(tmp_path / "model", "LlamaForCausalLM")
    out, tokens = gramlet.shrink(folder, tmp_path / "small", effort="fast"), torch.tensor([[5, 6, 7]])
    assert gramlet.inspect(out)["tables"][0]["slices"] == 2 and gramlet.inspect(out)["cost"]["passed"]
    expected = stock_on_decoded_rows(folder, gramlet.open(out))(tokens).logits
    torch.testing.assert_close(gramlet.load_model(out)(tokens).logits, expected, atol=1e-4, rtol=0)


def test_a_resumed_run_does_not_run_the_model_again(decoder, tmp_path, monkeypatch):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gramlet.shrink(decoder[0], tmp_path, effort="fast", progress=stop)
    monkeypatch.delattr("gramlet._compress.sensitivity.text.ModelRun")
    with pytest.raises(GramletError, match="pass --effort fast to resume"):
        gramlet.shrink(decoder[0], tmp_path, bits=2, effort="fast")
    assert gramlet.inspect(gramlet.shrink(decoder[0], tmp_path, effort="fast")) == gramlet.inspect(decoder[1])


def test_a_fitted_pack_holds_no_sample_of_unrelated_weights(decoder, tmp_path):
    folder = rewrite(decoder[0], tmp_path / "source")
    save_file({"a_secret": torch.ones(4, 4)}, folder / "customers.safetensors")
    samples = gramlet.compress(folder, tmp_path / "pack", bits=3, effort="fast").manifest.fit.backbone
    assert samples and "a_secret" not in {sample.name for sample in samples}


def test_a_fitted_pack_knows_its_backbone_and_each_of_its_rows(decoder, tmp_path):
    folder, pack = decoder

    def changed(name, change, only=lambda tensor: tensor != EMBEDDING):
        return rewrite(
            folder, tmp_path / name, lambda held: {n: change(t) if only(n) else t for n, t in held.items()}
        )

    other = changed("other", lambda weight: weight.flip(0))
    with pytest.raises(GramletError, match="fitted to another backbone"):
        gramlet.attach(other, pack, tmp_path / "no")
    gramlet.attach(other, pack, tmp_path / "trusted", trust_pack=True)
    rounded = changed("rounded", lambda weight: weight.to(torch.float8_e4m3fn).bfloat16(), lambda name: True)
    gramlet.attach(rounded, pack, tmp_path / "fine")

    tuned = gramlet.load_model(folder, pack)
    for weight in tuned.parameters():
        weight.data.neg_()
    tuned.save_pretrained(tmp_path / "tuned")
    assert torch.equal(
        gramlet.load_model(tmp_path / "tuned", pack).model.norm.weight, tuned.model.norm.weight
    )

    one_row = changed("row", lambda rows: rows.index_copy(0, torch.tensor([300]), rows[:1]), EMBEDDING.__eq__)
    with pytest.raises(GramletError, match=r"made from another table.* 3\d\d"):
        gramlet.attach(one_row, pack, tmp_path / "no", trust_pack=True)


def test_the_command_ends_with_the_sizes_the_cost_and_what_to_do(decoder, cli, tmp_path):
    printed = cli("shrink", decoder[0], "small", "--effort", "fast").stdout
    before = sum(tensor.numel() * 4 for tensor in load_stock(decoder[0]).parameters())
    assert f"The model went from {before / 1000:.1f} kB to" in printed and "worst row" in printed
    assert "The pack is good" in printed and printed.endswith("gramlet run transformers serve small\n")
    assert json.loads(cli("inspect", "small", "--json").stdout)["cost"]["passed"]
    assert "attached already" in cli("shrink", "small", "smaller", status=1).stderr


@pytest.mark.parametrize("seed", range(40))
def test_the_search_ends_within_its_bound_near_the_fewest_bits_in_few_tries(seed):
    chance, tried = np.random.default_rng(seed), []
    needed, slope = chance.uniform(1.2, 5.5), chance.uniform(3.3, 4.7)

    def cost_at(bits):
        tried.append(bits)
        return Cost("KL", (Loss("text", 0.1 * TARGET_SHARE * slope ** (needed - bits), None),))

    bits, cost = fewest_bits(cost_at, RATES)
    assert needed <= bits < needed + 0.25 and cost.share_of_bound <= TARGET_SHARE and len(tried) <= 4


def test_exact_rows_are_those_that_pay_by_plain_arithmetic():
    zipf = 1 / np.arange(1, 50_001)
    zipf /= zipf.sum()
    best = min(range(3000), key=lambda n: math.log(zipf[n:].sum()) + math.log(4) * 16 * n / 50_000)
    assert exact_ids(np.array([zipf, zipf]), None, 16).tolist() == list(range(best))
    by_chance = np.random.default_rng(0).multinomial(2000, np.full(50_000, 1 / 50_000), size=2) / 2000
    assert len(exact_ids(by_chance, None, 16)) < 10
