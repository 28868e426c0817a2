"""A checkpoint's own rows, and baselines' versions of them, as tables that a model can read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gramlet._codecs.program import Means
from gramlet._compress.centring import choose_means
from gramlet._errors import GramletError
from gramlet._evaluation.baselines import BASELINES, CENTRED_BASELINES
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import take_sample

CACHED_VALUES = 2**28  # a table of up to 1 GB in float32 keeps the rows that it has worked out
NEARBY_ROWS = 64  # rows this close are fetched in one read


class ComputedTable:
    """Works out rows when they are asked for, so that a table far larger than memory can be evaluated."""

    def __init__(
        self, rows: int, width: int, compute: Callable[[np.ndarray], np.ndarray], row_bytes: float
    ) -> None:
        self.rows, self.width, self.row_bytes = rows, width, row_bytes
        self._compute = compute  # rising ids -> float32 rows
        cached = rows if rows * width <= CACHED_VALUES else 0
        self._cache, self._known = np.empty((cached, width), np.float32), np.zeros(cached, bool)
        self._last = np.empty(0, np.int64), self._cache

    def read(self, ids: np.ndarray) -> np.ndarray:
        if not len(self._cache):
            distinct, places = np.unique(ids, return_inverse=True)
            if not np.array_equal(distinct, self._last[0]):  # every baseline asks for the same batch
                self._last = distinct, self._compute(distinct)
            return self._last[1][places.reshape(ids.shape)]
        if (missing := np.unique(ids[~self._known[ids]])).size:
            self._cache[missing], self._known[missing] = self._compute(missing), True
        return self._cache[ids]

    def lookup(self, ids: Any, out: Any = None) -> Any:
        rows = torch.from_numpy(self.read(ids.numpy()))
        return rows if out is None else out.copy_(rows)


def original_table(matrix: Matrix) -> ComputedTable:
    if matrix.pieces[0].tensor.store.revision:  # on the Hub, where each scattered row would be a request
        if matrix.rows * matrix.width > CACHED_VALUES:
            raise GramletError(
                f"{matrix.name} is too large to evaluate from the Hub: download the checkpoint"
            )
        whole = matrix.read(0, matrix.rows)
        return ComputedTable(matrix.rows, matrix.width, whole.__getitem__, matrix.stored_bytes / matrix.rows)

    def compute(ids: np.ndarray) -> np.ndarray:
        runs = np.split(ids, np.flatnonzero(np.diff(ids) > NEARBY_ROWS) + 1)
        return np.concatenate([matrix.read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])

    return ComputedTable(matrix.rows, matrix.width, compute, matrix.stored_bytes / matrix.rows)


def baseline_tables(matrix: Matrix, original: ComputedTable, names: list[str]) -> dict[str, ComputedTable]:
    if not names:
        return {}
    sample, no_means = take_sample(matrix), Means.zero(matrix.width)
    chosen = choose_means(matrix, sample) or no_means

    def table(name: str) -> ComputedTable:
        means = chosen if name in CENTRED_BASELINES else no_means
        quantiser = BASELINES[name](sample.rows - means.of(sample.ids))

        def compute(ids: np.ndarray) -> np.ndarray:
            return quantiser.apply(original.read(ids) - means.of(ids)) + means.of(ids)

        return ComputedTable(matrix.rows, matrix.width, compute, quantiser.row_bytes)

    return {name: table(name) for name in names}
