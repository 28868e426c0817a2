"""All that shared code may ask about a family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gramlet._sources.hashing import LayerHash
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint


class Described(NamedTuple):
    """A table as its checkpoint describes it, with no row at hand."""

    rows: int
    width: int
    hash: LayerHash | None = None
    slices: int = 1


@dataclass(frozen=True)
class Engines:
    """How vLLM and SGLang serve a family."""

    sglang_flags: Mapping[str, tuple[str, ...]]  # that give each placement, as in docs/engines.md
    vllm_splits_by_head: bool  # so that the GPUs must divide the hash heads


@dataclass(frozen=True)
class Family:
    name: str  # as packs record it
    table: re.Pattern[str]  # the names of its tables' tensors
    find_tables: Callable[[Checkpoint], list[Matrix]]
    # From a match of `table`, and a width to assume where the config gives none.
    describe: Callable[[Checkpoint, re.Match[str], int], Described]
    # From a table's name: the weights that multiply a token's rows, which lie side by side in their columns.
    readers: Callable[[Checkpoint, str], list[str]] | None = None
    computed_tensors: tuple[str, ...] = ()  # endings of those that a model works out if they are not stored
    config_key: str | None = None  # that marks its models
    engines: Engines | None = None
