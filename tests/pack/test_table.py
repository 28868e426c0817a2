"""Lookups."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from layouts import BF16, every_row, relative_error

import gramlet
from gramlet import GramletError


@pytest.fixture
def source(tmp_path, rng):
    rows = rng.normal(1, 1, (601, 64)) * rng.choice([1, 1e-3], (601, 1))  # some centred, some not
    np.save(tmp_path / "t.npy", rows)
    return rows


@pytest.fixture(params=["disk", "ram"])
def table(request, source, tmp_path, small_parts):
    return gramlet.compress(tmp_path / "t.npy", tmp_path / "pack", effort="fast", threads=3)["t"].to(
        request.param
    )


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint16, ">i8"])
def test_ids_of_any_shape_and_integer_type(table, source, shape, dtype, rng):
    ids = rng.integers(601, size=shape).astype(dtype)
    rows = table.lookup(ids)
    assert (rows.shape, rows.dtype) == ((*shape, 64), np.float32)
    assert np.array_equal(rows, every_row(table)[ids])
    assert relative_error(every_row(table), source) < 0.06


def test_torch_in_torch_out(table):
    expected = torch.from_numpy(every_row(table))
    for ids in (
        torch.arange(600).view(20, 30).T[::2],
        torch.tensor([600, 0], dtype=torch.int16),
        torch.tensor(3),
    ):
        assert torch.equal(table.lookup(ids), expected[ids.long()])
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            out = torch.empty(*ids.shape, 64, dtype=dtype)
            assert table.lookup(ids, out=out) is out
            assert torch.equal(out, expected[ids.long()].to(dtype))


@pytest.mark.parametrize("offset", [0, 1])
def test_a_large_lookup_is_shared_between_threads_and_streamed(isa, table, offset, rng):
    ids = rng.integers(601, size=70_001)
    out = torch.empty(ids.size * 64 + 1, dtype=torch.bfloat16)[offset:][: ids.size * 64].view(-1, 64)
    assert torch.equal(table.lookup(ids, out=out), torch.from_numpy(every_row(table)).bfloat16()[ids])


def test_threads_can_share_a_table(table, rng):
    batches = rng.integers(601, size=(16, 2000))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(table.lookup, batches)), every_row(table)[batches])


@pytest.mark.parametrize("bad", [-1, 601, 2**32, -(2**63)])
def test_an_id_out_of_range_raises_and_writes_nothing(table, bad):
    out = np.zeros((2, 64), BF16)
    with pytest.raises(GramletError, match=f"row id {bad} is out of range: t has 601 rows") as caught:
        table.lookup([5, bad], out=out)
    assert isinstance(caught.value, IndexError)
    assert not out.any()
    table.prefetch([5, 600])
    with pytest.raises(IndexError):
        table.prefetch([bad])


@pytest.mark.parametrize("ids", [[1.0], [True], [2**70], torch.tensor([1.0]), torch.tensor([True])])
def test_ids_must_be_integers(table, ids):
    with pytest.raises(GramletError, match="must be integers"):
        table.lookup(ids)


@pytest.mark.parametrize(
    "out",
    [
        np.empty((1, 64), np.float32),
        np.empty((2, 64)),
        np.empty((64, 2), np.float32).T,
        np.frombuffer(bytes(512), np.float32).reshape(2, 64),
        torch.empty(2, 128)[:, ::2],
        torch.empty(2, 64, device="meta"),
        torch.empty(2, 64, requires_grad=True),
        [],
    ],
)
def test_an_unusable_output_is_refused(table, out):
    with pytest.raises(GramletError, match="out must"):
        table.lookup([1, 2], out=out)


@pytest.mark.parametrize("placement", ["disk", "ram"])
@pytest.mark.parametrize("edges", [(0, 300, 601), (0, 1, 1, 257, 601)])
def test_shards_sum_to_the_table(table, placement, edges):
    ids = np.arange(-1, 603)
    shards = [table.to(placement, rows=range(*edges[rank : rank + 2])) for rank in range(len(edges) - 1)]
    assert np.array_equal(
        sum(shard.lookup(ids) for shard in shards), np.pad(every_row(table), [(1, 2), (0, 0)])
    )
    assert not shards[0].to("ram").lookup(ids[edges[1] + 1 :]).any()


def test_bad_placements_and_names(table, tmp_path):
    with pytest.raises(GramletError, match="unknown placement 'tape'"):
        table.to("tape")
    with pytest.raises(GramletError, match="within range"):
        table.to("ram", rows=range(602))
    with pytest.raises(KeyError, match="no table u; it has t"):
        gramlet.open(tmp_path / "pack")["u"]
    assert "u" not in gramlet.open(tmp_path / "pack")
    assert copy.deepcopy(table) is table


@pytest.mark.parametrize("size", [0, 500])  # the second leaves the row's page mapped
def test_a_file_cut_short_while_open_raises_instead_of_crashing(table, size, tmp_path):
    before = every_row(table)
    os.truncate(tmp_path / "pack" / "table-000.part-001.safetensors", size)
    if table.placement == "disk":
        for ids in ([300], [0] * 70_000 + [300]):
            with pytest.raises(GramletError, match="truncated"):
                table.lookup(ids)
    else:
        assert np.array_equal(every_row(table), before)
    assert np.array_equal(table.lookup([0, 600]), before[[0, 600]])
