"""Find the tensors that store one matrix, by the last part of their names. Each quantizer has its own."""

import re
from collections.abc import Iterable

from gramlet._errors import GramletError
from gramlet._sources.scales import SCALE_SUFFIXES
from gramlet._sources.tensors import Checkpoint, Tensor, UnreadableError

VALUES = ("weight", "weight_packed", "embedding_quantized")
SCALES = (*SCALE_SUFFIXES, "embedding_scale")
EXTRAS = ("biases", "weight_zero_point", "weight_scale_2", "weight_global_scale", "weight_shape")
# These belong to the layer, or to its inputs and outputs. They do not change the matrix.
BYSTANDERS = re.compile(r"bias|(?:input|output)_\w+")


def matrix_name(tensor: str) -> str:
    """The model's name for the matrix whose values this tensor holds."""
    module, dot, leaf = tensor.rpartition(".")
    return f"{module}{dot}weight" if leaf in VALUES else tensor


def stored_names(checkpoint: Checkpoint, name: str) -> list[str]:
    """The tensors that store the matrix `name` in any quantization, and no other parameters."""
    return [found for found in _spellings(name, (*VALUES, *SCALES, *EXTRAS)) if found in checkpoint.names]


def _spellings(name: str, leaves: Iterable[str]) -> list[str]:
    if name.rpartition(".")[2] == "weight":
        return [name.removesuffix("weight") + leaf for leaf in leaves]
    # A bare parameter X has X_scale where a module has X.weight_scale.
    return [
        name + leaf[len("weight") :] if leaf.startswith("weight") else f"{name}.{leaf}" for leaf in leaves
    ]


class Leaves:
    """The tensors of the matrix `name`. If it is a shard, its `table` may hold scales for all shards."""

    def __init__(self, checkpoint: Checkpoint, name: str, table: str | None) -> None:
        self.checkpoint, self.name, self.table = checkpoint, name, table
        module, _, leaf = name.rpartition(".")
        self.module = module if leaf == "weight" else name
        self._taken: set[str] = set()

    def _wanted(self, leaves: Iterable[str]) -> list[str]:
        shared = [f"{self.table}.{leaf}" for leaf in leaves if self.table and leaf not in VALUES]
        return list(dict.fromkeys([*_spellings(self.name, leaves), *shared]))

    def take(self, *leaves: str) -> list[Tensor]:
        """Take the tensors that exist and are not yet taken: first the matrix's own, then its table's."""
        found = [name for name in self._wanted(leaves) if name in self.checkpoint.names]
        tensors = [self.checkpoint.tensor(name) for name in found if name not in self._taken]
        self._taken.update(found)
        return tensors

    def values(self) -> Tensor:
        match self.take(*VALUES):
            case [tensor]:
                return tensor
            case [first, second, *_]:
                raise GramletError(f"{self.checkpoint} has both {first} and {second}, for one matrix")
        if others := self._unknown():
            raise UnreadableError(
                f"{self.name} is stored as {others[0]}, in a format that gramlet cannot read"
            )
        raise UnreadableError(f"{self.checkpoint} has no tensor {self.name}")

    def scales(self) -> list[Tensor]:
        return self.take(*SCALES)

    def scale(self, values: Tensor) -> Tensor:
        if len(found := self.scales()) != 1:
            names = [tensor.name for tensor in found] or _spellings(self.name, SCALE_SUFFIXES)
            raise UnreadableError(
                f"{values} cannot be read: it needs exactly one scale of {', '.join(names)}, "
                f"and has {len(found)}"
            )
        return found[0]

    def refuse_unknown(self, values: Tensor) -> None:
        """Raise if any tensor is left. Call this after taking all the tensors of the format."""
        if others := self._unknown():
            raise UnreadableError(
                f"{values} cannot be read: gramlet does not know how {others[0]} applies to it"
            )

    def _unknown(self) -> list[Tensor]:
        modules = dict.fromkeys(module for module in (self.module, self.table) if module is not None)
        return [
            self.checkpoint.tensor(name)
            for module in modules
            for name in self.checkpoint.modules.get(module, ())
            if name not in self._taken and not BYSTANDERS.fullmatch(name.rpartition(".")[2])
        ]
