"""The Triton kernel against the NumPy reference, bit for bit, on random records."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch

from gramlet._codecs import trellis
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import CENTRED, Means, Program
from gramlet._kernels.cpu import split_tiers

pytestmark = pytest.mark.usefixtures("device")

ROWS = 50
VALUES = 1500 if not torch.cuda.is_available() else 2**20  # in a lookup: the interpreter is slow


def random_records(rng, program, width, rows=ROWS):
    """Any bits are a code. Gains span many exponents, and half the rows are centred."""
    ring = rng.integers(0, 2, (rows, program.levels, program.bits * width), np.uint8)
    words = rng.integers(0x3000, 0x4300, (rows, program.levels, 1)) | CENTRED * rng.integers(
        0, 2, (rows, 1, 1)
    )
    code = np.packbits(ring, axis=-1, bitorder="little")
    return np.concatenate([code, words.astype("<u2").view(np.uint8)], axis=-1).reshape(rows, -1)


def random_means(rng, width, runs):
    starts = 0, *sorted(rng.choice(np.arange(1, ROWS), runs - 1, replace=False).tolist())
    return Means(starts, rng.normal(size=(runs, width)).astype(np.float32))


def expected_rows(program, records, means, ids, levels):
    size = records.shape[1] // program.levels
    each = [
        trellis.decode(program, records[ids, : size * level], means.of(ids))
        for level in range(1, program.levels + 1)
    ]
    return torch.from_numpy(np.stack(each)[levels - 1, np.arange(len(ids))])


@pytest.fixture
def gpu():
    from gramlet._kernels import gpu  # once `device` has chosen between the compiler and the interpreter

    return gpu


@pytest.fixture
def check(gpu, device, rng):
    def check(program, width, runs=0, dtype=torch.float32):
        records = random_records(rng, program, width)
        means = random_means(rng, width, runs) if runs else Means.zero(width)
        tiers = [torch.from_numpy(tier).to(device) for tier in split_tiers(program.levels, records)]
        gatherer = gpu.Gatherer(Coding(program, None, means), tiers, range(ROWS), False, device)
        ids = rng.permutation(ROWS)[: 3 + VALUES // width]
        levels = 1 + np.arange(len(ids)) % program.levels
        out = torch.full((len(ids) + 1, width), 7.0, dtype=dtype, device=device)
        each = torch.from_numpy(levels).to(device) if program.levels > 1 else None
        gatherer.lookup(out[:-1], torch.from_numpy(ids).to(device), each, program.levels, False)
        assert torch.equal(out[:-1].cpu(), expected_rows(program, records, means, ids, levels).to(dtype))
        assert (out[-1] == 7).all()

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
    half = tuple(draw.integers(1, 128, 32).tolist())
    program = Program(
        bits,
        min(bits * width, 16 if seed % 8 < 4 else int(draw.integers(bits + 4, 16))),
        *draw.integers(2**16, size=2).tolist(),
        (*half, *(-point for point in reversed(half))),
        tuple(draw.integers(1, 65, draw.integers(1, 5)).tolist()),
    )
    check(program, width, runs=int(draw.integers(0, 20)))


def test_the_launch_for_large_batches(gpu, check, monkeypatch):
    monkeypatch.setattr(gpu, "SMALL_BATCH_VALUES", 0)
    check(Format(2).code(160)[0], 160, runs=16)
    check(Format(ladder=4).code(256)[0], 256)


@pytest.mark.parametrize(("first_row", "dtype"), [(0, torch.int32), (2**39, torch.int64)])
def test_rows_past_32_bit_offsets(first_row, dtype, gpu, device, rng):
    program = replace(Format(2).code(256)[0], weights=(128, 67))
    ids = np.array([0, *(offset // 66 + step for offset in (2**31, 2**32) for step in (-1, 0, 1))])
    records, rows = random_records(rng, program, 256, len(ids)), int(ids[-1]) + 1
    tiers = []
    for marked in split_tiers(program.levels, records):
        if device.type == "cpu":  # address space alone: only the marked pages are ever touched
            tier = torch.frombuffer(mmap.mmap(-1, rows * 66), dtype=torch.uint8).view(rows, 66)
        else:
            tier = torch.zeros(rows, 66, dtype=torch.uint8, device=device)
        tier[ids] = torch.from_numpy(marked).to(device)
        tiers.append(tier)
    means = Means.zero(256)
    gatherer = gpu.Gatherer(
        Coding(program, None, means), tiers, range(first_row, first_row + rows), True, device
    )
    out = torch.empty(len(ids), 256, device=device)
    gatherer.lookup(out, torch.tensor(first_row + ids, dtype=dtype, device=device), None, 2, False)
    assert np.array_equal(out.cpu(), trellis.decode(program, records, means.of(ids)))
