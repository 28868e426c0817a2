"""Checked access to a checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any

from gramlet._errors import GramletError

Config = Mapping[str, Any]


def setting(config: Config, key: str, default: Any = None) -> Any:
    """A key of the text model, which multimodal configs nest and some engines flatten."""
    for scope in (config.get("text_config"), config):
        if isinstance(scope, Mapping) and scope.get(key) is not None:
            return scope[key]
    return default


def integer(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    value = setting(config, key, default)
    if type(value) is not int or value < least:
        raise GramletError(f"config.json needs an integer of at least {least} for {key}, and has {value!r}")
    return value


def integers(config: Config, key: str) -> list[int]:
    values = setting(config, key)
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise GramletError(f"config.json needs a list of integers for {key}, and has {values!r}")
    return values
