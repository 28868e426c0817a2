"""Writing a GGUF file, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gramlet._sources.gguf.header import Entry, Header
from gramlet._sources.stores import Store, copy_spans


def stored_bytes(store: Store, file: str, entry: Entry) -> Iterator[bytes]:
    return copy_spans(store, file, [(entry.offset, entry.size)])


def write_gguf(
    path: Path, header: Header, contents: Iterable[Iterable[Any]], advance: Callable[[int], object]
) -> None:
    """`contents` gives each of the header's tensors as pieces of bytes, which `advance` is told of."""
    with path.open("wb") as stream:
        stream.write(header.dump())
        for entry, pieces in zip(header.entries, contents, strict=True):
            for piece in pieces:
                advance(stream.write(piece))
            stream.write(bytes(header.padded(entry.size) - entry.size))
