"""The C++ kernels, and the choice of instruction set and thread count."""

import os
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from gramlet._codecs.basis import Basis
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import Program
from gramlet._errors import GramletError
from gramlet._kernels import _native
from gramlet._util.arguments import whole_number
from gramlet._util.threads import Workers

ISA_VARIABLE = "GRAMLET_ISA"
MAX_THREADS = 1024
FLOAT32, FLOAT16, BFLOAT16 = range(3)  # the C++ enum Output
POOLINGS = ("sum", "mean", "max")  # the C++ enum Pooling


class Encoded(NamedTuple):
    records: np.ndarray  # uint8 [rows, levels * record bytes]
    squares: np.ndarray  # [rows, 1 + levels]: ‖x‖², then ‖x − x̂‖² after each level

    @property
    def energy(self) -> float:
        return float(self.squares[:, 0].sum())

    @property
    def squared_errors(self) -> list[float]:
        return self.squares[:, 1:].sum(axis=0).tolist()

    @property
    def row_errors(self) -> np.ndarray:
        """Each row's relative error, with every level read. It is 0 for a row of zeros."""
        return self.squares[:, -1] / np.where(self.squares[:, 0] > 0, self.squares[:, 0], np.inf)

    @property
    def squared_error(self) -> float:
        return self.squared_errors[-1]


class Tier(NamedTuple):
    parts: Sequence[np.ndarray]  # each uint8 [rows, bytes]
    first_row: int = 0


class PartFile(NamedTuple):
    """The C++ struct PartDescriptor."""

    table: str
    path: bytes
    header: bytes
    first_row: int
    rows: int
    block_rows: int
    checksums: list[int]
    page_checksums: bytes  # a path, or empty


class MappedTier(NamedTuple):
    """Files whose records are verified when they are first read. Damage raises OSError."""

    parts: Sequence[PartFile]
    row_bytes: int


def isa() -> str:
    """Return the name of the instruction set that the CPU kernels use, such as "avx2".

    This is the fastest one that the CPU supports, unless the environment variable GRAMLET_ISA names another.
    """
    supported = _native.supported_isas()
    chosen = os.environ.get(ISA_VARIABLE, "").lower() or supported[0]
    if chosen not in supported:
        raise GramletError(f"{ISA_VARIABLE} is {chosen}, but this CPU supports only {', '.join(supported)}")
    return chosen


def thread_count(threads: int | None) -> int:
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return whole_number(threads, "threads", most=MAX_THREADS)


def crc32(data: Any) -> int:
    """zlib's checksum of any contiguous buffer. On x86, this is several times as fast as zlib."""
    return _native.crc32(np.frombuffer(data, np.uint8))


def encode(coding: Coding, rows: np.ndarray, first_row: int = 0, threads: int = 1) -> Encoded:
    """Encode float32 `rows`, which begin at row `first_row` of their table."""
    count, levels = len(rows), coding.code.levels
    records = np.empty((coding.slices, count, levels * coding.record_bytes // coding.slices), np.uint8)
    squares = np.empty((coding.slices, count, 1 + levels))
    for index, columns in enumerate(np.hsplit(rows, coding.slices)):
        own = coding.of_slice(index)
        job = _code(own), _search(own), _means(own), np.ascontiguousarray(columns), first_row
        _native.encode(isa(), *job, records[index], squares[index], threads)
    if coding.exact:
        places = coding.exact.ids - first_row
        squares[:, places[(places >= 0) & (places < count)], 1:] = 0
    by_level = records.reshape(coding.slices, count, levels, -1).transpose(1, 2, 0, 3)
    return Encoded(by_level.reshape(count, -1), squares.sum(axis=0))


def encode_interruptibly(coding: Coding, rows: np.ndarray, first_row: int, threads: int) -> Encoded:
    """Encode on another thread, because many rows take seconds and the kernel does not notice Ctrl-C."""
    with Workers(1) as worker:
        return worker.submit(partial(encode, coding, rows, first_row, threads)).result()


def split_tiers(levels: int, records: np.ndarray) -> list[np.ndarray]:
    """Each row's first record, and its deeper ones if it has any."""
    size = records.shape[1] // levels
    return [np.ascontiguousarray(tier) for tier in np.hsplit(records, [size]) if tier.shape[1]]


def gatherer(coding: Coding, tiers: Sequence[Tier | MappedTier], ids: range, shard: bool) -> _native.Table:
    """A table that serves `ids`. Any other id raises an IndexError, or gives zeros in a `shard`."""
    exact_ids, exact_rows = coding.exact or (np.empty(0, np.int64), np.empty(0, np.float32))
    served = ids.start, ids.stop, shard
    return _native.Table(
        isa(), _code(coding), _means(coding), tiers, *served, coding.slices, exact_ids.tolist(), exact_rows
    )


def encoded_table(coding: Coding, rows: np.ndarray, threads: int = 1) -> Callable[..., np.ndarray]:
    """Encode a table in memory. Returns a function from a vector of ids and an optional level to rows."""
    levels, records = coding.code.levels, encode_interruptibly(coding, rows, 0, threads).records
    table = gatherer(coding, [Tier([own]) for own in split_tiers(levels, records)], range(len(rows)), False)

    def lookup(ids: np.ndarray, level: int = levels) -> np.ndarray:
        ids, out = np.ascontiguousarray(ids, np.int64), np.empty((len(ids), coding.width), np.float32)
        table.lookup(
            len(ids), ids.ctypes.data, True, 0, False, level, False, FLOAT32, out.ctypes.data, threads
        )
        return out

    return lookup


def round_trip(coding: Coding, rows: np.ndarray, threads: int = 1) -> list[np.ndarray]:
    """Encode a small table, and return its decoded rows at each level."""
    lookup = encoded_table(coding, rows, threads)
    return [lookup(np.arange(len(rows)), level + 1) for level in range(coding.code.levels)]


def _code(coding: Coding) -> _native.Codec | _native.Basis:
    code = coding.code
    if isinstance(code, Program):
        return _native.Codec(coding.width // coding.slices, *astuple(code))
    allocation = code.allocation
    rings = [
        (_native.Codec(r.stop - r.start, *astuple(r.program)), r.level, r.start) for r in allocation.rings
    ]
    arrays = np.ascontiguousarray(code.entries), np.ascontiguousarray(code.scales)
    return _native.Basis(allocation.code_bytes, allocation.edges, rings, code.starts, *arrays)


def _search(coding: Coding) -> Any:
    if coding.search:
        return _native.Search(*astuple(coding.search))
    basis = cast(Basis, coding.code)
    analysis = basis.inverse() if basis.analysis is None else np.ascontiguousarray(basis.analysis)
    return [_native.Search(*astuple(ring.search)) for ring in basis.allocation.rings], analysis


def _means(coding: Coding) -> _native.Means:
    return _native.Means(coding.means.starts, np.ascontiguousarray(coding.means.vectors))
