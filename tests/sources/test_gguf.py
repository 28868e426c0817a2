"""GGUF as a source, against the gguf package."""

import contextlib
import functools
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from ggufs import HEADS, SCALE, TABLE, Blocks, Key, Kind, dequantised, outline, quantised, save_gguf
from layouts import contents, every_row, relative_error

import gramlet
from gramlet import GramletError
from gramlet._families.discovery import find_tables
from gramlet._sources.gguf.header import read_header
from gramlet._sources.gguf.types import BLOCK_TYPES, GGML_TYPES, POINTS
from gramlet._sources.stores import LocalStore
from gramlet._sources.tensors import Checkpoint

BARE = {"general.architecture": "none"}


def rows_of(source, *names):
    return {table.name: table.read(0, table.rows) for table in find_tables(Checkpoint(source), names)}


def test_types_have_the_packages_numbers_and_sizes():
    known = {kind.name: (kind.value, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
    assert {name: GGML_TYPES[name][:3] for name in known.keys() & GGML_TYPES}.items() <= known.items()
    assert len(known.keys() & GGML_TYPES) >= len(GGML_TYPES) - 2


@pytest.mark.parametrize("dtype", sorted(BLOCK_TYPES.keys() - POINTS))
def test_any_run_of_rows_decodes_as_in_the_package(tmp_path, rng, dtype):
    kind = BLOCK_TYPES[dtype]
    blocks = Blocks(
        rng.integers(0, 120, (9, kind.row_bytes(512)), np.uint8), kind.id, (9, 512)
    )  # finite gains
    path = save_gguf(tmp_path / "m.gguf", BARE, {"before": np.ones(3, np.float32), "t": blocks})
    (table,) = find_tables(Checkpoint(path))
    np.testing.assert_array_equal(table.read(2, 7), dequantised(blocks)[2:7])
    pack = gramlet.compress(path, tmp_path / "pack", effort="fast", basis=False)  # whatever its error
    assert gramlet.inspect(pack)["tables"][0]["source_dtype"] == dtype


@pytest.mark.parametrize(
    ("dtype", "first"), [("Q1_0", [-1, -1, 1, -1, -1, 1, 1, 1]), ("Q2_0", [-1, 0, 1, 2])]
)
def test_types_newer_than_the_package(tmp_path, dtype, first):
    kind = GGML_TYPES[dtype]
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100] * 16), np.uint8)
    path = save_gguf(tmp_path / "m.gguf", BARE, {"t": Blocks(block, kind.id, (1, kind.block))})
    np.testing.assert_array_equal(rows_of(path)["t"], 0.5 * np.tile(first, (1, 16)))


@pytest.mark.parametrize("dtype", ["F8_E4M3", "Q8_0", "F32"])
def test_the_scale_applies_to_every_type(tmp_path, rng, dtype):
    keys, tensors = outline("qwen", rng)
    if dtype == "F8_E4M3":
        stored = tensors[TABLE].astype(ml_dtypes.float8_e4m3fn)
        tensors[TABLE], rows = Blocks(stored, 43, stored.shape), stored.astype(np.float32)
    else:
        tensors[TABLE] = quantised(tensors[TABLE], dtype)
        rows = dequantised(tensors[TABLE])
    path = save_gguf(tmp_path / "m.gguf", keys, tensors | {SCALE: np.float32([0.25])})
    np.testing.assert_array_equal(rows_of(path)[TABLE], rows / 4)
    gramlet.decompress(gramlet.compress(path, tmp_path / "pack"), tmp_path / "back.safetensors")
    assert relative_error(rows_of(tmp_path / "back.safetensors")[TABLE], rows / 4) < 0.08


@pytest.mark.parametrize("family", ["qwen", "deepseek", "gemma"])
@pytest.mark.parametrize("per_split", [0, 1, 3])
def test_each_family_is_recognised_whole_or_in_splits(tmp_path, rng, family, per_split):
    keys, tensors = outline(family, rng)
    tensors[TABLE] = quantised(tensors[TABLE], "Q4_0")
    save_gguf(tmp_path / "m.gguf", keys, tensors, per_split)
    for source in (tmp_path, *tmp_path.glob("*.gguf")):
        tables = find_tables(Checkpoint(source))
        assert {table.family for table in tables} == {family}
        np.testing.assert_array_equal(
            np.concatenate([t.read(0, t.rows) for t in tables]), dequantised(tensors[TABLE])
        )
    assert list(rows_of(tmp_path, "token_embd.weight")) == ["token_embd.weight"]


def test_deepseeks_tables_are_cut_apart_each_with_its_hash(tmp_path, rng):
    keys, tensors = outline("deepseek", rng)
    first, second = find_tables(Checkpoint(joined := save_gguf(tmp_path / "m.gguf", keys, tensors)))
    assert (first.hash.multipliers, second.hash.multipliers) == ((3, 5, 7), (9, 11, 13))
    assert (first.rows, second.rows, second.head_starts) == (420, 508, (0, 113, 240, 371))

    apart = dict(zip([first.name, second.name], np.split(tensors[TABLE], [420]), strict=True))
    earlier = rows_of(save_gguf(tmp_path / "earlier.gguf", {"general.architecture": "deepseek41"}, apart))
    np.testing.assert_equal(earlier, apart)
    np.testing.assert_equal(rows_of(joined), apart)


def test_the_hub_gives_the_same_pack_from_the_tables_bytes_alone(tmp_path, rng, hub):
    keys, tensors = outline("qwen", rng)
    tensors["blk.0.large.weight"] = np.zeros((2000, 1000), np.float32)
    local = gramlet.compress(save_gguf(tmp_path / "repo/Q4/m.gguf", keys, tensors, 3), tmp_path / "local")
    save_gguf(tmp_path / "repo/mmproj.gguf", BARE, {})
    hub.publish("org/model", tmp_path / "repo")
    for source in ("org/model", "org/model/Q4/m-00001-of-00002.gguf"):
        hub.requests.clear()
        remote = gramlet.compress(source, tmp_path / "remote", overwrite=True)
        np.testing.assert_array_equal(every_row(remote[TABLE]), every_row(local[TABLE]))
        assert sum(request[-1] for request in hub.requests) < 2**20

    save_gguf(tmp_path / "repo/Q4/other.gguf", keys, tensors)
    with pytest.raises(GramletError, match=r"name one:\n  .*/m-00001-of-00002.gguf\n  .*/other.gguf"):
        Checkpoint(tmp_path / "repo/Q4")
    with pytest.raises(GramletError, match=r"org/model has no absent\.gguf"):
        Checkpoint("org/model/absent.gguf")


def test_the_sources_rounding_is_reported(tmp_path, rng, cli):
    keys, tensors = outline("qwen", rng)
    save_gguf(tmp_path / "m.gguf", keys, tensors | {TABLE: quantised(tensors[TABLE], "Q4_0")})
    assert "Q4_0. That adds about 0.0074" in " ".join(cli("compress", "m.gguf", "pack").stdout.split())
    assert relative_error(rows_of(tmp_path / "m.gguf")[TABLE], tensors[TABLE]) == pytest.approx(
        0.0074, rel=0.03
    )


def offsets(values):
    return {"qwen4exp.ple.head_offsets": Key(values, Kind.ARRAY, Kind.UINT64)}


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {TABLE: None}, "lacks its table"),
        ({}, {TABLE: np.ones((419, 160), np.float32)}, "ask for 420 x 160"),
        ({}, {TABLE: np.ones((512, 128), np.float32)}, "ask for 420 x 160"),
        ({}, {TABLE: np.ones((512, 160), np.int8)}, "cannot be read"),
        ({}, {TABLE: Blocks(np.ones((512, 70), np.uint8), 99, (512, 160))}, "ggml type 99.*cannot be read"),
        ({}, {TABLE: np.full((512, 160), np.inf, np.float16)}, "non-finite"),
        ({}, {SCALE: np.float32([0])}, "unusable scale"),
        (offsets([0, 1, 2, 3]), {}, "not the running sum"),
        ({"qwen4exp.ple.ngram_size": 4}, {}, "disagree on the number"),
        ({"qwen4exp.ple.heads_per_ngram": "two"}, {}, "heads_per_ngram in .* must be an integer"),
        ({"general.alignment": 12}, {}, "a multiple of 8"),
        ({"nested": functools.reduce(lambda inner, _: [inner], range(20), 1)}, {}, "more than 16 deep"),
        ({"split.count": Key(3, Kind.UINT16)}, {}, "is one of 3 splits"),
    ],
)
def test_a_faulty_model_is_refused_by_name(tmp_path, rng, keys, tensors, message):
    good_keys, good = outline("qwen", rng)
    path = save_gguf(
        tmp_path / "m.gguf", good_keys | keys, {k: v for k, v in (good | tensors).items() if v is not None}
    )
    with pytest.raises(GramletError, match=message):
        gramlet.compress(path, tmp_path / "pack")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:100], "ends inside its GGUF header"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data[:4] + struct.pack("<I", 4) + data[8:], "has version 4"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "is big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "the limit is"),
        (lambda data: data.replace(b"output_norm.weight", b"\xffutput_norm.weight"), "not UTF-8"),
        (lambda data: data.replace(b"ple.ngram_size", b"ple.layers\0\0\0\0"), "ngram_size"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, rng, change, message):
    path = save_gguf(tmp_path / "m.gguf", *outline("qwen", rng))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(GramletError, match=message):
        rows_of(path)


def test_splits_that_are_absent_or_out_of_order_are_refused(tmp_path, rng):
    first = save_gguf(tmp_path / "m.gguf", *outline("qwen", rng), per_split=1)
    _, second, _, last = sorted(tmp_path.iterdir())
    last.unlink()
    with pytest.raises(GramletError, match=f"lacks its split {last.name}"):
        Checkpoint(first)
    last.write_bytes(second.read_bytes())
    with pytest.raises(GramletError, match=r"should have split\.no 3"):
        Checkpoint(first)
    first.unlink()
    with pytest.raises(GramletError, match="lacks its first split"):
        Checkpoint(second)


def test_a_header_is_written_back_byte_for_byte(tmp_path, rng):
    keys, tensors = outline("deepseek", rng)
    keys |= {f"key{kind.value}": Key(1, kind) for kind in Kind if kind not in (Kind.STRING, Kind.ARRAY)}
    keys |= {"vocabulary": [f"token {number}" for number in range(20_000)]}  # past the first read
    tensors = {"future": Blocks(np.ones(64, np.uint8), 99, (3, 5))} | tensors
    path = save_gguf(tmp_path / "m.gguf", keys, tensors)
    header = read_header(LocalStore(path), path.name)
    assert path.read_bytes().startswith(header.dump()) and header.file_bytes == path.stat().st_size
    assert header.get("deepseek41.ple.head_vocab_sizes") == HEADS


@pytest.mark.parametrize("family", ["qwen", "deepseek", "gemma"])
def test_a_fuzzed_header_gives_rows_or_a_message(tmp_path, rng, family):
    path = save_gguf(tmp_path / "m.gguf", *outline(family, rng))
    original, refused = contents(tmp_path)["m.gguf"], 0
    length = len(read_header(LocalStore(path), path.name).dump())
    for _ in range(1500):
        damaged = bytearray(original[:length])
        for at in rng.integers(0, length, rng.integers(1, 4)):
            damaged[at] = rng.choice([0, 1, 9, 255, rng.integers(256)])
        with path.open("r+b") as file:
            file.write(damaged)
        refused += 1
        with contextlib.suppress(GramletError):
            for table in find_tables(Checkpoint(path)):
                assert table.read(table.rows - 1, table.rows).shape == (1, table.width)
            refused -= 1
    assert 500 < refused < 1500
