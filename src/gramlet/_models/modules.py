"""Modules that stand where one with a weight matrix stood, and read a table."""

import functools
from typing import Any, Self

import torch
from torch import Tensor, nn

from gramlet._arguments import whole_number
from gramlet._errors import GramletError, RowIdError
from gramlet._memory.tables import Table, TableEmbedding
from gramlet._memory.weight import refuse_change
from gramlet._pack import table as packed
from gramlet._pack.pack import Pack
from gramlet._pack.tracing import is_recorded


class StandIn(nn.Module):
    """Its `weight` can be read and not written. In a state dict, that name holds the table's fingerprint.

    So a module with a real weight refuses the state, where an absent key would leave it its random rows.
    """

    rows: TableEmbedding
    max_norm: float | None
    in_state_dict = True  # but not while transformers loads the model, which would call it missing
    origin: Any = None  # what saving needs of the checkpoint

    @property
    def table(self) -> Any:
        return self.rows.table

    @property
    def weight(self) -> Tensor:
        return self.rows.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_change()
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return refuse_change() if requires_grad else super().requires_grad_(False)

    def _fingerprint(self) -> list[int]:
        is_packed = isinstance(self.table, packed.Table)
        return list(bytes.fromhex(self.table._reference.fingerprint)) if is_packed else []

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.in_state_dict and not is_recorded(self.rows.like):
            destination[f"{prefix}weight"] = torch.tensor(
                self._fingerprint(), dtype=torch.uint8, device="cpu"
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        stored = state_dict.pop(name := f"{prefix}weight", None)  # from torch's copy of the caller's
        if stored is not None and (stored.ndim != 1 or stored.tolist() != self._fingerprint()):
            held = "the fingerprint of another table" if stored.ndim == 1 else "rows of its own"
            raise GramletError(f"{name} is read from {self.table}, but the state dict has {held} for it")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _read_from(self, table: Any, level: int | None, dtype: torch.dtype | None) -> None:
        """For the public constructors."""
        nn.Module.__init__(self)  # torch's own would allocate the matrix
        if isinstance(table, Pack) and len(table) == 1:
            (table,) = table.values()
        if not isinstance(table, packed.Table):
            raise GramletError(
                f"{type(self).__name__} takes a table, such as `gramlet.open(pack)[name]`, not {table!r:.200}"
            )
        if dtype not in (None, torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise GramletError(f"dtype must be a floating-point type of 16 bits or more, not {dtype!r}")
        self.rows = TableEmbedding(table).to(table.device, dtype)
        self.rows.level = None if level is None else whole_number(level, "level", 1, table.levels)
        self.num_embeddings, self.embedding_dim = table.shape
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False

    def _row(self, index: int | None) -> int | None:
        rows = self.rows.num_embeddings
        return None if index is None else whole_number(index, "padding_idx", -rows, rows - 1) % rows


class Embedding(StandIn, nn.Embedding):  # type: ignore[override]
    """A frozen `nn.Embedding` on a table of a pack. Rows come in the module's type, on the ids' device.

    Args:
        table: a `Table`, or a `Pack` of one.
        padding_idx: kept for code that reads it. As in torch, it does not change a lookup.
        level: how many of a ladder's levels to read; by default, all.
        dtype: by default, torch's.
    """

    def __init__(
        self,
        table: packed.Table | Pack,
        padding_idx: int | None = None,
        *,
        level: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._read_from(table, level, dtype)
        self.padding_idx = self._row(padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return self.rows(input)

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = vars(type(self)).get("_stock")  # of a class that `_on_table` made, which has no name to import
        return (_blank, (kind,), self.__getstate__()) if kind else super().__reduce_ex__(protocol)


@functools.cache
def _on_table(kind: type) -> type:
    """`Embedding` slips in below a subclass that scales or normalises what `super()` returns."""
    if kind is nn.Embedding:
        return Embedding
    return type(kind.__name__, (kind, Embedding), {"__module__": __name__, "_stock": kind})


def _blank(kind: type) -> Any:
    return object.__new__(_on_table(kind))


def serve_embedding(embedding: Any, table: Table) -> Embedding:
    """Turn an `nn.Embedding`, of any subclass, into one that does the same on the rows of `table`."""
    if isinstance(embedding, Embedding):  # a model may hold one module under several names
        return embedding
    del embedding.weight
    kind: type = type(embedding)
    embedding.__class__ = _on_table(kind)
    embedding.rows = TableEmbedding(table)
    return embedding


def check_reads_table(module: Embedding, name: str) -> None:
    """A subclass may index its weight itself, and decode all of it at every step. Find that out at once."""
    if type(module) is Embedding:
        return
    lookups: list[object] = []
    refusal = f"cannot serve {name}: {type(module).__name__} does not look rows up as an embedding does"
    with module.rows.register_forward_hook(lambda *call: lookups.append(call)), torch.no_grad():
        try:
            module(torch.zeros(1, 1, dtype=torch.long, device=module.rows.like.device))
        except (AttributeError, GramletError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise GramletError(refusal) from error
    if not lookups:
        raise GramletError(refusal)


def check_token_ids(embedding: Any, arguments: tuple[Any, ...]) -> None:
    """A forward pre-hook. On a GPU it would stall every step, so there torch's own assertion stands."""
    if arguments and not is_recorded(ids := arguments[0]) and ids.is_cpu and ids.numel():
        for token in map(int, ids.aminmax()):
            if not 0 <= token < embedding.num_embeddings:
                raise RowIdError(
                    f"token id {token} is outside the vocabulary of {embedding.num_embeddings:,} tokens"
                )
