"""The released models, from the sizes that their makers publish."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from layouts import E4M3, E8M0, every_row, relative_error, save

import gramlet
from gramlet._families import deepseek, qwen
from gramlet._families.discovery import find_tables
from gramlet._sources.tensors import Checkpoint

REAL_ROWS = Path(__file__).parents[3] / "shared/data/checkpoints/dsv41_real_rows.json"
ENGRAM = "layers.1.engram.embed"
DEEPSEEK = {
    "engram_layer_ids": [1, 14],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_vocab_size": 16_000_000,
    "engram_compressed_vocab_size": 99_092,
}
# By layer: the table's rows, the shard that holds it, and that file's bytes.
DEEPSEEK_SHARDS = {1: (384_006_168, 47, 101_535_150_936), 14: (384_016_682, 48, 101_537_926_640)}


def test_hash_constants_are_the_published_ones():
    first, second = (deepseek.layer_hash(DEEPSEEK, layer) for layer in (1, 14))
    assert first.multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert second.multipliers == (67716810739261, 51510806800915, 30921347202721, 82619226485591)
    ple = qwen.layer_hash({"vocab_size": 248_320, "ngram_vocab_size_base": 20_000_000}, 0)
    assert ple.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert [
        (len(h.head_sizes), h.head_sizes[0], h.head_sizes[-1], sum(h.head_sizes))
        for h in (first, second, ple)
    ] == [
        (24, 16_000_057, 16_000_463, 384_006_168),
        (24, 16_000_477, 16_000_889, 384_016_682),
        (16, 20_000_003, 20_000_171, 320_001_446),
    ]


@pytest.fixture
def full_size_deepseek(tmp_path):
    """Sparse files, laid out as the released ones are: their sizes come out the same to the byte."""
    (tmp_path / "config.json").write_text(json.dumps({"text_config": DEEPSEEK}))
    for layer, (rows, shard, released_bytes) in DEEPSEEK_SHARDS.items():
        header, end = {}, 0
        for name, dtype, height, width in (
            ("embed.weight", "F8_E4M3", rows, 256),
            ("embed.scale", "F8_E8M0", rows, 8),
            ("q_weight", "BF16", 4, 5120),
            ("k_weight", "BF16", 4, 5120),
            ("wkv.weight", "F8_E4M3", 25_600, 6144),
            ("wkv.scale", "F8_E8M0", 800, 192),
        ):
            offsets = [end, end := end + height * width * (2 if dtype == "BF16" else 1)]
            header[f"layers.{layer}.engram.{name}"] = {
                "dtype": dtype,
                "shape": [height, width],
                "data_offsets": offsets,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (tmp_path / f"model-000{shard}-of-00048.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            assert file.truncate(file.tell() + end) == released_bytes
    return tmp_path


def test_plan_at_deepseeks_real_size(full_size_deepseek, cli):
    assert "202.8 GB to 50.7 GB" in cli("plan", full_size_deepseek).stdout


def test_source_rows_past_four_gigabytes(full_size_deepseek):
    marked = [2**23 - 1, 2**23, 2**24 - 1, 2**24, 384_006_167]
    with (full_size_deepseek / "model-00047-of-00048.safetensors").open("r+b") as file:
        for mark, row in enumerate(marked):
            file.seek(664 + 256 * row)
            file.write(b"\x38" * 256)  # 1.0
            file.seek(98_305_579_672 + 8 * row)
            file.write(bytes([127 + mark]) * 8)
    table = find_tables(Checkpoint(full_size_deepseek))[0]
    assert [set(table.read(row, row + 1)[0]) for row in marked] == [{1}, {2}, {4}, {8}, {16}]


@pytest.mark.skipif(not REAL_ROWS.exists(), reason="the repository does not carry real rows")
def test_real_deepseek_rows(tmp_path):
    rows = json.loads(REAL_ROWS.read_bytes())["rows"]
    weight, scale = (
        np.array([list(base64.b64decode(r[key])) for r in rows], np.uint8) for key in ("fp8", "e8m0")
    )
    truth = weight.view(E4M3).astype(float) * 2.0 ** (scale.astype(int) - 127).repeat(32, axis=1)
    tensors = {f"{ENGRAM}.weight": weight.view(E4M3), f"{ENGRAM}.scale": scale.view(E8M0)}
    pack = gramlet.compress(save(tmp_path / "rows.safetensors", tensors), tmp_path / "pack")
    assert relative_error(every_row(pack[f"{ENGRAM}.weight"]), truth) < 0.08
    assert gramlet.inspect(pack.path)["bytes"] == 12 * 66
