"""The basis stage, in plain NumPy. The kernels write and read exactly these bytes.

A basis maps a row to coordinates that are uncorrelated, both in the data and in the model's metric, and
sorted by variance. Rings of the ordinary trellis code then spend more bits on the first coordinates.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramlet._codecs import trellis
from gramlet._codecs.program import CENTERED, GAIN_BYTES, MAX_LEVELS, MIN_WIDTH, Program, Search
from gramlet._util.dtypes import dtype_of

MAX_BASIS_WIDTH, MAX_RINGS = 4096, 128
MAX_ENTRY = 63  # bounds a matrix entry, so that the kernels' sums of two products fit in 16 bits
EDGE_STEP = 8
# A ring's weight is a float with 4 bits each of exponent and mantissa.
UNIT_WEIGHT = 0xA0
WEIGHT_BIAS = (127 << 4) - UNIT_WEIGHT


@dataclass(frozen=True)
class Ring:
    """One code within a record, for the coordinates from `start` up to `stop`."""

    level: int  # from 0
    start: int
    stop: int
    program: Program
    search: Search

    @property
    def code_bytes(self) -> int:
        return self.program.code_bytes(self.stop - self.start)


@dataclass(frozen=True)
class Allocation:
    """How the bits are divided. A level's record holds its rings' codes and weights, zeros, and the gain."""

    code_bytes: int  # per level, without the two bytes of the gain
    rings: tuple[Ring, ...]  # level by level
    # From 0 to the width. Rings start and stop only at edges, and a "stretch" lies between two edges.
    edges: tuple[int, ...]

    def __post_init__(self) -> None:
        edges, levels = self.edges, [ring.level for ring in self.rings]
        if not (
            len(edges) > 1
            and list(edges) == sorted({0, *edges})
            and not any(edge % EDGE_STEP for edge in edges[:-1])
            and edges[0] == 0 < self.code_bytes <= MAX_BASIS_WIDTH >= edges[-1]
            and 1 <= len(levels) <= MAX_RINGS
            and [level for level, _ in itertools.groupby(levels)] == list(range(MAX_LEVELS))[: levels[-1] + 1]
            and all(self._suits(ring) for ring in self.rings)
            and all(
                max(code + ring.code_bytes, weight + 1) <= self.code_bytes
                for ring, code, weight in self.places
            )
        ):
            raise ValueError("the rings of the basis are invalid")

    def _suits(self, ring: Ring) -> bool:
        size, program = ring.stop - ring.start, ring.program
        fits = size >= MIN_WIDTH and program.window_bits <= program.bits * size and program.levels == 1
        return fits and ring.start in self.edges and ring.stop in self.edges

    @property
    def levels(self) -> int:
        return self.rings[-1].level + 1

    def record_bytes(self, width: int) -> int:
        return self.code_bytes + GAIN_BYTES

    @cached_property
    def places(self) -> list[tuple[Ring, int, int]]:
        """Each ring, with the byte offsets of its code and its weight (-1 for the first ring)."""
        places: list[tuple[Ring, int, int]] = []
        for level, group in itertools.groupby(self.rings, lambda ring: ring.level):
            rings = list(group)
            *codes, end = itertools.accumulate((ring.code_bytes for ring in rings), initial=0)
            weights = range(end, end + len(rings)) if level else (-1, *range(end, end + len(rings) - 1))
            places += zip(rings, codes, weights, strict=True)
        return places

    def first_level(self) -> "Allocation":
        return replace(self, rings=tuple(ring for ring in self.rings if ring.level == 0))


@dataclass(frozen=True, eq=False)
class Basis:
    """A matrix for each run of rows and each slice of a row. All share one allocation."""

    allocation: Allocation
    starts: tuple[int, ...]  # the first row of each run, from 0
    entries: np.ndarray  # int8 [runs, slices, coordinates, columns]
    scales: np.ndarray  # float32 [runs, slices, stretches, columns], which multiply the entries
    # float32, shaped like `entries`. It is a saved `inverse()`, which another machine may round differently.
    analysis: np.ndarray | None = None

    @property
    def levels(self) -> int:
        return self.allocation.levels

    def record_bytes(self, width: int) -> int:
        return self.allocation.record_bytes(width)

    def matrices(self) -> np.ndarray:
        """The float32 matrices. A row equals its coordinates times one of them."""
        return self.entries * self.scales.repeat(np.diff(self.allocation.edges), axis=2)

    def inverse(self) -> np.ndarray:
        return np.linalg.inv(self.matrices().astype(np.float64)).astype(np.float32)

    def of_slice(self, index: int) -> "Basis":
        own = np.s_[:, index : index + 1]
        analysis = None if self.analysis is None else self.analysis[own]
        return replace(self, entries=self.entries[own], scales=self.scales[own], analysis=analysis)


def from_weight(stored: np.ndarray) -> np.ndarray:
    return ((stored.astype(np.int32) + WEIGHT_BIAS) << 19).view(np.float32)


def to_weight(values: np.ndarray) -> np.ndarray:
    return (((values.view(np.int32) + (1 << 18)) >> 19) - WEIGHT_BIAS).clip(0, 255).astype(np.uint8)


def decode(basis: Basis, run: int, records: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Like `trellis.decode`, for the rows of one run and a basis of one slice."""
    stored = records[:, -GAIN_BYTES:].copy().view("<u2")
    rows = (stored & (CENTERED - 1)).view(dtype_of("BF16")).astype(np.float32) * _total(basis, run, records)
    return np.where(stored & CENTERED, rows + means, rows)


def _total(basis: Basis, run: int, records: np.ndarray) -> np.ndarray:
    """The rows before the last gain is applied. Products are exact, and the rest is float32 in this order."""
    allocation, size = basis.allocation, basis.allocation.code_bytes + GAIN_BYTES
    total = np.zeros((len(records), allocation.edges[-1]), np.float32)
    for ring, code, weight in allocation.places:
        if ring.level * size < records.shape[1]:
            record = records[:, ring.level * size :]
            points = _points(ring, record[:, code:])
            weights = from_weight(record[:, weight, None]) if weight >= 0 else np.float32(1)
            for stretch, (start, stop) in enumerate(itertools.pairwise(allocation.edges)):
                if ring.start <= start < ring.stop:
                    product = (
                        points[:, start - ring.start : stop - ring.start] @ basis.entries[run, 0, start:stop]
                    )
                    total += product.astype(np.float32) * basis.scales[run, 0, stretch] * weights
    return total


def _points(ring: Ring, codes: np.ndarray) -> np.ndarray:
    return ring.program.points(trellis.windows(ring.program, codes, ring.stop - ring.start))


def encode(basis: Basis, run: int, rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Like `trellis.encode`, for the rows of one run and a basis of one slice."""
    allocation, width = basis.allocation, rows.shape[1]
    plain = rows.astype(np.float64)
    centered = _length(plain - means) < _length(plain)
    values = np.where(centered, plain - means, plain)
    norms = _length(values)
    units = (values * (1 / np.where(norms > 0, norms, np.inf))).astype(np.float32)
    analysis = basis.inverse() if basis.analysis is None else basis.analysis
    coordinates = np.zeros_like(units)
    for column, line in zip(units.T, analysis[run, 0], strict=True):  # BLAS would change the order of the sum
        coordinates += column[:, None] * line

    size = allocation.code_bytes + GAIN_BYTES
    records, code = np.zeros((len(rows), basis.levels, size), np.uint8), np.zeros_like(coordinates)
    unit = np.zeros((len(rows), 1), np.float32)  # what a weight of 1 stands for
    for level in range(basis.levels):
        for ring, at, weight_at in (place for place in allocation.places if place[0].level == level):
            own = np.s_[:, ring.start : ring.stop]
            left = coordinates[own] - unit * code[own]
            coded = trellis.encode(ring.program, ring.search, left, np.zeros_like(left))
            records[:, level, at : at + ring.code_bytes] = coded[:, :-GAIN_BYTES]
            gains = coded[:, -GAIN_BYTES:].copy().view(dtype_of("BF16")).astype(np.float32)
            weights = np.full(gains.shape, UNIT_WEIGHT, np.uint8)
            if weight_at < 0:  # if this ring is nearly empty, a floor keeps the other weights in range
                unit = np.maximum(gains, (_length(coordinates) / np.sqrt(width) / 1024).astype(np.float32))
            else:
                weights[unit > 0] = to_weight(gains[unit > 0] / unit[unit > 0])
                records[:, level, weight_at] = weights[:, 0]
            code[own] += from_weight(weights) * _points(ring, coded).astype(np.float32)

        # The gain restores the norm of the coordinates that have been encoded.
        total = _total(basis, run, records[:, : level + 1].reshape(len(rows), -1))
        largest = trellis.LARGEST_VALUE / np.abs(total).max(axis=1, keepdims=True, initial=1).astype(
            np.float64
        )
        gains = np.minimum(norms * _length(coordinates * (code != 0)) / _length(code).clip(min=1), largest)
        stored = gains.astype(np.float32).astype(dtype_of("BF16")).view(np.uint16) | centered * CENTERED
        records[:, level, -GAIN_BYTES:] = stored.astype("<u2").view(np.uint8)
    return records.reshape(len(rows), -1)


def _length(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
