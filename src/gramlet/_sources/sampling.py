"""A small, repeatable sample of a table, taken in few enough reads to suit the Hub."""

import itertools
from dataclasses import dataclass

import numpy as np

from gramlet._sources.matrix import Matrix
from gramlet._threads import map_ahead

SAMPLE_VALUES = 2**23
RUNS, RUNS_PER_HEAD = 64, 4  # at least
READERS = 16


@dataclass(frozen=True, eq=False)
class Sample:
    ids: np.ndarray  # rising
    rows: np.ndarray  # float32 [len(ids), width]


def take_sample(matrix: Matrix, values: int = SAMPLE_VALUES) -> Sample:
    """Runs of rows spread evenly over each hash head. A small table is read whole."""
    wanted = values // matrix.width
    runs = [range(matrix.rows)] if matrix.rows <= wanted else _spread(matrix, wanted)
    rows = np.concatenate(
        list(map_ahead(lambda run: matrix.read(run.start, run.stop), runs, READERS, len(runs)))
    )
    return Sample(np.concatenate([np.arange(run.start, run.stop) for run in runs]), rows)


def _spread(matrix: Matrix, wanted: int) -> list[range]:
    heads = len(matrix.head_starts)
    per_head = max(RUNS_PER_HEAD, -(-RUNS // heads))
    length = max(1, wanted // (heads * per_head))
    runs = []
    for first, end in itertools.pairwise((*matrix.head_starts, matrix.rows)):
        edges = [first + (end - first) * index // per_head for index in range(per_head + 1)]
        for start, stop in itertools.pairwise(edges):
            margin = max(0, stop - start - length) // 2
            runs.append(range(start + margin, stop)[:length])
    return [run for run in runs if run]
