"""A matrix that is in memory already, as a checkpoint of one tensor."""

import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gramlet._errors import GramletError
from gramlet._sources.tensors import FLOATS, Checkpoint, Tensor

NAME = "weight"  # of the table, unless the caller gives another
CHECKED_VALUES = 2**22  # at a time


class MemoryStore:
    """One file of a matrix's rows. Only those that are asked for are copied, or fetched from a GPU."""

    revision: str | None = None

    def __init__(self, matrix: Any) -> None:
        self.location, self.files, self._matrix = "memory", ["matrix"], matrix
        self._row_bytes = matrix.shape[1] * matrix.dtype.itemsize

    def size(self, file: str) -> int:
        return len(self._matrix) * self._row_bytes

    def read(self, file: str, offset: int, length: int) -> bytes:
        first, skipped = divmod(offset, self._row_bytes)
        return self._bytes(first, -(-(offset + length) // self._row_bytes))[skipped:][:length].tobytes()

    def fetch(self, file: str) -> Path:
        raise GramletError("a matrix in memory has no files")

    def version(self, file: str) -> str:
        """Of every value, since nothing else tells that one was changed."""
        checksum, step = 0, max(1, CHECKED_VALUES // self._matrix.shape[1])
        for start in range(0, len(self._matrix), step):
            checksum = zlib.crc32(self._bytes(start, start + step).data, checksum)
        return f"{checksum:08x}"

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        rows = self._matrix[start:stop]
        if isinstance(rows, np.ndarray):
            return np.ascontiguousarray(rows, rows.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        return rows.cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()


class MemoryCheckpoint(Checkpoint):
    def __init__(self, source: Any, name: str) -> None:
        matrix = _matrix_of(source)
        types = {dtype.name: kind for kind, dtype in FLOATS.items()}
        dtype = matrix.dtype.name if isinstance(matrix, np.ndarray) else str(matrix.dtype).split(".")[1]
        if len(matrix.shape) != 2 or dtype not in types:
            raise GramletError(
                f"a table is a matrix of {', '.join(types)}, and this is {dtype} {list(matrix.shape)}"
            )
        self.store, self.splits, self._label = MemoryStore(matrix), {}, "the matrix in memory"
        (file,) = self.store.files
        tensor = Tensor(self.store, file, name, types[dtype], tuple(matrix.shape), 0, self.store.size(file))
        self.names, self._headers = {name: file}, {file: {name: tensor}}


def _matrix_of(source: Any) -> Any:
    if isinstance(source, np.ndarray):
        if np.ma.is_masked(source):
            raise GramletError("the array has masked values: fill them first")
        return np.asarray(source)
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    if torch and isinstance(source, torch.nn.Embedding | torch.nn.EmbeddingBag):
        if source.max_norm is not None:
            raise GramletError(
                "an embedding with max_norm shortens its rows as they are read: "
                "compress `weight.renorm(norm_type, 0, max_norm)`"
            )
        source = source.weight
    if not (torch and isinstance(source, torch.Tensor)):
        raise GramletError(
            "the source must be a path, a Hub id, an array, a tensor, an nn.Embedding or an nn.EmbeddingBag, "
            f"not a {type(source).__name__}"
        )
    if source.is_meta or source.layout != torch.strided:
        raise GramletError(f"a table is a dense tensor with values, not {source.layout} on {source.device}")
    return source.detach()
