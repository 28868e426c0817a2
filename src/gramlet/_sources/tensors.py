"""A checkpoint as named tensors, of which only the headers are read until rows are asked for."""

import io
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from tokenize import TokenError
from typing import Any

import numpy as np

from gramlet._errors import GramletError
from gramlet._sources.config import Config
from gramlet._sources.gguf import choice, splits
from gramlet._sources.gguf.header import Header
from gramlet._sources.gguf.types import BLOCK_TYPES, decode
from gramlet._sources.index import locate
from gramlet._sources.steps import refuse_unfinished
from gramlet._sources.stores import LocalStore, Store, open_store, version_of
from gramlet._util.dtypes import DTYPES, FLOATS, FP8, as_floats, item_bytes, storage_of
from gramlet._util.files import MAX_JSON_BYTES, json_object
from gramlet._util.threads import map_ahead

INDEX_SUFFIX = ".safetensors.index.json"
NPY_HEADER_BYTES = 2**16
HEADER_READERS = 16  # on the Hub, each header takes a few round trips

READABLE = (*FLOATS, *FP8, *BLOCK_TYPES)  # the types that can be read as rows from one tensor


class UnreadableError(GramletError):
    """The rows are missing, or their format is unknown. The rest of the checkpoint may still be usable."""


class DamagedError(GramletError):
    """A file is not in the format that its name says. This is distinct from a failed download."""


@dataclass(frozen=True)
class Tensor:
    store: Store
    file: str
    name: str
    dtype: str  # as safetensors spells it, or ggml for its own types
    shape: tuple[int, ...]
    offset: int  # the position of its first byte in the file
    size: int  # bytes
    column_major: bool = False
    big_endian: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)  # its file's metadata

    @property
    def parts(self) -> list["Tensor"]:
        """The stored tensors that its values come from."""
        return [self]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Entries start..stop of the first axis, as [stop - start, the other axes flattened]."""
        width = math.prod(self.shape[1:])
        if kind := BLOCK_TYPES.get(self.dtype):
            size = kind.row_bytes(width)
            blocks = self.store.read(self.file, self.offset + start * size, (stop - start) * size)
            return self.values_of(np.frombuffer(blocks, np.uint8).reshape(stop - start, size))
        dtype = storage_of(self.dtype).newbyteorder(">" if self.big_endian else "=")

        def values(first: int, count: int) -> np.ndarray:
            data = self.store.read(self.file, self.offset + first * dtype.itemsize, count * dtype.itemsize)
            return np.frombuffer(data, dtype)

        if self.column_major:
            return np.stack([values(j * self.shape[0] + start, stop - start) for j in range(width)], axis=1)
        return values(start * width, (stop - start) * width).reshape(stop - start, width)

    def floats(self, start: int, stop: int) -> np.ndarray:
        """Like `read`, but as float32. The result may be read-only."""
        return as_floats(self.read(start, stop), self.dtype)

    def values_of(self, rows: np.ndarray) -> np.ndarray:
        """Decode the bytes of any of its rows, given as uint8 [rows, row bytes]."""
        return decode(rows, self.dtype) if self.dtype in BLOCK_TYPES else rows.view(storage_of(self.dtype))

    def integers(self) -> list[int]:
        if self.dtype not in ("I64", "I32") or len(self.shape) != 1:
            raise GramletError(f"{self} should be a vector of I64 or I32")
        return self.read(0, self.shape[0]).ravel().tolist()

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"


class Checkpoint:
    """A folder, a lone .safetensors, .npy or .gguf file, or a Hub repository or a GGUF in one."""

    side_files: frozenset[str] = frozenset()  # weight files that the index omits; `names` covers them too
    has_index = False  # one that could be read

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, store: Store | None = None
    ) -> None:
        """If an open `store` is given, `source` is a GGUF file in it."""
        place, gguf_file, quant = choice.Named("", str(source)) if store else choice.split_source(source)
        self.store, source = (
            (store, f"{store.location}/{source}") if store else (open_store(place, revision), source)
        )
        if quant:
            gguf_file = choice.choose_model(self.store, place, quant)
        self._label = str(source)
        self._headers: dict[str, dict[str, Tensor]] = {}
        self.splits: dict[str, Header | None] = {}  # a GGUF's headers, by file
        self.names: dict[str, str] = (  # tensor -> file
            self._locate_in_gguf(gguf_file) if gguf_file else self._locate_tensors()
        )

    def __str__(self) -> str:
        return self._label

    @cached_property
    def config(self) -> Config:
        return self.read_json("config.json") if "config.json" in self.store.files and not self.gguf else {}

    @cached_property
    def modules(self) -> dict[str, list[str]]:
        """The tensors of each module, without those of the modules within it."""
        modules: dict[str, list[str]] = {}
        for name in self.names:
            modules.setdefault(name.rpartition(".")[0], []).append(name)
        return modules

    @cached_property
    def search(self) -> Callable[[str], list[re.Match[str]]]:
        """Search the tensors' names for a pattern. It is cached, since a model can have 100,000 tensors."""
        names = self.names
        return cache(lambda pattern: list(filter(None, map(re.compile(pattern).search, names))))

    @property
    def gguf(self) -> Header | None:
        """The header of a GGUF's first file, which has the model's keys."""
        return next(iter(self.splits.values()), None)

    @property
    def paths(self) -> list[Path]:
        """Its files on this machine, and their folder if the user named the folder."""
        if not isinstance(self.store, LocalStore):
            return []
        folder, is_whole = self.store.folder, Path(self._label).is_dir()
        files = self.store.files if is_whole else {*self.names.values(), *self.splits}
        return [
            *([folder] if is_whole else []),
            *(folder / file for file in files if (folder / file).is_file()),
        ]

    @property
    def is_lone_file(self) -> bool:
        """Whether the user named one local file. Its folder may hold other models, or private files."""
        return not (self.store.revision or Path(self._label).is_dir() or self.is_attached_gguf)

    @cached_property
    def projector(self) -> str | None:
        """A GGUF's image encoder."""
        if not self.gguf or self.is_lone_file:
            return None
        return choice.choose_projector(self.store.files, next(iter(self.splits)))

    @property
    def is_attached_gguf(self) -> bool:
        return self.gguf is not None and splits.ATTACHMENT in self.gguf.keys

    def versions(self) -> object:
        """A value whose repr changes when any of the files changes."""
        files = sorted(path for path in self.paths if path.is_file())
        local = [(str(path.resolve()), version_of(path.stat())) for path in files]
        return (
            (self.store.revision, list(self.splits))
            if self.store.revision and self.gguf
            else self.store.revision or local
        )

    def holds(self, name: str) -> bool:
        """Whether the tensor's file is present."""
        return self.names.get(name) in self._headers

    def tensor(self, name: str) -> Tensor:
        file = self.names[name]
        if file not in self._headers and file not in self.store.files:
            raise UnreadableError(f"{self} lacks the shard {file}, which holds {name}")
        if name not in self.header(file):
            raise GramletError(f"the index of {self} puts {name} in {file}, which does not hold it")
        return self.header(file)[name]

    def header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            read = _read_npy_header if file.lower().endswith(".npy") else read_safetensors_header
            self._headers[file] = read(self.store, file)
        return self._headers[file]

    def read_json(self, file: str) -> dict[str, Any]:
        return _read_json_object(self.store, file, 0, _size(self.store, file))

    def _locate_tensors(self) -> dict[str, str]:
        files = [file for file in self.store.files if "/" not in file and not file.startswith(".")]
        index, problems = self._read_index([file for file in files if file.endswith(INDEX_SUFFIX)])
        weights = [file for file in files if file.lower().endswith(".safetensors")]
        weights = weights or [file for file in files if file.lower().endswith(".npy")]
        if not weights and (model := choice.choose_model(self.store, self)):
            return self._locate_in_gguf(model)
        if not weights and not index:
            if isinstance(self.store, LocalStore):
                refuse_unfinished(self.store.folder)
            raise GramletError(
                f"{self} holds no .safetensors, .npy or .gguf file; other formats are not supported"
            )
        listed, self.has_index = set(index.values()), bool(index)
        if isinstance(self.store, LocalStore):
            self.store.include(listed)
        weights += sorted(listed.intersection(self.store.files).difference(weights))

        def header(file: str) -> dict[str, Tensor] | None:
            """A damaged file that the index lists matters only once one of its tensors is asked for."""
            try:
                return self.header(file)
            except DamagedError as error:
                if not index:
                    raise
                if file not in listed:
                    problems.append(f"{error}; the index does not list it, so it is ignored")
                return None

        read = zip(weights, map_ahead(header, weights, HEADER_READERS, len(weights)), strict=True)
        names, self.side_files, more = locate({file: held for file, held in read if held is not None}, index)
        for first, *others in filter(None, (*([problem] for problem in sorted(problems)), *more)):
            count = f" ({len(others):,} more like it)" if others else ""
            warnings.warn(f"in {self}, {first}{count}", stacklevel=2)
        return names

    def _read_index(self, indexes: list[str]) -> tuple[dict[str, str], list[str]]:
        """The file of each tensor, or else what is wrong with the index."""
        if not indexes:
            return {}, []
        file = f"model{INDEX_SUFFIX}" if f"model{INDEX_SUFFIX}" in indexes else indexes[0]
        try:
            weight_map = self.read_json(file).get("weight_map")
        except DamagedError as error:
            return {}, [f"{error}, so the index is ignored"]
        if not isinstance(weight_map, dict) or not all(type(f) is str for f in weight_map.values()):
            return {}, [f"{file} has no weight_map from tensors to files, so the index is ignored"]
        return weight_map, []

    def _locate_in_gguf(self, file: str) -> dict[str, str]:
        self.splits = splits.read_splits(self.store, file)
        for name, split in self.splits.items():
            self._headers[name] = {
                entry.name: Tensor(
                    self.store, name, entry.name, entry.dtype, entry.shape, entry.offset, entry.size
                )
                for entry in (split.entries if split else ())
            }
        return locate(self._headers, {}).names


def _read_json_object(store: Store, file: str, offset: int, length: int) -> dict[str, Any]:
    if length > MAX_JSON_BYTES:
        raise DamagedError(f"{file} has {length:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}")
    text = store.read(file, offset, length)
    try:
        return json_object(text, f"the header of {file}" if offset else file)
    except GramletError as error:
        raise DamagedError(str(error)) from error


def read_safetensors_header(store: Store, file: str) -> dict[str, Tensor]:
    _require_size(store, file, 8)
    length = int.from_bytes(store.read(file, 0, 8), "little")
    if length > MAX_JSON_BYTES:
        raise DamagedError(f"{file} is not a safetensors file (a Git LFS pointer, or a failed download?)")
    _require_size(store, file, 8 + length)
    entries = _read_json_object(store, file, 8, length)
    metadata = found if isinstance(found := entries.pop("__metadata__", None), dict) else {}
    tensors = {}
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
                0 <= begin <= end
                and all(type(extent) is int and extent >= 0 for extent in shape)
                and (dtype not in DTYPES or math.prod(shape) * item_bytes(dtype) == end - begin)
            ):
                offset, size = 8 + length + begin, end - begin
                tensors[name] = Tensor(
                    store, file, name, dtype, tuple(shape), offset, size, metadata=metadata
                )
            case _:
                raise DamagedError(f"the header of {file} is damaged at {name}")
    _require_size(store, file, max((t.offset + t.size for t in tensors.values()), default=0))
    return tensors


def _read_npy_header(store: Store, file: str) -> dict[str, Tensor]:
    stream = io.BytesIO(store.read(file, 0, min(_size(store, file), NPY_HEADER_BYTES)))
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


def _size(store: Store, file: str) -> int:
    try:
        return store.size(file)
    except FileNotFoundError as error:
        raise DamagedError(f"{file} is a link to a file that no longer exists") from error


def _require_size(store: Store, file: str, needed: int) -> None:
    if (size := _size(store, file)) < needed:
        raise DamagedError(f"{file} is truncated: it has {size:,} bytes of {needed:,}")
