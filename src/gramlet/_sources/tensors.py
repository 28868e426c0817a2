"""A checkpoint as named tensors, of which only the headers are read until rows are asked for."""

import io
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from tokenize import TokenError
from typing import Any

import ml_dtypes
import numpy as np

from gramlet._errors import GramletError
from gramlet._files import json_object
from gramlet._sources.config import Config
from gramlet._sources.gguf import splits
from gramlet._sources.gguf.header import Header
from gramlet._sources.gguf.types import BLOCK_TYPES, decode
from gramlet._sources.stores import Store, open_store

INDEX_SUFFIX = ".safetensors.index.json"
MAX_JSON_BYTES = 100_000_000  # the safetensors format's own limit for a header
NPY_HEADER_BYTES = 2**16

FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
FP8: dict[str, np.dtype[Any]] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
DTYPES = FLOATS | FP8 | {"F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu), "I64": np.dtype("<i8")}
READABLE = (*FLOATS, *FP8, *BLOCK_TYPES)  # as a table's rows


@dataclass(frozen=True)
class Tensor:
    store: Store
    file: str
    name: str
    dtype: str  # as safetensors spells it, or ggml for its own types
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file
    size: int  # bytes
    column_major: bool = False
    big_endian: bool = False

    def read(self, start: int, stop: int) -> np.ndarray:
        """Entries start..stop of the first axis, as [stop - start, the other axes flattened]."""
        width = math.prod(self.shape[1:])
        if kind := BLOCK_TYPES.get(self.dtype):
            size = kind.row_bytes(width)
            blocks = self.store.read(self.file, self.offset + start * size, (stop - start) * size)
            return decode(np.frombuffer(blocks, np.uint8).reshape(stop - start, size), self.dtype)
        dtype = DTYPES[self.dtype].newbyteorder(">") if self.big_endian else DTYPES[self.dtype]

        def values(first: int, count: int) -> np.ndarray:
            data = self.store.read(self.file, self.offset + first * dtype.itemsize, count * dtype.itemsize)
            return np.frombuffer(data, dtype)

        if self.column_major:
            return np.stack([values(j * self.shape[0] + start, stop - start) for j in range(width)], axis=1)
        return values(start * width, (stop - start) * width).reshape(stop - start, width)

    def integers(self) -> list[int]:
        if self.dtype != "I64" or len(self.shape) != 1:
            raise GramletError(f"{self} should be a vector of I64")
        return self.read(0, self.shape[0]).ravel().tolist()

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"


class Checkpoint:
    """A folder, a lone .safetensors, .npy or .gguf file, or a Hub repository or a GGUF in one."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        place, gguf_file = splits.named_file(source)
        self.store = open_store(place, revision)
        self._label = str(source)
        self._headers: dict[str, dict[str, Tensor]] = {}
        self.splits: dict[str, Header | None] = {}  # of a GGUF, by file
        self.names: dict[str, str] = (  # tensor -> file
            self._locate_in_gguf(gguf_file) if gguf_file else self._locate_tensors()
        )

    def __str__(self) -> str:
        return self._label

    @cached_property
    def config(self) -> Config:
        return self.read_json("config.json") if "config.json" in self.store.files and not self.gguf else {}

    @property
    def gguf(self) -> Header | None:
        """Of a GGUF's first file, which has the model's keys."""
        return next(iter(self.splits.values()), None)

    def tensor(self, name: str) -> Tensor:
        file = self.names[name]
        if file not in self.store.files:
            raise GramletError(f"{self} lacks the shard {file}, which holds {name}")
        if name not in self.header(file):
            raise GramletError(f"the index of {self} puts {name} in {file}, which does not hold it")
        return self.header(file)[name]

    def header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            read = _read_npy_header if file.lower().endswith(".npy") else read_safetensors_header
            self._headers[file] = read(self.store, file)
        return self._headers[file]

    def read_json(self, file: str) -> dict[str, Any]:
        return _read_json_object(self.store, file, 0, self.store.size(file))

    def _locate_tensors(self) -> dict[str, str]:
        files = [file for file in self.store.files if "/" not in file and not file.startswith(".")]
        indexes = [file for file in files if file.endswith(INDEX_SUFFIX)]
        if indexes:
            index = f"model{INDEX_SUFFIX}" if f"model{INDEX_SUFFIX}" in indexes else indexes[0]
            weight_map = self.read_json(index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(type(f) is str for f in weight_map.values()):
                raise GramletError(f"{index} of {self} has no weight_map from tensors to files")
            return weight_map
        weights = [file for file in files if file.lower().endswith(".safetensors")]
        weights = weights or [file for file in files if file.lower().endswith(".npy")]
        if weights:
            return self._tensors_in(weights)
        if model := splits.only_model(self.store.files, self):
            return self._locate_in_gguf(model)
        raise GramletError(f"{self} holds no .safetensors, .npy or .gguf file; other formats are not read")

    def _locate_in_gguf(self, file: str) -> dict[str, str]:
        self.splits = splits.read_splits(self.store, file)
        for name, split in self.splits.items():
            self._headers[name] = {
                entry.name: Tensor(
                    self.store, name, entry.name, entry.dtype, entry.shape, entry.offset, entry.size
                )
                for entry in (split.entries if split else ())
            }
        return self._tensors_in(self.splits)

    def _tensors_in(self, files: Iterable[str]) -> dict[str, str]:
        names: dict[str, str] = {}
        for file in files:
            for name in self.header(file):
                if names.setdefault(name, file) != file:
                    raise GramletError(f"{name} is in both {names[name]} and {file}, and no index chooses")
        return names


def _read_json_object(store: Store, file: str, offset: int, length: int) -> dict[str, Any]:
    if length > MAX_JSON_BYTES:
        raise GramletError(f"{file} has {length:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}")
    return json_object(store.read(file, offset, length), f"the header of {file}" if offset else file)


def read_safetensors_header(store: Store, file: str) -> dict[str, Tensor]:
    length = int.from_bytes(store.read(file, 0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise GramletError(f"{file} is not a safetensors file (a Git LFS pointer, or a failed download?)")
    _require_size(store, file, 8 + length)
    entries = _read_json_object(store, file, 8, length)
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
                0 <= begin <= end
                and all(type(extent) is int and extent >= 0 for extent in shape)
                and (dtype not in DTYPES or math.prod(shape) * DTYPES[dtype].itemsize == end - begin)
            ):
                tensors[name] = Tensor(
                    store, file, name, dtype, tuple(shape), 8 + length + begin, end - begin
                )
            case _:
                raise GramletError(f"the header of {file} is damaged at {name}")
    _require_size(store, file, max((t.offset + t.size for t in tensors.values()), default=0))
    return tensors


def _read_npy_header(store: Store, file: str) -> dict[str, Tensor]:
    stream = io.BytesIO(store.read(file, 0, min(store.size(file), NPY_HEADER_BYTES)))
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise GramletError(f"{file} is not a readable .npy file: {error}") from error
    name, size = PurePosixPath(file).stem, math.prod(shape) * dtype.itemsize
    kind = f"F{8 * dtype.itemsize}" if dtype.kind == "f" else dtype.name
    if not dtype.hasobject:
        _require_size(store, file, stream.tell() + size)
    return {name: Tensor(store, file, name, kind, shape, stream.tell(), size, column_major, ">" in dtype.str)}


def _require_size(store: Store, file: str, needed: int) -> None:
    if store.size(file) < needed:
        raise GramletError(f"{file} is truncated: it has {store.size(file):,} bytes of {needed:,}")
