import errno
import json
import os
import shutil
import subprocess
import sys

import layouts
import pytest
import torch
from huggingface_hub import constants
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from stock_models import (
    EMBEDDING,
    assert_same_logits,
    edit_config,
    load_stock,
    rewrite,
    save_model,
    stock_on_decoded_rows,
    table_apart,
)

import gramlet
from gramlet import GramletError

STOCK_LOADS = """
import sys, transformers
for folder, name in zip(sys.argv[1::2], sys.argv[2::2]):
    for loader in (transformers.AutoModelForCausalLM, getattr(transformers, name)):
        try:
            loader.from_pretrained(folder, ignore_mismatched_sizes=True, use_kernels=False)
            print("loaded")
        except OSError as error:
            print(error)
"""


def stored_names(folder):
    return {name for file in folder.glob("*.safetensors") for name in safe_open(file, "numpy").offset_keys()}


@pytest.fixture
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.parametrize("kind", ["qwen_exp", "qwen_moe_vision", "gpt2"])
def test_an_attached_checkpoint_outlives_its_sources(kind, compressed, tmp_path):
    checkpoint, pack = compressed(kind)
    source = shutil.copytree(checkpoint.parent, tmp_path / "source")
    (source / "checkpoint" / "pytorch_model.bin").write_text("would hold the table too")
    (source / "checkpoint" / "LICENSE").write_text("terms")
    before = layouts.contents(source)
    gramlet.attach(source / "checkpoint", source / "pack", tmp_path / "out")
    assert layouts.contents(source) == before
    shutil.rmtree(source)
    moved = (tmp_path / "out").rename(tmp_path / "moved")

    assert_same_logits(gramlet.load_model(moved, placement="disk"), stock_on_decoded_rows(checkpoint, pack))
    table = next(iter(pack)).removesuffix("weight")
    assert stored_names(moved) == {name for name in stored_names(checkpoint) if not name.startswith(table)}
    assert (moved / "LICENSE").exists()
    assert not (moved / "pytorch_model.bin").exists()


def test_the_layout_of_version_1(compressed, tmp_path, cli):
    checkpoint, pack = compressed("qwen_exp_vision")
    source = rewrite(checkpoint, tmp_path / "source", file_of=table_apart)
    cli("attach", source, pack.path, "out")
    out, ((name, table),) = tmp_path / "out", pack.items()
    config = json.loads((out / "config.json").read_text())
    attachment = config["text_config"].pop("ngram_pack")
    assert attachment == {"version": 1, "path": "pack", "tables": {name: table.entry.id}}
    assert config.pop("model_file") == "tables-are-in-a-pack--load-with-gramlet.py"
    assert config == json.loads((source / "config.json").read_text())
    weight_map = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map.pop("ngram_pack") == "tables-are-in-a-pack--load-with-gramlet.safetensors"
    assert set(weight_map.values()) == {"backbone-00001-of-00001.safetensors"}
    assert (out / "backbone-00001-of-00001.safetensors").samefile(source / "rest.safetensors")
    gramlet.verify(out / "pack")
    assert "needs a new or empty folder" in cli("attach", checkpoint, pack.path, "out", status=1).stderr


def test_stock_transformers_refuses_an_attached_checkpoint(compressed, tmp_path):
    arguments = [compressed("gpt2")[0], "GPT2LMHeadModel"]  # the control
    for kind, name in (("qwen_exp_vision", "Qwen4ExpForConditionalGeneration"), ("gpt2", "GPT2LMHeadModel")):
        checkpoint, pack = compressed(kind)
        arguments += [gramlet.attach(checkpoint, pack.path, tmp_path / kind), name]
    run = subprocess.run([sys.executable, "-c", STOCK_LOADS, *arguments], capture_output=True, text=True)
    outcomes = run.stdout.splitlines()
    assert outcomes[:2] == ["loaded"] * 2, run.stderr
    assert ["load-with-gramlet" in outcome for outcome in outcomes[2:]] == [True] * 4


def test_one_pack_serves_an_fp8_backbone_with_an_fp8_table(compressed, tmp_path):
    pytest.importorskip("accelerate")
    checkpoint, pack = compressed("qwen_exp")
    (table,), projection = pack, "model.layers.1.self_attn.o_proj.weight"
    expected = stock_on_decoded_rows(checkpoint, pack)

    def to_fp8(tensors):
        for name in [name for name in tensors if ".ngram_embedding." in name or name == projection]:
            tensors[name] = (tensors[name] * 256).to(torch.float8_e4m3fn)
        expected.get_parameter(projection).data.copy_(tensors[projection].float() / 256)
        scale = torch.full((1, 1), 1 / 256)
        return tensors | {f"{table}_scale": scale[0], f"{projection}_scale_inv": scale}

    quantization = {
        "quant_method": "fp8",
        "weight_block_size": [32, 32],
        "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
    }
    fp8 = rewrite(checkpoint, tmp_path / "fp8", to_fp8, config={"quantization_config": quantization})
    out = gramlet.attach(fp8, pack.path, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["quantization_config"] == quantization
    assert not any(".ngram_embedding." in name for name in stored_names(out))
    assert_same_logits(gramlet.load_model(out), expected)


@pytest.mark.parametrize("family", [layouts.deepseek, layouts.qwen, layouts.longcat])
def test_every_family_attaches_though_transformers_may_not_run_it(family, tmp_path, rng):
    tables = family(tmp_path / "source", rng)
    gramlet.compress(tmp_path / "source", tmp_path / "pack", effort="fast")
    out = gramlet.attach(tmp_path / "source", tmp_path / "pack", tmp_path / "out")
    modules = tuple(name.removesuffix("weight") for name in tables)
    assert stored_names(out) == {n for n in stored_names(tmp_path / "source") if not n.startswith(modules)}
    gramlet.attach(out, tmp_path / "pack", tmp_path / "again", trust_pack=True)
    assert layouts.contents(tmp_path / "again") == layouts.contents(out)


@pytest.mark.parametrize("file_of", [None, table_apart])
def test_the_table_is_not_downloaded(file_of, hub, assets, tmp_path, monkeypatch):
    monkeypatch.setattr("gramlet._attach.rows.SAMPLE_VALUES", 64 * 160)
    monkeypatch.setattr("gramlet._sources.sampling.END_VALUES", 160)
    monkeypatch.setattr("gramlet._assembly.PIECE_BYTES", 50_000)
    checkpoint = save_model(tmp_path / "whole", "qwen_exp", ngram_vocab_size_base=1500)
    pack = gramlet.compress(checkpoint, tmp_path / "pack", effort="fast")
    hub.publish("org/model", rewrite(checkpoint, tmp_path / "source", file_of=file_of))
    hub.publish("org/pack", pack.path)
    expected, (table,) = stock_on_decoded_rows(checkpoint, pack), pack.values()
    table_bytes = 4 * table.rows * table.width
    backbone_bytes = (checkpoint / "model.safetensors").stat().st_size - table_bytes

    def surplus(needed):
        fetched = sum(
            r.bytes
            for r in hub.requests
            if r.file in ("model.safetensors", *map(table_apart, pack), "rest.safetensors")
        )
        hub.requests.clear()
        return (fetched - needed) / table_bytes

    out = gramlet.attach("org/model", "org/pack", tmp_path / "out")
    assert 0 < surplus(backbone_bytes) < 0.02
    assert_same_logits(gramlet.load_model(out), expected)
    for needed in (backbone_bytes, 0):  # the second load finds the backbone in the cache
        assert_same_logits(gramlet.load_model("org/model", "org/pack"), expected)
        assert surplus(needed) < 0.02


def test_an_attached_checkpoint_on_the_hub(compressed, hub, tmp_path):
    checkpoint, pack = compressed("llama_tied")
    first = hub.publish("org/attached", gramlet.attach(checkpoint, pack.path, tmp_path / "out"))
    hub.publish("org/attached", checkpoint)
    assert_same_logits(
        gramlet.load_model("org/attached", revision=first), stock_on_decoded_rows(checkpoint, pack)
    )
    assert_same_logits(gramlet.load_model("org/attached"), load_stock(checkpoint))


def test_across_disks_it_copies(compressed, tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    checkpoint, pack = compressed("qwen_exp")
    source = rewrite(checkpoint, tmp_path / "source", file_of=table_apart)
    monkeypatch.setattr(os, "link", refuse)
    out = gramlet.attach(source, shutil.copytree(pack.path, tmp_path / "pack"), tmp_path / "out")
    shutil.rmtree(tmp_path / "pack")
    shutil.rmtree(source)
    assert_same_logits(gramlet.load_model(out), stock_on_decoded_rows(checkpoint, pack))


def test_only_a_models_own_files_travel_and_the_rest_are_listed(compressed, tmp_path, capsys):
    checkpoint, pack = compressed("llama_tied")
    named = {"auto_map": {"AutoModel": "modeling_x.X"}, "lexicon": "words.txt"}
    source = rewrite(checkpoint, tmp_path / "source", file_of=lambda name: "all.safetensors", config=named)
    save_file({"mtp.weight": torch.ones(2, 2)}, source / "mtp.safetensors")
    (source / "data").mkdir()
    private = ["service-account.json", "train.py", "data/customers.txt", "notes.md"]
    for file in (*private, "words.txt", "layers_x.py", "merges.txt"):
        (source / file).write_text("{}")
    (source / "modeling_x.py").write_text("from .layers_x import Layer")
    out = gramlet.attach(source, pack, tmp_path / "out")
    found = set(layouts.contents(out))
    assert found.isdisjoint(private)
    assert found > {"words.txt", "modeling_x.py", "layers_x.py", "merges.txt", "mtp.safetensors"}
    assert "copied: data, notes.md, service-account.json, train.py." in capsys.readouterr().err
    gramlet.decompress(out, tmp_path / "back", dtype="F32")
    assert (tmp_path / "back/mtp.safetensors").read_bytes() == (source / "mtp.safetensors").read_bytes()
    assert_same_logits(load_stock(tmp_path / "back"), gramlet.load_model(out))


@pytest.mark.filterwarnings("ignore:.*the index is ignored")
@pytest.mark.parametrize("index", ["absent", "sound", "damaged"])
def test_weights_that_are_not_the_models_stay_behind(index, compressed, tmp_path, capsys):
    checkpoint, pack = compressed("llama_tied")
    source = rewrite(checkpoint, tmp_path / "source", config={"steering": "steering.safetensors"})
    weight_map = dict.fromkeys(load_file(source / "model.safetensors"), "model.safetensors")
    if index != "absent":
        text = json.dumps({"weight_map": weight_map})
        (source / "model.safetensors.index.json").write_text(text if index == "sound" else "{")
    for file, name in {
        "customers": "secret",
        "old-00001-of-00001": "secret.0",
        "steering": "vector",
        "extra": "model.extra.weight",
    }.items():
        save_file({name: torch.ones(2, 2)}, source / f"{file}.safetensors")
    for file in (".env", "license_keys.txt", "notice_to_team.md", "LICENSE-MODEL", "License_apache-2.0.txt"):
        (source / file).write_text("secret" if file.islower() else "terms")
    out = gramlet.attach(source, pack, tmp_path / "out")
    everything = b"".join(file.read_bytes() for file in out.iterdir() if file.is_file())
    assert b"secret" not in everything and b'"vector"' in everything and b"model.extra" in everything
    assert (out / "LICENSE-MODEL").exists() and (out / "License_apache-2.0.txt").exists()
    left = "customers.safetensors, license_keys.txt, notice_to_team.md, old-00001-of-00001.safetensors"
    said = capsys.readouterr().err
    assert (
        f"not copied: .env, {left}." in said and "also copied: LICENSE-MODEL, License_apache-2.0.txt." in said
    )


def test_a_failure_leaves_nothing_and_an_empty_folder_will_do(compressed, tmp_path):
    def fill_disk(done, total):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoint, pack = compressed("gpt2")
    with pytest.raises(GramletError, match="out of disk"):
        gramlet.attach(checkpoint, pack.path, tmp_path / "out", progress=fill_disk)
    assert not any(tmp_path.iterdir())
    (tmp_path / "out").mkdir()
    seen = []
    gramlet.attach(checkpoint, pack.path, tmp_path / "out", progress=lambda *pair: seen.append(pair))
    assert seen[-1][0] == seen[-1][1] > 0


def test_a_missing_backbone_shard_is_named(compressed, tmp_path):
    checkpoint, pack = compressed("qwen_exp")
    source = rewrite(checkpoint, tmp_path / "source", file_of=table_apart)
    (source / "rest.safetensors").unlink()
    with pytest.raises(GramletError, match=r"lacks the shard rest\.safetensors"):
        gramlet.attach(source, pack.path, tmp_path / "out")


@pytest.mark.parametrize(
    ("attachment", "message"),
    [
        ({"version": 2}, "upgrade gramlet"),
        ({"version": 1, "path": "../elsewhere", "tables": {EMBEDDING: ""}}, "is damaged"),
        (None, "is damaged"),
    ],
)
def test_an_attachment_that_cannot_be_read(attachment, message, compressed, tmp_path):
    checkpoint, pack = compressed("llama_tied")
    edit_config(gramlet.attach(checkpoint, pack.path, tmp_path / "out"), ngram_pack=attachment)
    with pytest.raises(GramletError, match=message):
        gramlet.load_model(tmp_path / "out")


def test_another_pack_on_an_attached_checkpoint(compressed, tmp_path):
    checkpoint, pack = compressed("llama_untied")
    out = gramlet.attach(checkpoint, pack.path, tmp_path / "out")
    head = gramlet.compress(checkpoint, tmp_path / "head", tensor="lm_head.weight", effort="fast")
    assert_same_logits(
        gramlet.load_model(out, head.path), stock_on_decoded_rows(checkpoint, {**pack, **head})
    )
    with pytest.raises(GramletError, match=f"keeps {EMBEDDING} in its own pack"):
        gramlet.attach(out, head.path, tmp_path / "again")
    finer = gramlet.compress(checkpoint, tmp_path / "finer", tensor=EMBEDDING, bits=4, effort="fast")
    model = gramlet.load_model(out, finer.path, trust_pack=True)
    assert_same_logits(model, stock_on_decoded_rows(checkpoint, finer))


def test_sub_folders_are_kept_but_for_copies_of_the_model(compressed, hub, tmp_path):
    checkpoint, pack = compressed("llama_tied")
    source = rewrite(checkpoint, tmp_path / "source")
    gramlet.attach(source, pack, source / "earlier")
    shutil.copytree(pack.path, source / "packs" / "small")
    kept = {"1_Pooling/config.json", "2_Dense/model.safetensors", "router/query/1_Dense/pytorch_model.bin"}
    kept.add("router/router_config.json")
    for file in (
        *kept,
        "onnx/config.json",
        "original/model.safetensors",
        "checkpoint-9/a.json",
        ".git/a.json",
    ):
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        (source / file).write_text(json.dumps({"types": {"query/1_Dense": ""}} if "router_" in file else {}))
    (source / "modules.json").write_text(
        json.dumps([{"path": p} for p in ("", "1_Pooling", "2_Dense", "router")])
    )
    hub.publish("org/model", source)
    for name, place in (("local", source), ("remote", "org/model")):
        out = gramlet.attach(place, pack, tmp_path / name)
        found = {path.relative_to(out).as_posix() for path in out.glob("*/**/*.*")}
        assert {file for file in found if not file.startswith("pack/")} == kept
        assert all((out / file).read_text() == (source / file).read_text() for file in kept)


def test_an_attached_checkpoint_stands_for_its_pack(compressed, hub, tmp_path, cli):
    checkpoint, pack = compressed("llama_tied")
    out = gramlet.attach(checkpoint, pack, tmp_path / "out")
    hub.publish("org/attached", out)
    assert gramlet.inspect("org/attached") == gramlet.inspect(out) == gramlet.inspect(pack)
    assert not any(request.file.endswith(".safetensors") for request in hub.requests)
    for place in (out, "org/attached"):
        assert (gramlet.open(place)[EMBEDDING].lookup([3]) == pack[EMBEDDING].lookup([3])).all()
        gramlet.verify(place)
    next(out.glob("backbone-*")).unlink()
    assert "backbone-00001-of-00001" in cli("verify", out, status=1).stderr
    gramlet.compress(checkpoint, out / "pack", tensor=EMBEDDING, bits=3, overwrite=True)
    with pytest.raises(GramletError, match="is not the pack that was attached"):
        gramlet.open(out)
