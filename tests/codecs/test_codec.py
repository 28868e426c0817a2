"""The reference against arithmetic, and every kernel against the reference."""

import itertools

import numpy as np
import pytest
from layouts import BF16, relative_error

import gramlet
from gramlet._codecs import trellis, viterbi
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import Means, Program, Search
from gramlet._kernels import cpu
from gramlet._pack.buffers import NUMPY_OUTPUTS

ODD_NUMBERS = tuple(range(-63, 64, 2))  # label l stands for 2l - 63


def decode(program, means, records, first_row=0, level=None, dtype=np.float32):
    served = range(first_row, first_row + len(records))
    tiers = [cpu.Tier([tier], first_row) for tier in cpu.split_tiers(program.levels, records)]
    ids, out = np.array(served), np.empty((len(records), means.vectors.shape[1]), dtype)
    request = len(ids), ids.ctypes.data, True, 0, False, level or program.levels, False
    cpu.gatherer(Coding(program, None, means), tiers, served, False).lookup(
        *request, NUMPY_OUTPUTS[out.dtype], out.ctypes.data, 1
    )
    return out


def round_trip(rows, bits=2, effort="default", means=None):
    program, search = Format(bits, effort=effort).code(rows.shape[1])
    means = means or Means.zero(rows.shape[1])
    return decode(program, means, cpu.encode(Coding(program, search, means), rows.astype(np.float32)).records)


def test_a_record_decodes_as_worked_out_by_hand(isa):
    # With this multiplier a label is its 6-bit window. The ring's symbols are 1 2 3 0 0 0 0 3,
    # so the windows are 57 14 3 0 0 48 28 39; the last two wrap round. The gain is 0.5, then centred.
    program = Program(2, 6, 1024, 0, ODD_NUMBERS)
    records = np.array([[0x39, 0xC0, 0x00, 0x3F], [0x39, 0xC0, 0x00, 0xBF]], np.uint8)
    means = Means((0,), np.full((1, 8), 100, np.float32))
    plain = np.array([25.5, -17.5, -28.5, -31.5, -31.5, 16.5, -3.5, 7.5])
    assert np.array_equal(decode(program, means, records), [plain, plain + 100])
    assert np.array_equal(trellis.decode(program, records, means.of(np.arange(2))), [plain, plain + 100])


def test_a_short_ring_gets_the_best_of_all_codes(rng):
    program, search = Format(2, effort="default").code(8)
    codes = np.arange(2**16, dtype="<u2").view(np.uint8).reshape(-1, 2)
    codebook = program.points(trellis.windows(program, codes, 8))
    rows = rng.standard_normal((40, 8), np.float32)
    targets = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True)) * search.input_rms
    chosen = cpu.encode(Coding(program, search, Means.zero(8)), rows).records[:, :2].copy().view("<u2")[:, 0]
    for target, code in zip(targets, chosen, strict=True):
        distances = np.square(codebook - target).sum(axis=1)
        assert distances[code] <= distances.min() + 8 * 4.5  # costs are floored to steps of 4


@pytest.mark.parametrize(
    "format",
    [
        *(Format(bits, effort="fast") for bits in (1, 2, 3, 4)),
        Format(ladder=4, effort="fast"),
        Format(ladder=3, signs=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [8, 13, 41, 160, 256])
def test_kernels_write_and_read_the_bytes_of_the_reference(isa, format, width, rng):
    program, search = format.code(width)
    means = Means((0, 1020), rng.normal(0, 0.5, (2, width)).astype(np.float32))
    own_means = means.of(np.arange(1000, 1037))
    rows = (rng.standard_t(3, (37, width)) + own_means).astype(np.float32)
    rows[1], rows[2], rows[3], rows[4] = 0, rows[2] * 1e-30, rows[3] * 1e30, own_means[4]
    rows[5, : width // 2] = 0  # a run that drives path costs into saturation
    expected = trellis.encode(program, search, rows, own_means)
    decoded = trellis.decode(program, expected, own_means)
    for threads in (1, 3):
        encoded = cpu.encode(Coding(program, search, means), rows, first_row=1000, threads=threads)
        assert np.array_equal(encoded.records, expected)
        assert encoded.squared_error / encoded.energy == pytest.approx(relative_error(decoded, rows))
    for level in range(1, program.levels + 1):
        decoded = trellis.decode(program, expected[:, : level * program.record_bytes(width)], own_means)
        assert np.array_equal(decode(program, means, expected, 1000, level), decoded)


def test_rows_that_saturate_coarse_metrics_are_searched_again(isa, rng):
    (program, search), means = Format(2).code(64), Means.zero(64)
    rows = rng.standard_normal((24, 64), np.float32)
    rows[::2, 20:26] = 9 * rng.choice([-1, 1], (12, 6))  # no path follows six extremes in a row
    coarse, misses = trellis._encode(program, search, viterbi.coarse_metrics(program, search), rows, 0 * rows)
    fine, _ = trellis._encode(program, search, viterbi.fine_metrics(program), rows, 0 * rows)
    far = (misses > viterbi.FAR_MISS)[:, None]
    assert far.any() and not far.all() and (coarse != fine)[far[:, 0]].any()
    assert np.array_equal(
        cpu.encode(Coding(program, search, means), rows).records, np.where(far, fine, coarse)
    )


def test_any_program_decodes_to_each_type_as_numpy_rounds(isa, rng):
    for bits, window_bits, width in itertools.product((1, 2, 3, 4), (8, 11, 13, 14, 15, 16), (17, 64, 300)):
        half = rng.integers(1, 128, 32) * rng.choice([-1, 1], 32)
        alphabet = tuple(np.concatenate([half, -half[::-1]]).tolist())
        program = Program(bits, window_bits, *rng.integers(2**16, size=2).tolist(), alphabet)
        records = rng.integers(256, size=(50, program.record_bytes(width)), dtype=np.uint8)
        records[:, -1] = rng.integers(0x2F, 0x47, 50) | rng.choice([0, 0x80], 50)  # past both ends of float16
        means, ids = Means((0,), rng.normal(0, 1e-4, (1, width)).astype(np.float32)), np.arange(50)
        expected = trellis.decode(program, records, means.of(ids))
        for dtype in NUMPY_OUTPUTS:
            with np.errstate(over="ignore"):
                assert (
                    decode(program, means, records, dtype=dtype).tobytes() == expected.astype(dtype).tobytes()
                )


@pytest.mark.parametrize(
    ("bits", "effort", "limit"),
    [
        (2, "fast", 0.0735),
        (2, "default", 0.0711),
        (2, "best", 0.0688),
        (1, "default", 0.301),
        (3, "default", 0.0190),
        (4, "default", 0.0060),
    ],
)
def test_error_on_gaussian_rows(bits, effort, limit, rng):
    rows = rng.standard_normal((2048, 256), np.float32)
    decoded = round_trip(rows, bits, effort)
    assert 4.0**-bits < relative_error(decoded, rows) <= limit  # no code can beat the lower bound
    assert np.allclose(np.linalg.norm(decoded, axis=1), np.linalg.norm(rows, axis=1), rtol=2**-8)


@pytest.mark.parametrize("width", [8, 9, 24, 40, 100, 4096, 16384])
@pytest.mark.parametrize(("bits", "limit"), [(1, 0.37), (2, 0.09), (3, 0.023), (4, 0.0062)])
def test_every_width_is_coded_well(width, bits, limit, rng):
    rows = rng.standard_normal((2**14 // width, width))
    assert relative_error(round_trip(rows, bits), rows) < limit


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_more_effort_gives_less_error(bits, rng):
    rows = rng.standard_normal((256, 256))
    fast, default, best = (relative_error(round_trip(rows, bits, effort), rows) for effort in EFFORTS)
    assert fast > default > best


@pytest.mark.parametrize("mean", [0, 1])
def test_zero_tiny_and_huge_rows_come_back_sane(mean, rng):
    row, means = rng.standard_normal(256), Means((0,), np.full((1, 256), mean, np.float32))
    rows = np.array([row * scale for scale in (0, 1e-44, 1e-35, 1e-17, 1e30, 5e37)] + [np.sign(row) * 3.4e38])
    decoded = round_trip(rows, means=means)
    assert not decoded[0].any()
    assert np.abs(decoded[1]).max() < 1e-37
    assert all(relative_error(decoded[index], rows[index]) < 0.1 for index in range(2, 6))
    assert np.isfinite(decoded.astype(BF16).astype(np.float32)).all()
    assert relative_error(decoded[6], rows[6]) < 0.5
    assert np.array_equal(round_trip(means.vectors, means=means), means.vectors)


def test_a_record_does_not_depend_on_its_neighbours(rng):
    (program, search), means = Format(2, effort="fast").code(64), Means.zero(64)
    rows, order = rng.standard_normal((100, 64), np.float32), rng.permutation(100)[:45]
    together = cpu.encode(Coding(program, search, means), rows).records
    assert np.array_equal(cpu.encode(Coding(program, search, means), rows[order]).records, together[order])


def test_the_encoder_refuses_non_finite_rows():
    rows = np.full((3, 64), np.nan, np.float32)
    with pytest.raises(ValueError, match="not finite"):
        cpu.encode(Coding(Program(2, 6, 1, 0, ODD_NUMBERS), Search(30, 8), Means.zero(64)), rows, threads=2)


def test_an_instruction_set_can_be_forced(isa, monkeypatch):
    assert gramlet.isa() == isa
    monkeypatch.setenv("GRAMLET_ISA", "altivec")
    with pytest.raises(gramlet.GramletError, match=r"altivec.*portable"):
        gramlet.isa()
