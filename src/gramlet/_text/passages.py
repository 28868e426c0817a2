"""Read documents from plain text and JSONL files, a bounded piece at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from gramlet._errors import GramletError
from gramlet._files import json_object

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
PASSAGE_CHARACTERS = 2**16
MAX_LINE_CHARACTERS = 2**26  # of one JSONL line, which must be parsed whole


class Passage(NamedTuple):
    text: str
    continues: bool  # the document of the passage before


def read_passages(paths: Iterable[Path], field: str = "text") -> Iterator[Passage]:
    """A JSONL file holds one document per line, under the key `field`. Any other file is one document."""
    for path in paths:
        try:
            with path.open(encoding="utf-8-sig") as file:
                if path.suffix.lower() in JSONL_SUFFIXES:
                    yield from _jsonl_passages(file, field)
                else:
                    yield from _plain_passages(file)
        except UnicodeDecodeError as error:
            raise GramletError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error


def _plain_passages(file: TextIO) -> Iterator[Passage]:
    continues, rest = False, ""
    while text := rest + file.read(PASSAGE_CHARACTERS):
        if "\0" in text:
            raise GramletError(f"{file.name} holds NUL bytes, so it is binary or UTF-16: save it as UTF-8")
        cut = len(text)
        if cut >= PASSAGE_CHARACTERS:  # more may follow, so stop at the end of a line, or else of a word
            cut = text.rfind("\n") + 1 or max(text.rfind(" "), 0) or cut
        text, rest = text[:cut], text[cut:]
        if continues or not text.isspace():
            yield Passage(text, continues)
            continues = True


def _jsonl_passages(file: TextIO, field: str) -> Iterator[Passage]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
        place = f"{file.name}, line {number}"
        if len(line) > MAX_LINE_CHARACTERS:
            raise GramletError(f"{place} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        if not line.isspace() and (text := _document(line, field, place)).strip():
            yield Passage(text, continues=False)


def json_record(line: str, place: str) -> dict[str, Any]:
    try:
        return json_object(line, place)
    except GramletError as error:
        raise GramletError(f"{error}: JSONL has one whole object per line") from error


def _document(line: str, field: str, place: str) -> str:
    record = json_record(line, place)
    text = record.get(field)
    if not isinstance(text, str):
        raise GramletError(
            f"{place} has no string under {field!r}; its keys are {list(record)}. "
            "In training, the setting text_field names another key"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GramletError(f"{place} holds half of a surrogate pair, which is no character") from error
    return text
