"""An output head that never holds its matrix, not even for a backward pass."""

import torch
from torch import Tensor, nn

from gramlet._memory.tables import Table, TableEmbedding
from gramlet._models.modules import StandIn
from gramlet._pack import table as packed
from gramlet._pack.projection import decoded_chunks, project


class TableHead(StandIn):
    """A few tokens multiply the codes; more decode the rows in chunks."""

    def __init__(self, table: Table, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.rows, self.bias = TableEmbedding(table), bias
        self.in_features, self.out_features = table.width, table.rows

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        if isinstance(table := self.rows.table, packed.Table):
            logits = project(hidden, table._key, self.rows.level, table.rows, False)
        else:
            chunks = decoded_chunks(table.lookup, table.rows, table.width, self.rows.table_device, hidden)
            logits = torch.cat([nn.functional.linear(hidden, rows) for _, rows in chunks], dim=-1)
        return logits if self.bias is None else logits + self.bias.to(logits.dtype)
