"""Baselines and intervals against known answers."""

import numpy as np
import pytest
import torch
from layouts import relative_error

from gramlet._evaluation import baselines, statistics


@pytest.fixture
def rows(rng):
    return rng.standard_normal((4096, 64), np.float32)


def test_min_max_is_torchs_two_bit_embedding_bag(rows):
    records = torch.ops.quantized.embedding_bag_2bit_prepack(torch.from_numpy(rows))
    quantiser = baselines.min_max(rows)
    assert quantiser.row_bytes == records.shape[1]
    assert (
        relative_error(quantiser.apply(rows), torch.ops.quantized.embedding_bag_2bit_unpack(records)) < 1e-4
    )


def test_no_step_beats_the_best_step(rows):
    steps = np.linspace(0.5, 1.6, 200)[:, None, None]
    tried = (
        np.square((np.floor(rows[:200] / steps).clip(-2, 1) + 0.5) * steps - rows[:200])
        .sum(axis=2)
        .min(axis=0)
    )
    found = np.square(baselines.best_step(rows).apply(rows[:200]) - rows[:200]).sum(axis=1)
    assert found == pytest.approx(tried, rel=1e-3)


def test_the_codebook_reaches_the_known_error_of_four_dimensional_quantisers(rows, rng):
    unseen = rng.standard_normal((500, 64), np.float32)
    assert 0.09 < relative_error(baselines.codebook(rows).apply(unseen), unseen) < 0.115


def test_low_rank_removes_strong_directions(rows, rng):
    rows += 10 * rng.standard_normal((4096, 2), np.float32) @ rng.standard_normal((2, 64), np.float32)
    assert relative_error(baselines.low_rank(rows).apply(rows), rows) < 0.001


@pytest.mark.parametrize("name", list(baselines.BASELINES)[1:])
def test_a_baseline_has_the_bytes_of_a_pack_and_keeps_zero_rows(name, rows):
    quantiser = baselines.BASELINES[name](rows[:100, :10])
    assert quantiser.row_bytes >= 3 + 2
    assert not quantiser.apply(np.zeros((2, 10), np.float32)).any()


def test_published_values():
    assert [statistics.student_t(n) for n in (1, 2, 10, 120)] == pytest.approx(
        [12.706, 4.303, 2.228, 1.980], abs=1e-3
    )
    assert list(statistics.share(np.arange(10) < 8).values()) == pytest.approx(
        [0.8, 0.4902, 0.9433], abs=1e-4
    )
    assert statistics.rank_correlation(np.array([1, 2, 2, 9]), np.array([1, 3, 2, 4])) == pytest.approx(
        0.9487, abs=1e-4
    )
    same = np.arange(98) < 50
    assert list(statistics.paired_loss(same, same).values()) == pytest.approx([0, -0.0196, 0.0196], abs=1e-4)
    assert statistics.ratio(np.array([3.0]))["low"] is None


def test_an_interval_over_unequal_windows_covers_the_truth_95_times_in_100(rng):
    covered = 0
    for _ in range(2000):
        lengths = rng.integers(50, 100, 20)
        estimate = statistics.ratio(lengths * rng.normal(3, 1, 20), lengths)
        covered += estimate["low"] < 3 < estimate["high"]
    assert 0.93 < covered / 2000 < 0.97
