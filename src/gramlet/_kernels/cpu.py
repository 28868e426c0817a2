"""The C++ kernels, and the choice of instruction set and thread count."""

import os
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from gramlet._codecs.program import Means, Program, Search
from gramlet._errors import GramletError
from gramlet._kernels import _native

ISA_VARIABLE = "GRAMLET_ISA"
MAX_THREADS = 1024
FLOAT32, FLOAT16, BFLOAT16 = range(3)  # the C++ enum Output


class Encoded(NamedTuple):
    records: np.ndarray  # uint8 [rows, record bytes]
    squared_error: float  # Σ‖x − x̂‖²
    energy: float  # Σ‖x‖²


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
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise GramletError(f"threads must be between 1 and {MAX_THREADS}, not {threads!r}")
    return threads


def encode(
    program: Program, search: Search, means: Means, rows: np.ndarray, first_row: int = 0, threads: int = 1
) -> Encoded:
    """Encode float32 `rows`, which begin at row `first_row` of their table."""
    count, width = rows.shape
    records = np.empty((count, program.record_bytes(width)), np.uint8)
    codec, centres = _codec(program, means)
    rows = np.ascontiguousarray(rows)
    squares = np.empty((count, 2))
    effort = _native.Search(*astuple(search))
    _native.encode(isa(), codec, effort, centres, rows, first_row, records, squares, threads)
    return Encoded(records, *squares.sum(axis=0).tolist())


def decode(
    program: Program, means: Means, records: np.ndarray, first_row: int = 0, threads: int = 1
) -> np.ndarray:
    """Float32 rows of consecutive `records`."""
    ids = np.arange(first_row, first_row + len(records), dtype=np.int64)
    rows = np.empty((len(records), means.vectors.shape[1]), np.float32)
    table = gatherer(program, means, [records], first_row)
    table.lookup(ids.ctypes.data, len(ids), True, FLOAT32, rows.ctypes.data, threads)
    return rows


def gatherer(
    program: Program,
    means: Means,
    parts: Sequence[np.ndarray],
    first_row: int = 0,
    *,
    shard: range | None = None,
    mapped: bool = False,
) -> _native.Table:
    """Serves `parts`, which begin at `first_row`. A `shard` serves its own ids, and zeros for all others."""
    served = range(first_row, first_row + sum(map(len, parts))) if shard is None else shard
    placement = _native.Placement(first_row, served.start, served.stop, shard is not None, mapped)
    return _native.Table(isa(), *_codec(program, means), parts, placement)


def _codec(program: Program, means: Means) -> tuple[_native.Codec, _native.Means]:
    return _native.Codec(means.vectors.shape[1], *astuple(program)), _native.Means(
        means.starts, means.vectors
    )
