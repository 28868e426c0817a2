"""The Triton kernels against the NumPy reference, bit for bit, on random records."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from random_codes import random_allocation, random_basis, random_program, random_records
from tiny_bases import reference_rows

from gramlet._codecs.allocation import allocate
from gramlet._codecs.basis import Allocation, Ring
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.coding import Coding, ExactRows
from gramlet._codecs.program import Means
from gramlet._kernels.cpu import split_tiers

pytestmark = pytest.mark.usefixtures("device")

ROWS = 50
VALUES = 1500 if not torch.cuda.is_available() else 2**20  # in a lookup: the interpreter is slow


def random_starts(rng, runs):
    return 0, *sorted(rng.choice(np.arange(1, ROWS), runs - 1, replace=False).tolist())


def fitted_shape(rng, wanted, width, starts=(0,), slices=1):
    """A random basis with the rings that `compress` would choose for sloping rows."""
    return random_basis(rng, allocate(np.geomspace(30, 0.03, width), wanted), starts, slices)


@pytest.fixture
def gpu():
    from gramlet._kernels import gpu  # once `device` has chosen between the compiler and the interpreter

    return gpu


@pytest.fixture
def check(gpu, device, rng):
    def check(code, width, runs=0, dtype=torch.float32, slices=1, exact=None, ids=None):
        """`width` is a slice's. A third of the rows are kept whole, if `exact` gives their type."""
        records, width = random_records(rng, code, width, ROWS, slices), slices * width
        means = Means.zero(width)
        if runs:
            means = Means(random_starts(rng, runs), rng.normal(size=(runs, width)).astype(np.float32))
        if exact:
            kept = np.arange(1, ROWS, 3)
            exact = ExactRows(kept, rng.normal(size=(len(kept), width)).astype(exact).astype(np.float32))
        coding = Coding(code, None, means, slices, exact)
        tiers = [torch.from_numpy(tier).to(device) for tier in split_tiers(code.levels, records)]
        gatherer = gpu.Gatherer(coding, tiers, range(ROWS), False, device)

        ids = rng.permutation(ROWS)[: 3 + VALUES // width] if ids is None else ids
        levels = 1 + np.arange(ids.size).reshape(ids.shape) % code.levels
        out = torch.full((len(ids) + 1, *ids.shape[1:], width), 7.0, dtype=dtype, device=device)
        each = torch.from_numpy(levels).to(device) if code.levels > 1 else None
        gatherer.lookup(out[:-1], torch.from_numpy(ids).to(device), each, code.levels, False)
        expected = np.stack([reference_rows(coding, records, 1 + level) for level in range(code.levels)])
        assert torch.equal(out[:-1].cpu(), torch.from_numpy(expected[levels - 1, ids]).to(dtype))
        assert (out[-1] == 7).all()
        assert gatherer.counts(reset=False) == [ids.size, (levels > 1).sum(), (levels - 1).sum()]

    return check


@pytest.mark.parametrize("width", [160, 256])
@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_every_rate(bits, effort, width, check):
    check(Format(bits, effort=effort).code(width)[0], width)


@pytest.mark.parametrize("width", [160, 256])
@pytest.mark.parametrize(("levels", "signs"), [(2, False), (3, False), (4, False), (4, True)])
def test_ladders_read_to_each_rows_own_level(levels, signs, width, check):
    check(Format(ladder=levels, signs=signs).code(width)[0], width, runs=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_outputs_round_to_nearest_even(dtype, check):
    check(Format(2).code(256)[0], 256, runs=24, dtype=dtype)


@pytest.mark.parametrize("seed", range(24))
def test_any_program_at_any_width(seed, check):
    """Rings that end inside a byte, rings no longer than a window, and rows longer than a launch's block."""
    draw = np.random.default_rng(seed)
    bits, width = 1 + seed % 4, int(draw.integers(8, (12, 40, 1200)[seed % 3]))
    program = random_program(draw, bits, width, seed % 8 < 4, draw.integers(1, 5))
    check(program, width, runs=int(draw.integers(0, 20)))


def test_the_launch_for_large_batches(gpu, check, monkeypatch):
    monkeypatch.setattr(gpu, "SMALL_BATCH_VALUES", 0)
    check(Format(2).code(160)[0], 160, runs=16)
    check(Format(ladder=4).code(256)[0], 256)


@pytest.mark.parametrize(("width", "wanted"), [(64, Format(2)), (19, Format(3)), (40, Format(ladder=3))])
def test_slices_have_records_of_their_own(width, wanted, check):
    check(wanted.code(width)[0], width, runs=3, slices=3)


@pytest.mark.parametrize("stored", [bfloat16, np.float16, np.float32])
def test_exact_rows_take_the_place_of_their_records(stored, check, rng):
    ids = np.array([0, 1, 2, 4, 21, 22, 46, 48, 49])
    check(Format(ladder=2).code(20)[0], 20, runs=2, slices=2, exact=stored, ids=ids)
    check(fitted_shape(rng, Format(2), 20, slices=2), 20, runs=1, slices=2, exact=stored, ids=ids)


@pytest.mark.parametrize(
    ("width", "wanted", "dtype"),
    [
        (256, Format(2), torch.float32),
        (160, Format(1), torch.bfloat16),
        (72, Format(3.5), torch.float16),
        (64, Format(6), torch.float32),
        (64, Format(ladder=4), torch.float32),
    ],
)
def test_a_basis_at_every_rate(width, wanted, dtype, check, rng):
    check(fitted_shape(rng, wanted, width), width, runs=1, dtype=dtype, ids=rng.integers(ROWS, size=13))


@pytest.mark.parametrize("seed", range(24 if torch.cuda.is_available() else 8))
def test_any_basis_at_any_width(seed, check):
    """Rings that overlap, end inside a byte or are no longer than a window, and tiles of several runs."""
    draw = np.random.default_rng(seed)
    width, slices = int(draw.integers(8, (10, 24, 40, 90)[seed % 4])), 1 + (seed % 4 == 1)
    allocation = random_allocation(draw, width, int(draw.integers(1, 5)))
    basis = random_basis(draw, allocation, random_starts(draw, 1 + seed % 3), slices)
    check(basis, width, runs=seed % 2 * 2, slices=slices, ids=draw.integers(ROWS, size=(14, 1)))


@pytest.mark.parametrize(("large", "width"), [(False, 24), (True, 72)])
def test_each_head_of_the_ids_has_its_own_matrix(large, width, gpu, check, rng, monkeypatch):
    monkeypatch.setattr(gpu, "SMALL_TILE_VALUES", 0 if large else 2**30)
    ids = rng.integers(0, 15, (gpu.LARGE_TILE.rows + 3, 3)) + np.array([0, 15, 30])
    ids[5] = ids[5, ::-1].copy()  # which nothing forbids
    check(fitted_shape(rng, Format(2), width, (0, 15, 30)), width, runs=1, ids=ids)


@pytest.mark.parametrize("in_basis", [False, True])
@pytest.mark.parametrize(("first_row", "dtype"), [(0, torch.int32), (2**39, torch.int64)])
def test_rows_past_32_bit_offsets(first_row, dtype, in_basis, gpu, device, rng):
    code = replace(Format(2).code(256)[0], weights=(128, 67))
    if in_basis:
        rings = [Ring(level, 0, 248, *Format(2).code(248)) for level in range(2)]
        code = random_basis(rng, Allocation(64, tuple(rings), (0, 248, 256)))
    ids = np.array([0, *(offset // 66 + step for offset in (2**31, 2**32) for step in (-1, 0, 1))])
    records, rows = random_records(rng, code, 256, len(ids)), int(ids[-1]) + 1
    tiers = []
    for marked in split_tiers(code.levels, records):
        if device.type == "cpu":  # address space alone: only the marked pages are ever touched
            tier = torch.frombuffer(mmap.mmap(-1, rows * 66), dtype=torch.uint8).view(rows, 66)
        else:
            tier = torch.zeros(rows, 66, dtype=torch.uint8, device=device)
        tier[ids] = torch.from_numpy(marked).to(device)
        tiers.append(tier)
    coding = Coding(code, None, Means.zero(256))
    gatherer = gpu.Gatherer(coding, tiers, range(first_row, first_row + rows), True, device)
    out = torch.empty(len(ids), 256, device=device)
    gatherer.lookup(out, torch.tensor(first_row + ids, dtype=dtype, device=device), None, 2, False)
    assert np.array_equal(out.cpu(), reference_rows(coding, records))
