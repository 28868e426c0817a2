"""The C++ kernels, and the choice of instruction set and thread count."""

import os
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from gramlet._arguments import whole_number
from gramlet._codecs.program import Means, Program, Search
from gramlet._errors import GramletError
from gramlet._kernels import _native

ISA_VARIABLE = "GRAMLET_ISA"
MAX_THREADS = 1024
FLOAT32, FLOAT16, BFLOAT16 = range(3)  # the C++ enum Output


class Encoded(NamedTuple):
    records: np.ndarray  # uint8 [rows, levels * record bytes]
    energy: float  # Σ‖x‖²
    squared_errors: list[float]  # Σ‖x − x̂‖² after each level

    @property
    def squared_error(self) -> float:
        return self.squared_errors[-1]


class Tier(NamedTuple):
    parts: Sequence[np.ndarray]  # each uint8 [rows, bytes]
    first_row: int = 0
    mapped: bool = False  # from disk


def isa() -> str:
    """The fastest instruction set that this CPU has, unless GRAMLET_ISA forces another."""
    supported = _native.supported_isas()
    chosen = os.environ.get(ISA_VARIABLE, "").lower() or supported[0]
    if chosen not in supported:
        raise GramletError(f"{ISA_VARIABLE} is {chosen}, but this CPU runs only {', '.join(supported)}")
    return chosen


def thread_count(threads: int | None) -> int:
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return whole_number(threads, "threads", most=MAX_THREADS)


def encode(
    program: Program, search: Search, means: Means, rows: np.ndarray, first_row: int = 0, threads: int = 1
) -> Encoded:
    """Encode float32 `rows`, which begin at row `first_row` of their table."""
    count, width = rows.shape
    records = np.empty((count, program.levels * program.record_bytes(width)), np.uint8)
    codec, centres = _codec(program, means)
    rows = np.ascontiguousarray(rows)
    squares = np.empty((count, 1 + program.levels))
    effort = _native.Search(*astuple(search))
    _native.encode(isa(), codec, effort, centres, rows, first_row, records, squares, threads)
    energy, *squared_errors = squares.sum(axis=0).tolist()
    return Encoded(records, energy, squared_errors)


def split_tiers(program: Program, records: np.ndarray) -> list[np.ndarray]:
    """Each row's first record, and its deeper ones if it has any."""
    size = records.shape[1] // program.levels
    return [np.ascontiguousarray(tier) for tier in np.hsplit(records, [size]) if tier.shape[1]]


def gatherer(program: Program, means: Means, tiers: Sequence[Tier], ids: range, shard: bool) -> _native.Table:
    """Serves `ids`. For any other id, a `shard` gives zeros and a whole table raises IndexError."""
    return _native.Table(isa(), *_codec(program, means), tiers, ids.start, ids.stop, shard)


def _codec(program: Program, means: Means) -> tuple[_native.Codec, _native.Means]:
    return _native.Codec(means.vectors.shape[1], *astuple(program)), _native.Means(
        means.starts, means.vectors
    )
