"""Routing against the published test vector, and against the formulas one token at a time."""

import numpy as np
import pytest
import xgram_oracle

from gramlet import GramletError, XGramConfig
from gramlet._families.xgram.config import PRESETS, parse_config, spelled_out
from gramlet._families.xgram.routing import Routing, adjusted, balance_buckets, table_rows


def routing(counts, config):
    return Routing(config, counts, balance_buckets(config, counts))


def listed(routes, entry):
    _, rows, weights = routes.take(np.array([entry]))
    return rows.tolist(), weights.tolist()


def random_case(seed):
    rng = np.random.default_rng(seed)
    vocabulary = int(rng.integers(60, 200))
    counts = rng.permutation((3000 * rng.random(vocabulary) ** 6).astype(np.int64))  # with ties and zeros
    config = XGramConfig(
        table_ratio=float(rng.choice([0.3, 0.5, 1, 2.5])),
        vip_tokens=int(rng.integers(0, 4)),
        aliases=int(rng.integers(0, 4)),
        alias_decay=float(rng.uniform(0.3, 1)),
        buckets=int(rng.integers(1, 7)) + (seed == 2),  # which would give a power of two
        smoothing=float(rng.uniform(0.2, 1.5)),
        hashing=bool(seed % 10),
    )
    return counts, config


def test_a_power_of_two_of_rows_in_a_bucket_is_refused():
    with pytest.raises(GramletError, match="each bucket would have 512 rows"):
        routing(10**9 // np.arange(1, 34_401), XGramConfig(buckets=32))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_works_with_any_vocabulary(preset):
    edges = [1, 65, 200, 1663, 1664, 2624, 2660, 4639, 4640, 14_240, 34_400, 45_000]
    for vocabulary in [*edges, *np.random.default_rng(0).integers(1, 20_000, 20).tolist()]:
        config = adjusted(XGramConfig(preset), vocabulary)
        routed = routing(10**9 // np.arange(1, vocabulary + 1), config)
        assert config.hashing == (vocabulary >= (4640 if preset == "small" else 1664))
        assert routed.routes(0).rows.max() < routed.rows <= vocabulary


def test_only_settings_that_nobody_gave_are_adjusted():
    assert adjusted(XGramConfig(), 34_400) == XGramConfig(buckets=33)
    assert adjusted(XGramConfig(), 50_257) == XGramConfig()
    assert adjusted(XGramConfig().for_adapter(), 2000) == XGramConfig("small", hashing=False)
    assert adjusted(XGramConfig(table_ratio=0.5), 100).hashing
    stored = parse_config(spelled_out(XGramConfig(), blocks=2))  # 0.2 accepted 512 rows per bucket
    assert adjusted(stored, 34_400) == stored


def test_tokens_that_a_short_text_lacks_are_spread_evenly():
    routed = routing(np.bincount([7, 3000, 3000, 9], minlength=4040), XGramConfig())
    assert abs(routed.bucket_sizes - 120).max() <= 1
    assert routed.routes(0).rows[[3000, 7, 9], 0].tolist() == [0, 1, 2]


def test_the_test_vector():
    config = XGramConfig(table_ratio=1, vip_tokens=2, aliases=2, buckets=3)
    routed = routing(1000 // np.arange(1, 25), config)
    assert routed.bucket_sizes.tolist() == [5, 8, 9]
    expected = {
        0: ([0, 2, 3], [0.8197, 0.6557, 0.5246]),
        1: ([1, 4, 5], [0.8197, 0.6557, 0.5246]),
        2: ([6, 11], [1.1111, 0.8889]),
        3: ([7], [2]),
        6: ([10], [2]),
        7: ([15, 15], [1, 1]),
        8: ([14, 16], [1, 1]),
        9: ([17, 13], [1, 1]),
        15: ([21, 23], [1, 1]),
        18: ([22, 18], [1, 1]),
        23: ([21, 21], [1, 1]),
    }
    for token, (rows, weights) in expected.items():
        assert listed(routed.routes(0), token) == (rows, pytest.approx(weights, abs=5e-5))


def test_the_default_row_budget_for_qwens_vocabulary():
    routed = routing(10**10 // np.arange(1, 151_937), XGramConfig())
    last_bucket = routed.routes(0).rows[-routed.bucket_sizes[-1] :, :2]
    assert routed.rows == 75_968
    assert (last_bucket.min(), last_bucket.max()) == (800 + 31 * 2349, 800 + 32 * 2349 - 1)


@pytest.mark.parametrize("seed", range(30))
def test_routes_follow_the_formulas(seed):
    counts, config = random_case(seed)
    routes = routing(counts, config).routes(seed % 4)
    for token, slots in xgram_oracle.routes(counts.tolist(), config, seed % 4).items():
        rows, weights = map(list, zip(*slots, strict=True))
        assert listed(routes, token) == (rows, pytest.approx(weights, rel=1e-6))


@pytest.mark.parametrize("seed", range(30))
def test_folding_keeps_every_tokens_sum_in_at_most_two_reads(seed):
    def read(routes, table):
        return (table[routes.rows] * routes.weights).sum(axis=1)

    routed = routing(*random_case(seed))
    table, folded = np.random.default_rng(seed).normal(size=routed.rows), routed.routes(seed % 4, folded=True)
    np.testing.assert_allclose(read(folded, read(routed.folds, table)), read(routed.routes(seed % 4), table))
    assert folded.rows.shape[1] == 2 and len(routed.folds.rows) <= min(routed.rows, len(routed.counts))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"views": {"values": [3]}}, "unknown X-GRAM site 'values': the sites are h, q, k, qk, v, o"),
        ({"views": {"v": 3}}, "kernel sizes"),
        ({"views": {"v": []}}, "kernel sizes"),
        ({"views": {"v": [65]}}, "from 0 to 64"),
        ({"views": {}}, "views must be like"),
        ({"preset": "3x"}, "unknown X-GRAM preset '3x'"),
        ({"table_ratio": 50}, "table_ratio must be a number above 0 and at most 16"),
        ({"table_ratio": float("nan")}, "table_ratio must be"),
        ({"smoothing": 0}, "smoothing must be"),
        ({"buckets": 2.0}, "buckets must be an integer"),
        ({"layers": [-1]}, "entry of X-GRAM's layers"),
        ({"hashing": "no"}, "true or false"),
        ({"ratio": 1}, "unknown X-GRAM setting 'ratio'"),
        ("1x", "must be an XGramConfig"),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(GramletError, match=message):
        parse_config(values)


def test_a_table_needs_its_vip_rows_and_a_row_for_each_bucket():
    assert table_rows(XGramConfig(), 1664) == 832
    with pytest.raises(GramletError, match=r"too small.*need 832 rows.*gives only 831.*hashing=False"):
        table_rows(XGramConfig(), 1663)
