"""A model is built from its config.json before its weights are read, so a damaged size could fill the RAM."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gramlet._errors import GramletError
from gramlet._memory.tables import Table

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.eye)
SPARE_VALUES = 2**18  # so that a small mismatch is found later, and told by its tensor's name
MAX_UNALLOCATED = 2**60  # values of a table that is only a shape; torch counts its bytes in 63 bits


class Allowance(TorchFunctionMode):
    """Within this, the thread may allocate a value for each byte of `weights`, and those of the `tables`."""

    def __init__(self, weights: Path, tables: Iterable[Table]) -> None:
        super().__init__()
        self._weights = weights
        stored = (
            weights.stat().st_size if weights.is_file() else math.inf
        )  # reading it will say what is wrong
        self._values = stored + sum(table.rows * table.width for table in tables) + SPARE_VALUES

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in FACTORIES and arguments:
            shape = list(arguments if isinstance(arguments[0], int) else arguments[0])
            values = shape[0] * shape[-1] if function is torch.eye else math.prod(shape)
            if str(options.get("device")) != "meta":
                self._values -= values
            if self._values < 0 or values > MAX_UNALLOCATED:
                raise GramletError(
                    f"config.json describes a larger model than {self._weights} holds: "
                    f"there is no room for a tensor of {shape}"
                )
        return function(*arguments, **options)
