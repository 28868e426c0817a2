"""Which rows a token reads, and with what weights.

A table's rows are laid out as: the VIPs' own rows, their aliases, then one equal range for each bucket.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gramlet._errors import GramletError
from gramlet._families.xgram.config import PRESET_SETTINGS, XGramConfig, is_given

# A site's view m hashes with pair m mod 4. A token's weights always sum to the two paths of a pair.
MULTIPLIERS = (
    (11400714819323198485, 14313749767032793493),
    (18397679294719823053, 13627969195753728349),
    (7109453100751438417, 1609587929392839161),
    (15404834773449339307, 10041221585803275913),
)
PATHS = 2
MAX_COUNT = 2**53  # floats hold counts exactly up to here
LEAST_HASHED_ROWS = 16  # per bucket; with fewer, any hash gives many tokens the same two rows


class Routes(NamedTuple):
    """Rows and their weights, both [entries, slots]. A slot with weight 0 is unused."""

    rows: np.ndarray
    weights: np.ndarray

    def take(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots in use, flattened: each one's place in `entries`, its row and its weight."""
        rows, weights = self.rows[entries], self.weights[entries]
        owners, slots = weights.nonzero()
        return owners, rows[owners, slots], weights[owners, slots]


def adjusted(config: XGramConfig, vocabulary: int) -> XGramConfig:
    """Adjust the preset's settings if they do not work with this vocabulary. Given settings never change."""
    if _bucket_rows(config, vocabulary) < 1 and not any(is_given(config, name) for name in PRESET_SETTINGS):
        return replace(config, hashing=False)
    if not is_given(config, "buckets"):
        while _hashes_low_bits(config, vocabulary):
            config = replace(config, buckets=config.buckets + 1)
    return config


def table_rows(config: XGramConfig, vocabulary: int) -> int:
    if not config.hashing:
        return vocabulary
    rows, needed = int(config.table_ratio * vocabulary), _reserved_rows(config) + config.buckets
    remedy = "In the XGramConfig, set hashing=False to give each token its own row, or"
    if config.vip_tokens >= vocabulary:
        raise GramletError(
            f"vip_tokens is {config.vip_tokens:,}, but the vocabulary has only {vocabulary:,} tokens. "
            f"{remedy} lower vip_tokens"
        )
    if rows < needed:
        raise GramletError(
            f"the table is too small: X-GRAM's settings need {needed:,} rows, but a vocabulary of "
            f"{vocabulary:,} tokens gives only {rows:,}. {remedy} raise table_ratio from {config.table_ratio}"
        )
    return rows


def _reserved_rows(config: XGramConfig) -> int:
    return config.vip_tokens * (1 + config.aliases)


def _bucket_rows(config: XGramConfig, vocabulary: int) -> int:
    spare = int(config.table_ratio * vocabulary) - _reserved_rows(config) if config.hashing else 0
    return max(0, spare) // config.buckets


def _hashes_low_bits(config: XGramConfig, vocabulary: int) -> bool:
    """Whether tokens are hashed modulo a power of two, which depends only on the low bits of their ids."""
    rows = _bucket_rows(config, vocabulary)
    is_crowded = vocabulary - config.vip_tokens > rows * config.buckets
    return is_crowded and rows >= LEAST_HASHED_ROWS and rows.bit_count() == 1


def checked_counts(given: Any) -> np.ndarray:
    needed = "token_counts must give each token an integer from 0 to 2^53"
    try:
        values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except ValueError as error:
        raise GramletError(f"{needed}: {error}") from error
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise GramletError(
            f"{needed}, but it is a {type(given).__name__} of {values.dtype} {list(values.shape)}"
        )
    if (unfit := ~((values >= 0) & (values <= MAX_COUNT) & (values == np.floor(values)))).any():
        raise GramletError(f"{needed}, but it has {values[unfit][0]}")
    return values.astype(np.int64)


def balance_buckets(config: XGramConfig, counts: np.ndarray) -> np.ndarray:
    """How many tokens each bucket holds. Checkpoints store this: it is the only step that rounds."""
    if not config.hashing:
        return np.zeros(config.buckets, np.int64)
    if not counts.any():
        raise GramletError("X-GRAM assigns its rows by the frequency of tokens, but all token counts are 0")
    if _hashes_low_bits(config, len(counts)):
        raise GramletError(
            f"each bucket would have {_bucket_rows(config, len(counts)):,} rows, and with a power of two the "
            "hash sees only an id's low bits: leave out the setting buckets, or change it"
        )
    tail = np.sort(counts)[::-1][config.vip_tokens :].astype(np.float64)
    if not tail.any():  # every token of the text is a VIP, so the others count as equally frequent
        tail += 1
    mass = np.cumsum((tail / tail.sum()) ** config.smoothing)
    buckets = np.concatenate([[0], mass[:-1]]) / (mass[-1] / config.buckets)
    return np.bincount(buckets.astype(np.int64).clip(max=config.buckets - 1), minlength=config.buckets)


@dataclass(frozen=True, eq=False)
class Routing:
    """Routes of every token, in the table as it is trained and in the folded one that is served.

    Folding merges a token's aliases and their gates into one row, and drops the rows that are left over.
    """

    config: XGramConfig
    counts: np.ndarray  # [vocabulary]
    bucket_sizes: np.ndarray  # [buckets]

    def __post_init__(self) -> None:
        config, sizes = self.config, self.bucket_sizes
        tail = len(self.counts) - config.vip_tokens if config.hashing else 0
        if sizes.shape != (config.buckets,) or sizes.min() < 0 or sizes.sum() != tail:
            raise GramletError(
                f"X-GRAM's bucket sizes do not put {tail:,} tokens in {config.buckets} buckets"
            )

    @cached_property
    def rows(self) -> int:
        return table_rows(self.config, len(self.counts))

    def routes(self, pair: int, folded: bool = False) -> Routes:
        """The routes, indexed by token id."""
        rows, weights = self._private.rows.copy(), self._private.weights.copy()
        tokens, first_rows = self._hashed
        if len(tokens):
            products = tokens.astype(np.uint64)[:, None] * np.array(MULTIPLIERS[pair], np.uint64)  # mod 2^64
            places = (products % np.uint64(2**63)).astype(np.int64) % self._bucket_rows
            rows[tokens, :PATHS], weights[tokens, :PATHS] = first_rows[:, None] + places, 1
        if not folded:
            return Routes(rows, weights)
        folded_weights = np.zeros((len(rows), PATHS), np.float32)
        folded_weights[:, 0] = folded_weights[tokens] = 1
        kept = rows[:, :PATHS] * (folded_weights > 0)
        return Routes(np.searchsorted(self.folds.rows[:, 0], kept), folded_weights)

    @cached_property
    def folds(self) -> Routes:
        """For each folded row, the trained rows that it sums. Each is also weighted by its gate."""
        own, first_rows = self._private.weights[:, 0] > 0, np.unique(self._hashed[1])
        shared = (first_rows[:, None] + np.arange(self._bucket_rows)).ravel()
        first_slot = np.arange(self._private.rows.shape[1]) == 0
        rows = np.concatenate([self._private.rows[own], shared[:, None] * first_slot])
        weights = np.concatenate([self._private.weights[own], np.tile(first_slot, (len(shared), 1))])
        order = rows[:, 0].argsort()
        return Routes(rows[order], weights[order])

    @cached_property
    def _bucket_rows(self) -> int:
        return _bucket_rows(self.config, len(self.counts))

    @cached_property
    def _by_rank(self) -> np.ndarray:
        """Token ids by descending count, with ties in ascending order of id."""
        return np.argsort(-self.counts, kind="stable")

    @cached_property
    def _tail(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each non-VIP token: its id, its rank in its bucket, and that bucket's size and first row."""
        sizes = self.bucket_sizes
        buckets = np.repeat(np.arange(len(sizes)), sizes)
        ranks = np.arange(len(buckets)) - (sizes.cumsum() - sizes)[buckets]
        tokens = self._by_rank[len(self.counts) - len(buckets) :]
        return tokens, ranks, sizes[buckets], _reserved_rows(self.config) + buckets * self._bucket_rows

    @cached_property
    def _hashed(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens in buckets that have fewer rows than tokens, and the first row of each one's bucket."""
        tokens, _, sizes, first_rows = self._tail
        return tokens[sizes > self._bucket_rows], first_rows[sizes > self._bucket_rows]

    @cached_property
    def _private(self) -> Routes:
        """The routes of the tokens that share no row. Hashed tokens have no slot here."""
        config = self.config
        slots = np.arange(max(PATHS, 1 + config.aliases))
        rows = np.zeros((len(self.counts), len(slots)), np.int64)
        used = np.zeros(rows.shape, bool)
        if not config.hashing:
            rows[:, 0], used[:, 0] = np.arange(len(rows)), True
            return Routes(rows, used.astype(np.float32))

        vips, ranks = self._by_rank[: config.vip_tokens], np.arange(config.vip_tokens)[:, None]
        rows[vips] = np.where(slots == 0, ranks, len(vips) + ranks * config.aliases + slots - 1)
        used[vips] = slots <= config.aliases

        # A bucket's spare rows are assigned in rounds, to its most frequent tokens first.
        tokens, ranks, sizes, first_rows = self._tail
        places = ranks[:, None] + slots * sizes[:, None]
        rows[tokens] = first_rows[:, None] + places
        used[tokens] = (places < self._bucket_rows) & (slots <= config.aliases)
        used[self._hashed[0]] = False

        shares = used * float(config.alias_decay) ** slots
        weights = PATHS * shares / shares.sum(axis=1, keepdims=True).clip(min=1)
        return Routes(rows * used, weights.astype(np.float32))
