"""LongCat's n-gram embedding, with the parameter names of its checkpoints. It has no gate."""

import torch
from torch import Tensor, nn

from gramlet._checkpoints import longcat
from gramlet._checkpoints.config import Config, integer, setting
from gramlet._errors import GramletError
from gramlet._memory.gated import cut_after_eos
from gramlet._memory.ple import end_token
from gramlet._memory.tables import NewTable, refiner_of, trainable_table
from gramlet._memory.timeline import Timeline

# These average the token embedding with the projected rows. Other variants scale it differently.
AVERAGING_ARCHITECTURES = ("LongcatFlashNgramForCausalLM", "GramletForCausalLM")


class LongCatMemory(nn.Module):
    """One table per order and head, each indexed by the n-gram read as a number in base `vocab_size`."""

    table_rows: Tensor
    place_values: Tensor

    def __init__(self, config: Config, new_table: NewTable = trainable_table) -> None:
        super().__init__()
        architectures = setting(config, "architectures", [])
        if not any(name in AVERAGING_ARCHITECTURES for name in architectures):
            raise GramletError(
                f"unknown LongCat variant {architectures}: variants scale the token embedding differently, "
                f"and gramlet knows {' and '.join(AVERAGING_ARCHITECTURES)}"
            )
        sizes = longcat.table_rows(config)
        vocabulary, hidden = integer(config, "vocab_size"), integer(config, "hidden_size")
        order, heads = integer(config, "emb_neighbor_num"), integer(config, "emb_split_num")
        if order * vocabulary * max(sizes) >= 2**63:
            raise GramletError(
                f"tables of {max(sizes):,} rows overflow the 64-bit hash of {vocabulary:,} tokens"
            )
        self.eos = end_token(config)
        width = integer(config, "ngram_row_width", hidden // len(sizes))  # small models need wider rows
        self.embedders = nn.ModuleList(new_table(rows, width) for rows in sizes)
        self.post_projs = nn.ModuleList(nn.Linear(width, hidden, bias=False) for _ in sizes)
        place_values = [  # [tables, largest order], 0 beyond a table's own order
            [pow(vocabulary, age, rows) if age < index // heads + 2 else 0 for age in range(order)]
            for index, rows in enumerate(sizes)
        ]
        self.register_buffer("table_rows", torch.tensor(sizes), persistent=False)
        self.register_buffer("place_values", torch.tensor(place_values), persistent=False)

    def row_ids(self, timeline: Timeline) -> Tensor:
        """[batch, new, tables]: one row of each table."""
        window = cut_after_eos(timeline.window(self.place_values.shape[1]), self.eos, filler=0)
        return (window[..., None, :] * self.place_values).sum(dim=-1) % self.table_rows

    def rows(self, row_ids: Tensor) -> list[Tensor]:
        """[..., tables] -> one [..., width] per table."""
        found = []
        for table, ids in zip(self.embedders, row_ids.unbind(dim=-1), strict=True):
            rows, refiner = table(ids), refiner_of(table)
            found.append(refiner.refine(ids, rows, None, None) if refiner else rows)
        return found

    def fuse(self, embedded: Tensor, rows: list[Tensor]) -> Tensor:
        """The mean of the token embedding and every table's projected row, [..., hidden]."""
        projected = (project(row) for project, row in zip(self.post_projs, rows, strict=True))
        return sum(projected, start=embedded) / (1 + len(rows))

    def forward(self, embedded: Tensor, timeline: Timeline) -> Tensor:
        return self.fuse(embedded, self.rows(self.row_ids(timeline)))
