"""The simple 2-bit codes that a trellis has to beat, each with at least the bytes of a 2-bit record.

Each is fitted to a sample and then applied row by row, so no table has to fit in memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

SUBVECTOR, CENTROIDS = 4, 256  # a byte for four values
FIT_ROWS, KMEANS_STEPS = 8192, 12
VALUES_PER_RANK = 32  # rank 8 at width 256


class Quantiser(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]  # float32 rows to what a decoder would return
    row_bytes: int


def zeroed(sample: np.ndarray) -> Quantiser:
    return Quantiser(np.zeros_like, 0)


def min_max(sample: np.ndarray) -> Quantiser:
    """Four even levels from each row's least value to its greatest, as in torch's 2-bit embedding bags."""

    def apply(rows: np.ndarray) -> np.ndarray:
        low = _stored(rows.min(axis=1, keepdims=True), np.float16)
        step = _stored((rows.max(axis=1, keepdims=True) - low) / 3, np.float16)
        return low + step * np.rint(_ratio(rows - low, step)).clip(0, 3)

    return Quantiser(apply, _code_bytes(sample) + 4)


def best_step(sample: np.ndarray) -> Quantiser:
    """Four even levels about zero, with the step that gives each row its least error."""
    return Quantiser(_round_with_best_step, _code_bytes(sample) + 2)


def codebook(sample: np.ndarray) -> Quantiser:
    """Product quantisation of each row's direction, fitted by k-means, with a least-squares gain."""
    rng, width = np.random.default_rng(0), sample.shape[1]
    training = _subvectors(sample[rng.permutation(len(sample))[:FIT_ROWS]])
    books = [_kmeans(points) for points in training]

    def apply(rows: np.ndarray) -> np.ndarray:
        pieces = [book[_nearest(book, points)] for book, points in zip(books, _subvectors(rows), strict=True)]
        coded = np.concatenate(pieces, axis=1)[:, :width]
        return coded * _least_squares_gain(rows, coded)

    return Quantiser(apply, _code_bytes(sample) + 2)


def low_rank(sample: np.ndarray) -> Quantiser:
    """The strongest directions in bfloat16, and best-step rounding of what they leave."""
    rank = max(1, sample.shape[1] // VALUES_PER_RANK)
    basis = np.linalg.eigh(sample.T.astype(np.float64) @ sample).eigenvectors[:, -rank:].astype(np.float32)

    def apply(rows: np.ndarray) -> np.ndarray:
        coarse = _stored(rows @ basis) @ basis.T
        return coarse + _round_with_best_step(rows - coarse)

    return Quantiser(apply, _code_bytes(sample) + 2 + 2 * rank)


BASELINES = {
    "zeroed": zeroed,
    "min-max": min_max,
    "best-step": best_step,
    "codebook": codebook,
    "low-rank": low_rank,
}
# The others are used as they are in practice. These get the means that a pack gets.
CENTRED_BASELINES = ("best-step", "codebook", "low-rank")


def _round_with_best_step(rows: np.ndarray) -> np.ndarray:
    """Exact: some number of the largest values take the outer levels, so try every number."""
    width, magnitudes = rows.shape[1], np.abs(rows)
    falling = -np.sort(-magnitudes, axis=1)
    largest = np.cumsum(np.pad(falling, [(0, 0), (1, 0)]), axis=1, dtype=np.float64)
    correlations = 0.5 * largest[:, -1:] + largest  # with the levels, whose sizes are 0.5 and 1.5
    energies = 0.25 * width + 2 * np.arange(width + 1)
    outer = (correlations**2 / energies).argmax(axis=1, keepdims=True)
    step = _stored(np.take_along_axis(correlations, outer, axis=1) / energies[outer])
    return np.copysign(np.where(magnitudes > step, 1.5 * step, 0.5 * step), rows)


def _subvectors(rows: np.ndarray) -> np.ndarray:
    """[subspaces, rows, 4] of unit rows."""
    units = _ratio(rows, np.linalg.norm(rows, axis=1, keepdims=True))
    padded = np.pad(units, [(0, 0), (0, -rows.shape[1] % SUBVECTOR)])
    return np.ascontiguousarray(padded.reshape(len(rows), -1, SUBVECTOR).transpose(1, 0, 2))


def _kmeans(points: np.ndarray) -> np.ndarray:
    book = points[:CENTROIDS].copy()
    for _ in range(KMEANS_STEPS):
        nearest = _nearest(book, points)
        counts = np.bincount(nearest, minlength=len(book))[:, None]
        sums = np.stack([np.bincount(nearest, column, len(book)) for column in points.T], axis=1)
        np.divide(sums, counts, out=book, where=counts > 0)
    return book


def _nearest(book: np.ndarray, points: np.ndarray) -> np.ndarray:
    """One product scores every pair, in batches that stay in the cache."""
    scorer = np.vstack([book.T, -0.5 * np.square(book).sum(axis=1)])
    lifted = np.pad(points, [(0, 0), (0, 1)], constant_values=1)
    return np.concatenate(
        [(lifted[at : at + 256] @ scorer).argmax(axis=1) for at in range(0, len(points), 256)]
    )


def _least_squares_gain(rows: np.ndarray, coded: np.ndarray) -> np.ndarray:
    return _stored(
        _ratio((rows * coded).sum(axis=1, keepdims=True), np.square(coded).sum(axis=1, keepdims=True))
    )


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below != 0, below, 1)


def _stored(values: np.ndarray, dtype: type = bfloat16) -> np.ndarray:
    return values.astype(dtype).astype(np.float32)


def _code_bytes(sample: np.ndarray) -> int:
    return -(-sample.shape[1] // 4)
