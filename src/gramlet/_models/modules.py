"""Modules that stand where a model's embedding and output head stood, and read a table."""

from typing import Any

import torch
from torch import Tensor, nn

from gramlet._errors import GramletError, RowIdError
from gramlet._memory.tables import Table, TableEmbedding
from gramlet._pack import table as packed

HEAD_CHUNK_VALUES = 2**19  # 2 MB: stays in cache until it is multiplied, and is worth a trip through Python
GPU_HEAD_CHUNK_VALUES = 2**24  # a GPU needs this much to outlast the launches
# Up to so many tokens, multiplying the codes is quicker than decoding rows for torch's product.
MULTIPLIED_TOKENS, BASIS_MULTIPLIED_TOKENS = 8, 64


class TableHead(nn.Module):
    """An output head that never holds its matrix. A few tokens multiply the codes; more decode chunks."""

    def __init__(self, table: Table, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.rows, self.bias = TableEmbedding(table), bias
        self.in_features, self.out_features = table.width, table.rows

    @property
    def weight(self) -> Tensor:
        """Holds no values. transformers cuts a tied bias, such as BERT's, to its number of rows."""
        return self.rows.weight.new_empty(self.out_features, 0)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self._from_codes(hidden) if self._is_quick_from_codes(hidden) else self._from_rows(hidden)
        return logits if self.bias is None else logits + self.bias

    def _is_quick_from_codes(self, hidden: Tensor) -> bool:
        table = self.rows.table
        if not isinstance(table, packed.Table) or not getattr(table._reader, "can_multiply", False):
            return False
        most = BASIS_MULTIPLIED_TOKENS if table._entry.basis else MULTIPLIED_TOKENS
        needs_torch = hidden.requires_grad or hidden.dtype == torch.float64
        return hidden.numel() <= most * self.in_features and not needs_torch

    def _from_codes(self, hidden: Tensor) -> Tensor:
        table: Any = self.rows.table
        with torch.autocast("cpu", enabled=False):
            logits = table._reader.multiply(hidden.reshape(-1, self.in_features).to("cpu", torch.float32))
        return logits.to(hidden).view(*hidden.shape[:-1], self.out_features)

    def _from_rows(self, hidden: Tensor) -> Tensor:
        ids = torch.arange(self.out_features, device=hidden.device)
        values = GPU_HEAD_CHUNK_VALUES if self.rows.table_device.type == "cuda" else HEAD_CHUNK_VALUES
        chunks = ids.split(max(1, values // self.in_features))
        return torch.cat([nn.functional.linear(hidden, self.rows(chunk)) for chunk in chunks], dim=-1)


class _RowsFromTable(nn.Embedding):
    """Slips in between `nn.Embedding` and a subclass that scales or normalises what `super()` returns."""

    rows: TableEmbedding

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.rows.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.rows(ids)


def serve_embedding(embedding: nn.Embedding, table: Table) -> nn.Module:
    """A module that does what `embedding` does, on the rows of `table`."""
    kind = type(embedding)
    if kind is nn.Embedding:
        return TableEmbedding(table)
    del embedding.weight
    embedding.__class__ = type(kind.__name__, (kind, _RowsFromTable), {"__module__": __name__})
    embedding.rows = TableEmbedding(table)
    embedding.padding_idx = None  # matters only to initialisation and gradients
    return embedding


def check_reads_table(module: nn.Module, name: str) -> None:
    """A subclass may index its weight itself, which is now empty. Find that out before the first prompt."""
    if not isinstance(module, _RowsFromTable):
        return
    lookups: list[object] = []
    refusal = f"cannot serve {name}: {type(module).__name__} does not look rows up as an embedding does"
    with module.rows.register_forward_hook(lambda *call: lookups.append(call)), torch.no_grad():
        try:
            module(torch.zeros(1, 1, dtype=torch.long, device=module.weight.device))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise GramletError(refusal) from error
    if not lookups:
        raise GramletError(refusal)


def check_token_ids(embedding: Any, arguments: tuple[Any, ...]) -> None:
    """A forward pre-hook. On a GPU it would stall every step, so there torch's own assertion stands."""
    if arguments and (ids := arguments[0]).is_cpu and ids.numel():
        for token in map(int, ids.aminmax()):
            if not 0 <= token < embedding.num_embeddings:
                raise RowIdError(
                    f"token id {token} is outside the vocabulary of {embedding.num_embeddings:,} tokens"
                )
