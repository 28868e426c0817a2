"""Everything that shapes a training run, and the file that `--config` names."""

import dataclasses
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gramlet._checkpoints.xgram.config import parse_config
from gramlet._errors import GramletError
from gramlet._memory.architecture import Architecture
from gramlet._memory.checkpoint import read_json

SMALLEST = {"vocab_size": 257, "context": 2, "max_order": 2, "rows_per_head": 2}  # other counts start at 1
MAX_VOCABULARY = 2**22


@dataclass(frozen=True)
class Settings(Architecture):
    vocab_size: int = 8192  # of the tokenizer that is trained when none is given
    text_field: str = "text"  # the key of a JSONL line that holds its document
    batch_size: int = 8  # sequences per step
    epochs: float = 1.0
    learning_rate: float = 0.002
    table_learning_rate: float = 0.3  # the RMS of a row's first update
    even_row_norms: bool = False  # give every row the same norm, as in DeepSeek's tables

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name == "xgram":
                object.__setattr__(self, "xgram", parse_config(value))
                continue
            if needed := _unmet_need(field.name, field.type, value):
                raise GramletError(f"the setting {field.name} must be {needed}, not {value!r}")
        if self.vocab_size > MAX_VOCABULARY:
            raise GramletError(f"vocab_size is {self.vocab_size:,}; the limit is {MAX_VOCABULARY:,}")


def _unmet_need(name: str, kind: object, value: Any) -> str | None:
    if kind is bool:
        return None if type(value) is bool else "true or false"
    if kind is str:
        return None if type(value) is str else "a string"
    if kind is float:
        return None if type(value) in (int, float) and 0 < value < math.inf else "a positive number"
    if name == "memory_layers":
        fits = (
            isinstance(value, list | tuple)
            and value
            and all(type(layer) is int and layer >= 0 for layer in value)
        )
        return None if fits else "a list of block numbers, from 0"
    least = SMALLEST.get(name, 1)
    return None if type(value) is int and value >= least else f"an integer of at least {least}"


SettingsSource = Settings | Mapping[str, Any] | str | os.PathLike[str] | None


def read_settings(source: SettingsSource) -> Settings:
    """The defaults, overridden by a mapping or by a .toml or .json file."""
    if isinstance(source, Settings):
        return source
    values = _read_file(Path(source)) if isinstance(source, str | os.PathLike) else source or {}
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := [name for name in values if name not in known]:
        raise GramletError(f"unknown setting {unknown[0]!r}: the settings are {', '.join(known)}")
    return Settings(**values)


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GramletError(f"cannot read the settings in {path} as TOML: {error}") from error
