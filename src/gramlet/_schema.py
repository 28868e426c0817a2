"""Parsed JSON to dataclasses, checked against their annotations."""

import re
from dataclasses import MISSING, dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


@dataclass(frozen=True)
class Between:
    """Annotates an int. Both ends are allowed."""

    least: int
    most: int

    def allows(self, value: int) -> bool:
        return self.least <= value <= self.most


@dataclass(frozen=True)
class Matching:
    """Annotates a str."""

    pattern: str

    def allows(self, value: str) -> bool:
        return re.fullmatch(self.pattern, value) is not None


def convert(value: Any, kind: Any, path: str = "$") -> Any:
    """`value` as a `kind`, or a ValueError that says where it is not one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        base, rule = arguments
        if not rule.allows(convert(value, base, path)):
            raise ValueError(f"{path} is {value!r:.80}, and must be {rule}")
        return value
    if origin in (Union, UnionType):
        (present,) = set(arguments) - {NoneType}
        return None if value is None else convert(value, present, path)
    if origin is tuple and type(value) is list:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) != len(value):
            raise ValueError(f"{path} has {len(value)} entries, and must have {len(kinds)}")
        return tuple(convert(item, kinds[at], f"{path}[{at}]") for at, item in enumerate(value))
    if origin is dict and type(value) is dict:
        return {key: convert(item, arguments[1], f"{path}.{key}") for key, item in value.items()}
    if is_dataclass(kind) and type(value) is dict:
        return _instance(value, kind, path)
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{path} is {value!r:.80}, and must be {kind if origin else kind.__name__}")


def _instance(value: dict[str, Any], kind: Any, path: str) -> Any:
    if unknown := sorted(value.keys() - {field.name for field in fields(kind)}):
        raise ValueError(f"{path} has the unknown key {unknown[0]!r:.80}, perhaps from a newer gramlet")
    found = {}
    for field in fields(kind):
        if field.name in value:
            found[field.name] = convert(value[field.name], field.type, f"{path}.{field.name}")
        elif field.default is MISSING:
            raise ValueError(f"{path} lacks {field.name}")
    return kind(**found)
