"""The tables' optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gramlet._memory.adagrad import adagrad_step, rms_by_row


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator per row, for tables with sparse gradients.

    A step costs the same however large the table, and the state is 8 bytes per row where Adam's is twice
    the table. A row's first update has the RMS `lr`, so an n-gram seen a few times is still learned.
    With `row_rms`, every row is scaled to that RMS at the start and after each of its updates.
    """

    def __init__(self, tables: Iterable[Tensor], lr: float, row_rms: float | None = None) -> None:
        super().__init__([{"params": list(tables)}], {"lr": lr})
        self._row_rms = row_rms
        for table in self.param_groups[0]["params"]:
            self.state[table]["squares"] = table.new_zeros(len(table))
            self.state[table]["updates"] = table.new_zeros(len(table))  # for the diagnostics; stops at 2^24
        self.even_out_tables()

    def even_out_tables(self) -> None:
        for table in self.param_groups[0]["params"]:
            self._even_out(table.detach())

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for table in self.param_groups[0]["params"]:
            if table.grad is None:
                continue
            state = self.state[table]
            ids, rows = adagrad_step(table, table.grad, state["squares"], self.param_groups[0]["lr"])
            state["updates"][ids] += 1
            table.index_copy_(0, ids, self._even_out(rows))

    def _even_out(self, rows: Tensor) -> Tensor:
        return rows.mul_(self._row_rms / rms_by_row(rows)[:, None]) if self._row_rms else rows
