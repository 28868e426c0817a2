"""The basis stage: its arithmetic, its kernels against the NumPy reference, and its allocation of bits."""

import itertools

import numpy as np
import pytest
from layouts import BF16, relative_error
from tiny_bases import fitted_coding, reference_rows, sloping_rows

from gramlet._codecs import basis as reference
from gramlet._codecs.allocation import RING_ERRORS, allocate, least_error
from gramlet._codecs.basis import Allocation, Basis, Ring
from gramlet._codecs.catalogue import Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.fitting import spectrum_of
from gramlet._codecs.program import Means, Program, Search
from gramlet._kernels import cpu

FORMATS = [Format(1), Format(2, effort="fast"), Format(3.5), Format(6, effort="fast"), Format(ladder=3)]


def decoded(coding, records, dtype=np.float32, level=None):
    tiers = [cpu.Tier([tier]) for tier in cpu.split_tiers(coding.code.levels, records)]
    ids, out = np.arange(len(records)), np.empty((len(records), coding.width), dtype)
    output = [np.float32, np.float16, BF16].index(dtype)
    table = cpu.gatherer(coding, tiers, range(len(ids)), False)
    table.lookup(
        len(ids),
        ids.ctypes.data,
        True,
        0,
        False,
        level or coding.code.levels,
        False,
        output,
        out.ctypes.data,
        1,
    )
    return out


def test_a_record_decodes_as_worked_out_by_hand(isa):
    """The record of docs/reference/format.md twice, the second time with the weight 0x90, which is a half."""
    ring = Ring(0, 0, 8, Program(2, 6, 1024, 0, tuple(range(-63, 64, 2))), Search(30, 0))
    entries = np.triu(np.ones((8, 8), np.int8))[None, None]  # column j sums the first j + 1 coordinates
    basis = Basis(Allocation(5, (ring, ring), (0, 8)), (0,), entries, np.full((1, 1, 1, 8), 2, np.float32))
    record = np.frombuffer(bytes.fromhex("39C0 39C0 90 003F"), np.uint8)[None]
    expected = 0.5 * 1.5 * 2 * np.cumsum([51, -35, -57, -63, -63, 33, -7, 15])
    assert np.array_equal(reference.decode(basis, 0, record, np.zeros(8))[0], expected)
    assert np.array_equal(decoded(Coding(basis, None, Means.zero(8)), record)[0], expected)


@pytest.mark.parametrize("wanted", FORMATS, ids=str)
@pytest.mark.parametrize("width", [19, 72])
def test_kernels_write_and_read_the_bytes_of_the_reference(isa, width, wanted, rng):
    rows = sloping_rows(rng, 400, width)
    coding = fitted_coding(rows, wanted, starts=(0, 6))
    rows = rows[:13] * np.array([1, 1, 0, 1e-30, 1e30, *[1] * 8], np.float32)[:, None]
    means = coding.means.of(np.arange(13))
    expected = np.vstack(
        [reference.encode(coding.code, run, rows[own], means[own]) for run, own in enumerate(np.s_[:6, 6:])]
    )
    encoded = cpu.encode(coding, rows, threads=2)
    assert np.array_equal(encoded.records, expected)
    for level, dtype in itertools.product(range(1, coding.code.levels + 1), (np.float32, np.float16, BF16)):
        with np.errstate(over="ignore"):
            wanted_rows = reference_rows(coding, expected, level).astype(dtype)
        assert np.array_equal(decoded(coding, expected, dtype, level), wanted_rows)
    assert not decoded(coding, expected)[2].any()
    assert encoded.squared_error / encoded.energy == pytest.approx(
        relative_error(decoded(coding, expected), rows), rel=1e-3
    )


def test_the_largest_rows_come_back_finite(rng):
    rows = sloping_rows(rng, 400, 32)
    coding = fitted_coding(rows, Format(2), centred=False)
    rows = rows / np.abs(rows).max(axis=1, keepdims=True) * np.finfo(np.float32).max
    (back,) = cpu.round_trip(coding, rows)
    assert relative_error(back, rows) < 0.1


def test_a_record_depends_on_neither_its_neighbours_nor_the_threads(rng):
    rows = sloping_rows(rng, 700, 48)
    coding, order = fitted_coding(rows, Format(2.5, effort="fast")), rng.permutation(700)
    assert np.array_equal(
        cpu.encode(coding, rows[order], threads=3).records, cpu.encode(coding, rows).records[order]
    )


@pytest.mark.parametrize("bits", [1, 1.5, 2, 3.25, 4, 5, 6])
def test_every_rate_comes_near_reverse_water_filling(bits, rng):
    """The trellis is 0.1 to 0.2 bits from the limit, and each ring adds a weight and a loss of its own."""
    variances = np.geomspace(30, 0.03, 256)
    rows = (
        rng.normal(size=(6000, 256)) * variances**0.5 @ np.linalg.qr(rng.normal(size=(256, 256))).Q
    ).astype("f4")
    coding = fitted_coding(rows[300:], Format(bits, effort="fast"), centred=False)
    assert coding.record_bytes == bits * 32 + 2
    error, limit = (
        relative_error(cpu.round_trip(coding, rows[:300])[0], rows[:300]),
        least_error(variances, bits),
    )
    assert limit < error < limit * 4 ** (0.2 + 0.1 * bits)


def test_water_filling_has_its_textbook_values():
    assert least_error(np.ones(8), 2) == pytest.approx(1 / 16)
    assert least_error(np.array([16.0, 1.0]), 2) == pytest.approx(2 * 0.25 / 17)  # 3 bits and 1
    assert least_error(np.array([64.0, 1.0]), 1) == pytest.approx((4 + 1) / 65)  # the second gets none


def test_no_other_way_to_spend_the_bytes_is_better(rng):
    """Against every rate for each of three groups, with equal neighbours sharing a ring."""

    def error(spreads, rates):
        rings = [
            (rate, np.array([spread for _, spread in run]))
            for rate, run in itertools.groupby(zip(rates, spreads, strict=True), lambda pair: pair[0])
        ]
        return sum(RING_ERRORS[rate] * own.sum() * own.mean() if rate else own @ own for rate, own in rings)

    for _ in range(20):
        spreads = np.sort(rng.lognormal(0, 0.7, 3))[::-1]
        left = spreads.repeat(8)
        for ring in allocate(spreads.repeat(8), Format(2)).rings:
            left[ring.start : ring.stop] = (
                RING_ERRORS[ring.program.bits] * left[ring.start : ring.stop].mean()
            )
        least = min(
            error(spreads, rates)
            for rates in itertools.product(range(5), repeat=3)
            if sum(rates) + sum(rate > 0 for rate, _ in itertools.groupby(rates)) - 1 <= 6
        )
        assert left @ spreads.repeat(8) / 8 <= least * (1 + 1e-9)


def test_a_metric_turns_the_readers_error_into_a_sum_of_squares(rng):
    reader = rng.normal(size=(64, 16)) * np.geomspace(1, 3, 16)
    metric = reader.T @ reader
    directions = spectrum_of(sloping_rows(rng, 500, 16), metric).directions
    damped = metric * 16 / np.trace(metric) + 0.01 * np.eye(16)
    assert np.allclose(directions @ damped @ directions.T, np.eye(16), atol=1e-9)


def test_a_small_samples_noise_is_not_taken_for_structure(rng):
    variances = spectrum_of(rng.normal(size=(128, 64)).astype("f4"), None).variances
    assert variances[0] / variances[-1] < 1.5  # as sampled, about 30
