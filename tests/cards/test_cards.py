import shutil

import numpy as np
import pytest
from ggufs import outline, save_gguf
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from stock_models import EMBEDDING, rewrite
from tiny_adapters import ENGRAM, base_model, with_memory
from transformers import AutoModelForCausalLM

import gramlet
from gramlet import GramletError
from gramlet._cards import credit

SOURCE_CARD = """---
license: other
license_name: "Team: [no] # terms\\n---\\nlicense: mit"
language: [en, no]
pipeline_tag: text-generation
library_name: transformers
base_model: org/ancestor
model-index: [{name: scores of the original}]
---
By the original's authors.
"""


@pytest.fixture
def source(compressed, tmp_path):
    folder = rewrite(compressed("llama_tied")[0], tmp_path / "source")
    (folder / "README.md").write_text(SOURCE_CARD)
    (folder / "LICENSE.txt").write_text("terms")
    return folder


def metadata(folder):
    return ModelCard.load(folder / "README.md").data.to_dict()


def test_a_pack_and_an_attached_model_carry_the_sources_credit(source, hub, tmp_path):
    (source / "License-of-our-lab.md").write_text("more terms")
    hub.publish("org/model", source)
    pack = gramlet.compress("org/model", tmp_path / "pack", tensor=EMBEDDING, effort="fast")
    attached = gramlet.attach("org/model", pack, tmp_path / "attached")
    assert (attached / "License-of-our-lab.md").exists()
    again = gramlet.attach(attached, pack, tmp_path / "again")
    for folder, library in ((pack.path, "gramlet"), (attached, "transformers"), (again, "transformers")):
        assert metadata(folder) == {
            "license": "other",
            "license_name": "Team: [no] # terms\n---\nlicense: mit",
            "language": ["en", "no"],
            "pipeline_tag": "text-generation",
            "library_name": library,
            "base_model": "org/model",
            "base_model_relation": "quantized",
            "tags": ["gramlet"],
        }
        assert (folder / "SOURCE_README.md").read_text() == SOURCE_CARD
        assert (folder / "LICENSE.txt").read_text() == "terms"
        assert f"| {pack[EMBEDDING].error:.4f} |" in (folder / "README.md").read_text()


def test_a_local_source_gives_away_neither_its_path_nor_its_own_base(source, tmp_path):
    pack = gramlet.compress(source, tmp_path / "pack", tensor=EMBEDDING, effort="fast")
    assert "base_model" not in metadata(pack.path)
    assert str(tmp_path) not in (pack.path / "README.md").read_text()


def test_the_files_beside_a_named_gguf_are_not_its_credit(tmp_path, rng):
    project = tmp_path / "project"
    model = save_gguf(project / "model.gguf", *outline("qwen", rng))
    for name in ("README.md", "LICENSE"):
        (project / name).write_text("my private notes")

    def copies(folder):
        return {file.name for file in folder.rglob("*.*") if b"private notes" in file.read_bytes()}

    pack = gramlet.compress(model, tmp_path / "pack")
    attached = gramlet.attach(model, pack, tmp_path / "attached")
    assert not (copies(pack.path) or copies(attached) or (attached / "LICENSE").exists())
    assert copies(gramlet.attach(project, pack, tmp_path / "from the folder")) == {"SOURCE_README.md"}


def test_a_shrunk_adapter_names_its_base(hub, tmp_path):
    base_model().save_pretrained(tmp_path / "base")
    hub.publish("org/base", tmp_path / "base")
    model = with_memory(AutoModelForCausalLM.from_pretrained("org/base"), ENGRAM)
    model.save_pretrained(tmp_path / "adapter")
    shrunk = gramlet.shrink(tmp_path / "adapter", tmp_path / "shrunk")
    assert (metadata(shrunk)["base_model"], metadata(shrunk)["base_model_relation"]) == (
        "org/base",
        "adapter",
    )
    assert "weights are not included" in (shrunk / "README.md").read_text()


@pytest.mark.parametrize("name", ["<img src=x>", "a|b", "`[x](y)`", "``\n\n# *x*", "![x](y)"])
def test_a_tables_name_stays_text(name, tmp_path, rng):
    gramlet.compress(rng.normal(size=(40, 32)), tmp_path, tensor=name, effort="fast")
    blocks = MarkdownIt().enable("table").parse(ModelCard.load(tmp_path / "README.md").text)
    cells = [blocks[at + 1] for at, block in enumerate(blocks) if block.type == "td_open"]
    assert [(part.type, part.content) for part in cells[0].children] == [
        ("code_inline", " ".join(name.split()))
    ]
    assert cells[1].content == "40 × 32"


def test_only_our_own_card_is_replaced(source, tmp_path):
    def compress_anew(bits):
        gramlet.compress(np.eye(32), tmp_path / "pack", bits=bits, effort="fast", overwrite=True)

    card = gramlet.compress(source, tmp_path / "pack", tensor=EMBEDDING, effort="fast").path / "README.md"
    compress_anew(3)
    assert "license" not in metadata(card.parent)
    assert not card.with_name("SOURCE_README.md").exists()
    card.write_text("My own words")
    compress_anew(2)
    assert card.read_text() == "My own words"


@pytest.mark.parametrize(
    "card", [b"---\nlicense: [mit\n---\n", b"---\n- mit\n---\n", "caf\xe9".encode("latin-1")]
)
def test_a_broken_card_is_kept_and_reported(card, source, tmp_path):
    (source / "README.md").write_bytes(card)
    (source / "LICENSE.txt").unlink()
    with pytest.warns(UserWarning, match="cannot read the license"):
        pack = gramlet.compress(source, tmp_path / "pack", tensor=EMBEDDING, effort="fast")
    assert (pack.path / "SOURCE_README.md").read_bytes() == card
    assert (
        "license" not in metadata(pack.path) and "found no license" in (pack.path / "README.md").read_text()
    )


def test_a_card_from_windows_and_one_past_the_limit(source, tmp_path, monkeypatch):
    (source / "README.md").rename(source / "Readme.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n"
    )
    assert metadata(gramlet.compress(source, tmp_path / "pack", tensor=EMBEDDING).path)["license"] == "mit"
    shutil.rmtree(tmp_path / "pack")
    monkeypatch.setattr(credit, "MAX_FILE_BYTES", 10)
    with pytest.raises(GramletError, match="exceeds the limit"):
        gramlet.compress(source, tmp_path / "pack", tensor=EMBEDDING)
    assert not (tmp_path / "pack").exists()
