"""Tables of which each rank holds one range of rows."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gramlet._decoder.decoder import Decoder
from gramlet._memory.tables import initial_rows
from gramlet._training.ranks import Ranks


class ShardedTable(nn.Module):
    """Sends each distinct id to the rank that owns it, gets the row back, and later returns its gradient.

    Every rank must make the same lookups in the same order, each with ids of its own.
    """

    def __init__(self, rows: int, width: int, ranks: Ranks) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = rows, width
        self.owned, self._ranks = ranks.share(rows), ranks
        self.weight = nn.Parameter(initial_rows(rows, width, self.owned))

    def forward(self, ids: Tensor) -> Tensor:
        ranks, ones = self._ranks, [1] * self._ranks.size
        distinct, places = ids.unique(return_inverse=True)  # sorted, and so grouped by owner
        counts = torch.searchsorted(distinct, distinct.new_tensor(ranks.edges(self.num_embeddings))).diff()
        asked, served = counts.tolist(), ranks.exchange(counts, ones, ones).tolist()
        rows = F.embedding(
            ranks.exchange(distinct, asked, served) - self.owned.start, self.weight, sparse=True
        )
        return F.embedding(places, _Exchange.apply(rows, ranks, served, asked))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, sent: list[int], received: list[int]) -> Tensor:
        ctx.send_back = partial(ranks.exchange, sent_counts=received, received_counts=sent)
        return ranks.exchange(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.send_back(gradient), None, None, None


class Shard(NamedTuple):
    """What one rank has of a tensor: the rows from `first` on, of `total`."""

    rows: Tensor
    first: int
    total: int

    @classmethod
    def of(cls, table: nn.Module, rows: Tensor) -> "Shard":
        """`rows` has an entry for each row that this rank holds of `table`."""
        if isinstance(table, ShardedTable):
            return cls(rows, table.owned.start, table.num_embeddings)
        return cls(rows, 0, len(rows))

    @property
    def shape(self) -> torch.Size:
        """Of the whole."""
        return torch.Size([self.total, *self.rows.shape[1:]][: self.rows.ndim])

    def split(self, parts: int) -> list["Shard"]:
        """What this rank has of each part that `tensor_split` would cut the whole into."""
        size, longer = divmod(self.total, parts)
        edges = [part * size + min(part, longer) - self.first for part in range(parts + 1)]
        return [Shard(self.rows[max(0, a) : max(0, b)], max(0, -a), b - a) for a, b in pairwise(edges)]


def stored_tensors(model: Decoder, state: Mapping[str, Tensor]) -> dict[str, Tensor | Shard]:
    """Views of the model's `state`, by the names in its checkpoint."""
    tables, tensors = model.tables(), dict[str, Tensor | Shard]()
    for name, tensor in state.items():
        names = model.stored_names(name)
        pieces = Shard.of(tables[name], tensor).split(len(names)) if name in tables else [tensor]
        tensors.update(zip(names, pieces, strict=True))
    return tensors
