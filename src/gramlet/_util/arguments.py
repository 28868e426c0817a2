"""Checks on what callers pass."""

import importlib.util
import math
import os
from collections.abc import Iterable
from pathlib import Path

from gramlet._errors import GramletError

Location = str | os.PathLike[str]  # a path or a Hub id
MAX_LAYERS = 1024
MAX_ENTRIES = 2**16  # in any list of settings


def whole_number(value: object, name: str, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        bounds = f"of at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise GramletError(f"{name} must be an integer {bounds}, not {value!r}")
    return value


def whole_numbers(values: object, name: str, least: int = 0, most: float = math.inf) -> tuple[int, ...]:
    if not isinstance(values, list | tuple | range) or not values:
        raise GramletError(f"{name} must be a list of integers, not {values!r:.200}")
    if len(values) > MAX_ENTRIES:
        raise GramletError(f"{name} has {len(values):,} entries, and the limit is {MAX_ENTRIES:,}")
    return tuple(whole_number(value, f"each entry of {name}", least, most) for value in values)


def path_of(location: Location) -> Path:
    """Convert to a Path. An empty string, as from an unset variable, must not mean the current folder."""
    if not os.fspath(location).strip():
        raise GramletError('a path is empty: for the current folder, write "."')
    return Path(location)


def as_list(given: Location | Iterable[Location] | None) -> list[Location]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def refuse_unused(reason: str, **given: object) -> None:
    """Raise if an argument was given that has no effect. Each keyword says whether that one was given."""
    if names := [name for name, was_given in given.items() if was_given]:
        verb = "has" if len(names) == 1 else "have"
        raise GramletError(f"{' and '.join(names)} {verb} no effect {reason}")


def require_extra(*more: str) -> None:
    require_packages("running a model", "torch", "transformers", *more)


def require_packages(purpose: str, *packages: str, extra: str = "models") -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise GramletError(f"{purpose} needs {package}: install gramlet with its {extra} extra")
