"""What a caller gives as text: files, folders, or documents from Python."""

import hashlib
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gramlet._errors import GramletError
from gramlet._text.files import FORMATS, TOKEN_FILES, format_suffix
from gramlet._text.passages import TEXT_FIELD, Passage, read_passages, record_passages
from gramlet._util.arguments import Location, path_of
from gramlet._util.files import file_digest

TextSource = Location | Iterable[Location] | Iterable[Mapping[str, Any]]

MAX_DEPTH = 32
MOST_DIGESTS = 256
MAX_PATH_CHARACTERS = 1024
# These files describe a data set. They are skipped when they lie beside files of records or of token ids.
DESCRIPTIONS = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json|tokenizer(_config)?\.json",
    re.IGNORECASE,
)
# A folder may be called "my training data". A string is prose if it has more words or ends a sentence.
MOST_PATH_WORDS, SENTENCE = 6, re.compile(r"[\n。？！]|\s\S*[.?!][\"')\s]*$")
FILE_NAME = re.compile(r".*\S\.[A-Za-z]\w{0,7}")


@dataclass(frozen=True)
class Text:
    """One file, one folder, or all the documents from Python. It can be read any number of times."""

    path: Path | None
    field: str = TEXT_FIELD
    files: tuple[Path, ...] = ()
    documents: Iterable[Any] = ()

    def __str__(self) -> str:
        return str(self.path or "the text from Python")

    @property
    def name(self) -> str:
        return (self.path and self.path.name) or str(self)

    @property
    def is_mapped(self) -> bool:
        """Whether its files hold token ids."""
        return bool(self.files) and self.files[0].suffix.lower() in TOKEN_FILES

    def passages(self) -> Iterator[Passage]:
        yield from read_passages(self.files, self.field)
        yield from record_passages(
            ((f"document {n}", d) for n, d in enumerate(self.documents, 1)), self.field
        )

    def digest(self) -> str:
        if self.files == (self.path,):
            return file_digest(self.files[0])
        digest = hashlib.sha256("".join(map(file_digest, self.files)).encode())
        if not self.path:
            for text, continues in self.passages():
                digest.update(f"{continues} {len(text)} {text}".encode())
        return digest.hexdigest()

    def digests(self) -> list[str]:
        """Short digests by which a pack recognizes this text: one for all of it, and one per first file."""
        return list(
            dict.fromkeys(own[:16] for own in (self.digest(), *map(file_digest, self.files[:MOST_DIGESTS])))
        )


def open_texts(
    given: TextSource | None, field: str | None = None, without: Collection[Path] = ()
) -> list[Text]:
    """Open the texts. Folders are listed immediately, except for the files and folders in `without`."""
    field = TEXT_FIELD if field is None else field
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        raise GramletError(
            f"a {type(given).__name__} is not a list of documents: pass one of its splits or columns"
        )
    items: Any = [given] if isinstance(given, str | os.PathLike) else () if given is None else given
    if not isinstance(items, Iterable):
        raise GramletError(f"text must be paths or documents, not {type(given).__name__}")
    items = list(items) if isinstance(items, Iterator) else items  # text is read more than once
    if isinstance(items, list) and items and all(isinstance(item, Text) for item in items):
        return items
    if not isinstance(given, str) and _are_documents(items):
        return [Text(None, field, documents=items)]
    return [Text(path, field, _files_at(path, without)) for path in map(path_of, items)]


def passages_of(texts: Iterable[Text]) -> Iterator[Passage]:
    return (passage for text in texts for passage in text.passages())


def _are_documents(items: Iterable[Any]) -> bool:
    """Whether the items are documents and not paths. A mistyped path must not be taken for a document."""
    first = next(iter(items), "")
    if not isinstance(first, str | os.PathLike):
        return True
    is_alone = len(list(islice(items, 2))) == 1
    if (prose := next((item for item in items if _is_prose(item, is_alone)), None)) is None:
        return False
    if (path := next((item for item in items if is_path(item)), None)) is not None:
        raise GramletError(
            f"{str(prose)[:80]!r} is not a file or folder, but {os.fspath(path)!r} is. "
            'If these are documents, pass each as {"text": ...}'
        )
    return True


def _is_prose(item: object, is_alone: bool) -> bool:
    if not isinstance(item, str) or len(item) > MAX_PATH_CHARACTERS:
        return not isinstance(item, os.PathLike)
    folder, slash, _ = item.rpartition("/")
    like_a_path = FILE_NAME.fullmatch(item) or (slash and is_path(folder)) or is_path(item)
    return not like_a_path and bool(
        len(item.split()) > (MOST_PATH_WORDS if is_alone else 2) or SENTENCE.search(item)
    )


def is_path(item: object) -> bool:
    if isinstance(item, str):  # a document may well be blank, or a full stop
        return len(item) <= MAX_PATH_CHARACTERS and bool(item.strip("./")) and os.path.exists(item)  # noqa: PTH110 (never raises)
    return isinstance(item, os.PathLike)


def _files_at(path: Path, without: Collection[Path]) -> tuple[Path, ...]:
    if not os.path.exists(path):  # noqa: PTH110
        raise GramletError(f"{str(path)[:200]} does not exist")
    if path.is_file():
        return (path,)
    if not path.is_dir():  # a pipe is not enough, because the text is read more than once
        raise GramletError(f"{path} is not a file or a folder")
    found = {file: FORMATS.get(format_suffix(file)) for file in _walk(path, {p.resolve() for p in without})}
    mapped = tuple(file for file in found if file.suffix.lower() in TOKEN_FILES)
    if mapped or set(found.values()) - {"plain", None}:
        found = {file: kind for file, kind in found.items() if not DESCRIPTIONS.fullmatch(file.name)}
    files = tuple(file for file in found if found[file]) or mapped
    others = sorted(found.keys() - set(files))
    advice = "name such files one by one to read them as plain text"
    if not files:
        raise GramletError(
            f"{path} holds no text file"
            + (f", only files such as {others[0].name}: {advice}" if others else "")
        )
    if others:
        warnings.warn(
            f"left out {len(others):,} of the files in {path}, such as {others[0]}: {advice}", stacklevel=2
        )
    return files


def _walk(folder: Path, without: set[Path], depth: int = 0) -> Iterator[Path]:
    if depth > MAX_DEPTH:
        raise GramletError(f"{folder} is more than {MAX_DEPTH} folders deep, or a link forms a cycle")
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith((".", "__MACOSX")) and entry.resolve() not in without:
            yield from _walk(entry, without, depth + 1) if entry.is_dir() else [entry]
