"""Writing large files safely."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gramlet._errors import GramletError

HEADER_ALIGNMENT = 64


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    item_bytes: int


class Layout(NamedTuple):
    header: bytes
    offsets: dict[str, int]  # of each tensor in the file
    size: int


def safetensors_layout(tensors: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> Layout:
    """Lay out a file to be filled piece by piece; the safetensors library needs every tensor in memory."""
    entries: dict[str, Any] = {}
    end = 0
    for name, spec in sorted(tensors.items(), key=lambda item: -item[1].item_bytes):  # keeps each aligned
        begin, end = end, end + math.prod(spec.shape) * spec.item_bytes
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (begin, end)}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % HEADER_ALIGNMENT)
    start = 8 + len(text)
    offsets = {name: start + entry["data_offsets"][0] for name, entry in entries.items()}
    return Layout(len(text).to_bytes(8, "little") + text, offsets, start + end)


def write_at(path: Path, offset: int, data: Any) -> None:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_space(target: Path, needed: int) -> None:
    folder = next(path for path in (target.absolute(), *target.absolute().parents) if path.is_dir())
    if needed > (free := shutil.disk_usage(folder).free):
        raise GramletError(
            f"too little disk: {target} needs {format_bytes(needed)}, and {format_bytes(free)} are free"
        )


@contextmanager
def explain_full_disk(target: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise GramletError(f"out of disk while writing {target} ({error.strerror}): {advice}") from error


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
