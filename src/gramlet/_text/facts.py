"""Facts from a TSV, CSV or JSONL file with PopQA's columns, as people save one."""

import ast
import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gramlet._errors import GramletError
from gramlet._text.passages import json_record

QUESTION = ("question",)
ANSWERS = ("possible_answers", "answers", "answer", "obj")
POPULARITY = ("s_pop", "popularity")
SEPARATORS = "\t,;|"
MAX_FILE_BYTES = 2**30
MAX_TITLE_ROWS = 50
LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\d++"""
GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([ ,.'\u00a0\u202f])\d{3}(\1\d{3})*")


@dataclass(frozen=True)
class Fact:
    question: str
    answers: tuple[str, ...]
    popularity: float | None


def read_facts(path: Path) -> list[Fact]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise GramletError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes for a fact file")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GramletError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    records = _json_records(path, text) if text.lstrip().startswith("{") else _table_records(path, text)
    facts = [_fact(f"{path}, line {line}", record) for line, record in records]
    if not facts:
        raise GramletError(f"{path} holds no facts")
    return facts


def _json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            record = json_record(line, f"{path}, line {number}")
            yield number, {_column(key): value for key, value in record.items()}


def _table_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = text.split("\n")
    start, separator, header = _find_header(path, lines)
    reader = csv.reader(
        io.StringIO("\n".join(lines[start + 1 :])), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            line = start + 1 + reader.line_num
            if not "".join(cells).strip() or list(map(_column, cells)) == header:
                continue
            if any(header[len(cells) :]) or "".join(cells[len(header) :]).strip():
                raise GramletError(f"{path}, line {line} has {len(cells)} cells for {len(header)} columns")
            yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise GramletError(f"{path}, line {start + 1 + reader.line_num} cannot be read: {error}") from error


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, under any separator."""
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for separator in SEPARATORS:
            header = [_column(cell) for cell in _cells(line, separator)]
            if set(header) & set(QUESTION) and set(header) & set(ANSWERS):
                if repeated := [
                    name for name in (*QUESTION, *ANSWERS, *POPULARITY) if header.count(name) > 1
                ]:
                    raise GramletError(f"{path} has two columns named {repeated[0]}")
                return number, separator, header
    raise GramletError(
        f"{path} lacks its columns: no header names question and one of {', '.join(ANSWERS)}. "
        f"It begins {lines[0][:80]!r}"
    )


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _fact(place: str, record: Mapping[str, Any]) -> Fact:
    question, answers, popularity = (
        next((record[name] for name in names if name in record), None)
        for names in (QUESTION, ANSWERS, POPULARITY)
    )
    if not isinstance(question, str) or not question.strip():
        raise GramletError(f"{place} has no question; its columns are {', '.join(record)}")
    fact = Fact(question.strip(), _answers(place, answers), _popularity(place, popularity))
    if re.search("[\ud800-\udfff]", "".join((fact.question, *fact.answers))):
        raise GramletError(f"{place} holds half of a surrogate pair, which is no character")
    return fact


def _answers(place: str, value: Any) -> tuple[str, ...]:
    """One answer, a list, or a list written into a cell as JSON or by Python."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\]\d]""", value):
        value = _written_list(place, value.strip())
    listed = value if isinstance(value, list) else [value]
    answers = [str(answer).strip() for answer in listed if type(answer) in (str, int)]
    if len(answers) < len(listed) or not any(answers):
        raise GramletError(f"{place} needs one answer or a list of them under one of {', '.join(ANSWERS)}")
    return tuple(dict.fromkeys(filter(None, answers)))


def _written_list(place: str, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # As Python or NumPy prints one. Items are read one by one, since NumPy puts no commas between them.
    if re.fullmatch(rf"\[\s*(?:(?:{LITERAL})\s*,?\s*)*+\]", text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(LITERAL, text)]
    raise GramletError(f"{place} has a broken list of answers: {text[:80]}")


def _popularity(place: str, value: Any) -> float | None:
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    if isinstance(value, str) and (grouped := GROUPED_NUMBER.fullmatch(text)):
        if grouped[1] in ",." and not grouped[2]:
            raise GramletError(f"{place} has the ambiguous popularity {text}: write it without a separator")
        text = text.replace(grouped[1], "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise GramletError(f"{place} has the popularity {text!r}, which is not a number of at least 0")
    return number
