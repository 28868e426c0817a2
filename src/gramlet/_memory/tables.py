"""The seam between layers and tables: a module that turns row ids into rows."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._memory.weight import CompiledWeight, Weight

INITIAL_ROW_RMS = 0.1
DRAWN_ROWS = 2**14  # at a time

NewTable = Callable[[int, int], nn.Module]  # (rows, width) -> the module that a layer looks rows up in


class Table(Protocol):
    """All that a layer needs of a table. A pack's tables qualify."""

    @property
    def rows(self) -> int: ...

    @property
    def width(self) -> int: ...

    def lookup(self, ids: Any, out: Any = None) -> Any: ...


class Refined(NamedTuple):
    rows: Tensor
    regated: Tensor | None = None  # bool [batch, new]: the tokens whose gates are to come from these rows too


class Refiner(Protocol):
    """Splits a lookup in two: coarse rows for a first gate, then deeper ones where that says they matter."""

    def first_rows(self, ids: Tensor) -> Tensor: ...

    def refine(self, ids: Tensor, rows: Tensor, gate: Tensor | None, hidden: Tensor | None) -> Refined: ...


class TableEmbedding(nn.Module):
    """Stands where an `nn.Embedding` stood, and reads a `Table` that takes its ids on `device`.

    By default that is the table's own `device`, or the CPU if it names none.
    """

    like: Tensor  # empty: it follows `model.to(...)`, and gives the rows their type

    def __init__(self, table: Table, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.table = table
        self.level: int | None = None  # of a ladder; None reads them all
        self.refiner: Refiner | None = None  # set only in layers that go on to call its `refine`
        self.table_device = torch.device(device or getattr(table, "device", "cpu"))
        self.num_embeddings, self.embedding_dim = table.rows, table.width
        self.register_buffer("like", torch.empty(0, device="cpu"), persistent=False)

    @property
    def weight(self) -> Any:
        new = CompiledWeight if torch.compiler.is_compiling() else Weight.of
        return new(self.read, (self.num_embeddings, self.embedding_dim), self.like)

    def forward(self, ids: Tensor) -> Tensor:
        return self.refiner.first_rows(ids) if self.refiner else self.read(ids)

    def read(self, ids: Tensor, level: int | None = None) -> Tensor:
        dtype, placed = self.like.dtype, ids.to(self.table_device)
        rows = placed.new_empty((*ids.shape, self.embedding_dim), dtype=lookup_type(dtype))
        options = {"level": level or self.level} if level or self.level else {}
        self.table.lookup(placed, out=rows, **options)
        return rows.to(ids.device, dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def check_shape(name: str, table: Table, needed: Sequence[int]) -> None:
    if (table.rows, table.width) != tuple(needed):
        raise GramletError(
            f"{name} is {table.rows:,} x {table.width}, but the model's table is "
            f"{needed[0]:,} x {needed[1]}: it was made from another table"
        )


def lookup_type(dtype: torch.dtype) -> torch.dtype:
    """The nearest type that a table can fill."""
    return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32


def refiner_of(table: nn.Module) -> Refiner | None:
    return table.refiner if isinstance(table, TableEmbedding) else None


def initial_rows(rows: int, width: int, kept: range) -> Tensor:
    """Some rows of a random table. All of it is drawn, in blocks, so the seed alone decides each row."""
    weight, starts = torch.empty(len(kept), width), range(0, max(1, rows - DRAWN_ROWS), DRAWN_ROWS)
    for start, stop in pairwise([*starts, rows]):  # the last block takes the remainder
        block = torch.empty(stop - start, width).normal_(std=INITIAL_ROW_RMS)
        if (first := max(start, kept.start)) < (end := min(stop, kept.stop)):
            weight[first - kept.start : end - kept.start] = block[first - start : end - start]
    return weight


def trainable_table(rows: int, width: int) -> nn.Embedding:
    """Random rows whose gradient is sparse: it holds only the rows that a batch read."""
    return nn.Embedding.from_pretrained(initial_rows(rows, width, range(rows)), freeze=False, sparse=True)


def zero_table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False, sparse=True)


def unallocated_table(rows: int, width: int) -> nn.Embedding:
    """A shape without memory, to be filled from a checkpoint or replaced by a `TableEmbedding`."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width, device="meta"), freeze=False, sparse=True)
