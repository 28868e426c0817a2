"""A source table: one or more stacked tensors, read as float32 rows."""

import itertools
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from gramlet._errors import GramletError
from gramlet._sources.hashing import LayerHash
from gramlet._sources.scales import SCALE_SUFFIXES, Block, Scale, read_scale
from gramlet._sources.tensors import FLOATS, FP8, READABLE, Checkpoint, Tensor


@dataclass(frozen=True)
class Piece:
    tensor: Tensor
    scale: Scale | None

    @property
    def name(self) -> str:
        """Under which `decompress` writes these rows."""
        return self.tensor.name

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    def read(self, start: int, stop: int) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):  # reported below, with the row
            stored = self.tensor.read(start, stop)
            if self.tensor.dtype in FP8:
                rows = _fp8_values(self.tensor.dtype)[stored.view(np.uint8)]
            else:
                rows = stored.astype(np.float32, copy=self.scale is not None)
            if self.scale:
                self.scale.apply(rows, start)
        if not np.isfinite(rows).all():
            row, column = np.argwhere(~np.isfinite(rows))[0]
            raise GramletError(
                f"{self.tensor.name} has a non-finite value ({rows[row, column]} in float32) "
                f"in row {start + row}, column {column}"
            )
        return rows


@cache
def _fp8_values(dtype: str) -> np.ndarray:
    """Indexing these 256 values is several times faster than casting."""
    return np.arange(256, dtype=np.uint8).view(FP8[dtype]).astype(np.float32)


def read_piece(
    checkpoint: Checkpoint, name: str, *, block: Block | None = None, shared_scale: str | None = None
) -> Piece:
    """A matrix and, for FP8, its scale: one named after it, or the `shared_scale`."""
    tensor = checkpoint.tensor(name)
    if len(tensor.shape) != 2:
        raise GramletError(f"{tensor} is not a matrix")
    if tensor.dtype not in (readable := READABLE if checkpoint.gguf else FLOATS | FP8):
        raise GramletError(f"{tensor} cannot be read: the types are {', '.join(readable)}")
    wanted = [f"{name.removesuffix('weight')}{suffix}" for suffix in SCALE_SUFFIXES]
    if name.rpartition(".")[2] != "weight":
        wanted = [f"{name}_scale", f"{name}_scale_inv", f"{name}.scale"]
    if shared_scale and shared_scale not in wanted:
        wanted.append(shared_scale)
    found = [scale for scale in wanted if scale in checkpoint.names]
    if checkpoint.gguf:  # llama.cpp applies a scale if there is one, whatever the tensor's type
        return Piece(tensor, read_scale(tensor, checkpoint.tensor(found[0]), {}, None) if found else None)
    if tensor.dtype in FLOATS:
        for scale in map(checkpoint.tensor, found):
            if read_scale(tensor, scale, checkpoint.config, block).single != 1:
                raise GramletError(f"{tensor} is not FP8, so {scale.name} may or may not be applied already")
        return Piece(tensor, None)
    if len(found) != 1:
        raise GramletError(f"{tensor} needs exactly one scale of {', '.join(wanted)}, and has {len(found)}")
    return Piece(tensor, read_scale(tensor, checkpoint.tensor(found[0]), checkpoint.config, block))


@dataclass(frozen=True)
class Matrix:
    name: str
    pieces: tuple[Piece, ...]
    family: str | None = None
    hash: LayerHash | None = None
    slices: int = 1  # equal parts of a row that are read apart, and so are coded apart

    def __post_init__(self) -> None:
        for piece in self.pieces:
            if piece.tensor.shape[1] != self.width:
                raise GramletError(f"{piece.tensor} does not have the width of {self.pieces[0].tensor}")

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """The first row of each piece, then the row count."""
        return (0, *itertools.accumulate(piece.rows for piece in self.pieces))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def width(self) -> int:
        return self.pieces[0].tensor.shape[1]

    @property
    def head_starts(self) -> tuple[int, ...]:
        return self.hash.offsets if self.hash else (0,)

    @property
    def tensors(self) -> list[Tensor]:
        """All that the table is stored in, scales included."""
        scales = {piece.scale.tensor.name: piece.scale.tensor for piece in self.pieces if piece.scale}
        return [piece.tensor for piece in self.pieces] + list(scales.values())

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows start..stop as finite float32 [stop - start, width]."""
        runs = [
            piece.read(max(start, first) - first, min(stop, end) - first)
            for piece, (first, end) in zip(self.pieces, itertools.pairwise(self.starts), strict=True)
            if max(start, first) < min(stop, end)
        ]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)
