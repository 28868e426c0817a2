"""The seam between layers and tables: a module that turns row ids into rows."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

INITIAL_ROW_RMS = 0.1

NewTable = Callable[[int, int], nn.Module]  # (rows, width) -> the module that a layer looks rows up in


class Table(Protocol):
    """All that a layer needs of a table. A pack's tables qualify."""

    @property
    def rows(self) -> int: ...

    @property
    def width(self) -> int: ...

    def lookup(self, ids: Any, out: Any = None) -> Any: ...


class TableEmbedding(nn.Module):
    """Stands where an `nn.Embedding` stood, and reads a `Table` that takes its ids on `device`."""

    weight: Tensor

    def __init__(self, table: Table, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.table = table
        self.table_device = torch.device(device)
        self.num_embeddings, self.embedding_dim = table.rows, table.width
        # Holds no rows. It follows `model.to(...)`, and transformers asks it for a device and a type.
        self.register_buffer("weight", torch.empty(0, table.width, device="cpu"), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        dtype = self.weight.dtype
        filled = dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32
        rows = torch.empty(*ids.shape, self.embedding_dim, dtype=filled, device=self.table_device)
        self.table.lookup(ids.to(self.table_device), out=rows)
        return rows.to(ids.device, dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def trainable_table(rows: int, width: int) -> nn.Embedding:
    """Random rows whose gradient is sparse: it holds only the rows that a batch read."""
    weight = torch.empty(rows, width).normal_(std=INITIAL_ROW_RMS)
    return nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)


def unallocated_table(rows: int, width: int) -> nn.Embedding:
    """A shape without memory, to be filled from a checkpoint or replaced by a `TableEmbedding`."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width, device="meta"), freeze=False, sparse=True)
