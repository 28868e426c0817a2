"""Byte ranges of the files in a local folder or in a Hub repository at one commit."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from gramlet._errors import GramletError
from gramlet._files import read_at
from gramlet._hub import is_hub_id
from gramlet._hub.cache import in_bulk
from gramlet._hub.repository import Repository
from gramlet._threads import Item, Result, map_ahead

LOCAL_READERS = 3
HUB_READERS = 16  # a read spends most of its time waiting for the first byte
COPY_BYTES = 2**23


class Store(Protocol):
    location: str
    revision: str | None
    files: list[str]

    def size(self, file: str) -> int: ...

    def read(self, file: str, offset: int, length: int) -> bytes: ...

    def fetch(self, file: str) -> Path:
        """Where the whole file lies on this machine, after a download if it takes one."""

    def version(self, file: str) -> str:
        """Changes whenever the file may have."""


class LocalStore:
    """Reads rather than maps, so that a table's pages never count against the process."""

    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.location = path.resolve().name  # packs get shared, so not the whole path
        self.folder = path if path.is_dir() else path.parent
        has_company = path.is_dir() or path.suffix.lower() == ".gguf"  # which may be one of several splits
        self.files = sorted(entry.name for entry in self.folder.iterdir()) if has_company else [path.name]
        self._first_seen: dict[str, str] = {}  # each file's version

    def size(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def read(self, file: str, offset: int, length: int) -> bytes:
        version = self._first_seen.setdefault(file, self.version(file))
        data = read_at(self.folder / file, offset, length)
        if self.version(file) != version:  # its header may no longer say where anything lies
            raise GramletError(f"{self.folder / file} changed while it was being read")
        return data

    def fetch(self, file: str) -> Path:
        return self.folder / file

    def version(self, file: str) -> str:
        status = (self.folder / file).stat()
        return f"{status.st_size}:{status.st_mtime_ns}"


def open_store(source: str | os.PathLike[str], revision: str | None = None) -> Store:
    if is_hub_id(source, revision):
        return Repository(str(source), revision)
    if not Path(source).exists():
        raise GramletError(f"{source} does not exist")
    return LocalStore(Path(source))


def readers(store: Store) -> int:
    """How many reads to keep in flight."""
    return HUB_READERS if isinstance(store, Repository) else LOCAL_READERS


def read_through(store: Store, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """One pass over the bulk of a store, in order. It reads ahead, and leaves nothing in the Hub's cache."""
    return map_ahead(in_bulk(read), items, readers(store), readers(store))


def copy_spans(store: Store, file: str, spans: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """The bytes of each (offset, length) in turn, in pieces that never cross from one to the next."""
    pieces = (
        (offset + start, min(COPY_BYTES, length - start))
        for offset, length in spans
        for start in range(0, length, COPY_BYTES)
    )
    return read_through(store, lambda piece: store.read(file, *piece), pieces)
