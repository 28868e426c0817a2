"""Tables of which each rank holds one range of rows, and files that hold those tables whole."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gramlet._decoder.checkpoint import WEIGHTS, describe_decoder, write_tensors
from gramlet._decoder.decoder import Decoder
from gramlet._files import TensorSpec, draft_of, replacing, safetensors_layout, sync, write_at
from gramlet._memory.tables import initial_rows
from gramlet._training.ranks import ALONE, Ranks

STORED_TYPES = {torch.float32: "F32", torch.int64: "I64"}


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

    def split(self, parts: int) -> list["Shard"]:
        """What this rank has of each part that `tensor_split` would cut the whole into."""
        size, longer = divmod(self.total, parts)
        edges = [part * size + min(part, longer) - self.first for part in range(parts + 1)]
        return [Shard(self.rows[max(0, a) : max(0, b)], max(0, -a), b - a) for a, b in pairwise(edges)]


def write_whole(tensors: Mapping[str, Tensor | Shard], path: Path, ranks: Ranks) -> None:
    """One safetensors file, as a lone process would write it. Plain tensors are the same on every rank."""
    if ranks.size == 1:
        return write_tensors({n: t.rows if isinstance(t, Shard) else t for n, t in tensors.items()}, path)
    specs = {}
    for name, tensor in tensors.items():
        own = tensor.rows if isinstance(tensor, Shard) else tensor
        shape = (tensor.total, *own.shape[1:]) if isinstance(tensor, Shard) else tuple(own.shape)
        specs[name] = TensorSpec(STORED_TYPES[own.dtype], shape, own.element_size())
    layout, unfinished = safetensors_layout(specs, {"format": "pt"}), draft_of(path)

    def write_share() -> None:
        if ranks.leads:
            unfinished.write_bytes(layout.header)
        for name, tensor in tensors.items():
            own, first = tensor[:2] if isinstance(tensor, Shard) else (tensor, 0)
            if own.numel() and (ranks.leads or isinstance(tensor, Shard)):
                values = own.detach().cpu().contiguous().numpy()
                write_at(unfinished, layout.offsets[name] + (first and first * values[0].nbytes), values.data)
        sync(unfinished)

    with ExitStack() as stack:
        ranks.on(0, lambda: stack.enter_context(replacing(path)))
        for rank in range(
            ranks.size
        ):  # in turn: a network file system need not merge writes that share a page
            ranks.on(rank, write_share)
        ranks.on(0, stack.close)


def save_decoder(model: Decoder, folder: Path, ranks: Ranks = ALONE) -> None:
    tables, tensors = model.tables(), dict[str, Tensor | Shard]()
    for name, tensor in model.state_dict().items():
        names = model.stored_names(name)
        pieces = Shard.of(tables[name], tensor).split(len(names)) if name in tables else [tensor]
        tensors.update(zip(names, pieces, strict=True))
    write_whole(tensors, folder / WEIGHTS, ranks)
    ranks.on(0, partial(describe_decoder, model, folder))
