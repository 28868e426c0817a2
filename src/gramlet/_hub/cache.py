"""What this machine has of a repository: whole files in the Hub's own cache, and notes on the others.

Notes are the list of files, their sizes, and the headers and sampled rows that were read from them. With
these, whatever ran once runs offline, although it never downloaded a file that holds a table.
"""

import functools
import hashlib
import re
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gramlet._errors import GramletError
from gramlet._files import write_text

COMMIT = re.compile(r"[0-9a-f]{40}")
LARGEST_NOTE, ALL_NOTES = 2**25, 2**28  # bytes; the second is for one commit
CHECKSUM_BYTES = 4

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()


def in_bulk(read: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`read`, leaving no notes."""

    def unnoted(item: Item) -> Result:
        _thread.in_bulk = True
        try:
            return read(item)
        finally:
            _thread.in_bulk = False

    return unnoted


def cached_commit(repo: str, revision: str) -> str | None:
    """What a branch or tag last stood for, for any Hub client on this machine."""
    with suppress(OSError):
        revision = (_storage(repo) / "refs" / revision).read_text().strip()
    return revision if COMMIT.fullmatch(revision) else None


class Cache:
    """Of one commit. Failing to write is no error, since a cache may be read-only or full."""

    def __init__(self, repo: str, commit: str) -> None:
        from huggingface_hub import constants

        self.repo, self.commit = repo, commit
        self.snapshot = _storage(repo) / "snapshots" / commit
        self._notes = Path(constants.HF_ASSETS_CACHE, "gramlet", repo.replace("/", "--"), commit, "notes")

    def name_as(self, revision: str) -> None:
        if cached_commit(self.repo, revision) != self.commit:
            with suppress(OSError, GramletError):
                self.snapshot.mkdir(parents=True, exist_ok=True)  # or `hf cache` would call the name dangling
                write_text(self.commit, _storage(self.repo) / "refs" / revision)

    def whole_files(self) -> list[str]:
        paths = (path for path in self.snapshot.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.snapshot).as_posix() for path in paths)

    def recall(self, *key: object) -> bytes | None:
        """None for a note that is absent or damaged."""
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:CHECKSUM_BYTES] == _checksum(key, data := stored[CHECKSUM_BYTES:]):
                return data
        return None

    def note(self, data: bytes, *key: object) -> bytes:
        with suppress(OSError):
            if not getattr(_thread, "in_bulk", False) and len(data) <= min(LARGEST_NOTE, self._room):
                self._room -= len(data)
                self._notes.mkdir(parents=True, exist_ok=True)
                self._path(key).write_bytes(_checksum(key, data) + data)  # a torn one fails its checksum
        return data

    @functools.cached_property
    def _room(self) -> int:
        return ALL_NOTES - sum(path.stat().st_size for path in self._notes.glob("*"))

    def _path(self, key: object) -> Path:
        return self._notes / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _checksum(key: object, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(repr(key).encode())).to_bytes(CHECKSUM_BYTES, "little")


def _storage(repo: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo, repo_type="model")
