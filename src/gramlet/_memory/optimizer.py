"""The optimizer for tables: RMSprop with one accumulator per row."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gramlet._errors import GramletError
from gramlet._memory.module import MemoryModule

DECAY = 0.99  # applied to a row's accumulator each time that row is updated
TINY = 1e-30
MIXERS = 0x2545F491, 0x61C88647, 0x1B873593  # odd, and with no pattern in their bits


class RowOptimizer(torch.optim.AdamW):
    """An optimizer that updates only the rows that a batch read, each at its own rate.

    Its state takes 4 bytes per row, whereas Adam's takes twice the size of the table. The RMS of a row's
    first update equals the learning rate, so rare n-grams are learned too. Gradients can be dense or sparse,
    and tables get no weight decay. A bfloat16 table is rounded stochastically, so that small updates are not
    lost.

    Args:
        params: A model that has a memory, or a list of tables. A model's other parameters are trained with
            AdamW.
        lr: The learning rate.
        table_lr: The learning rate of the tables. If `params` is a model, the default is 10 times `lr`, or 3
            times `lr` for an Engram adapter. Otherwise, the default is `lr`.
        row_rms: If given, each row is scaled to this RMS after each of its updates.
        options: Further arguments for AdamW.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | nn.Module,
        lr: float,
        *,
        table_lr: float | None = None,
        row_rms: float | None = None,
        **options: Any,
    ) -> None:
        rows: dict[str, Any] = {"rows": True, "row_rms": row_rms, "weight_decay": 0.0}
        if isinstance(params, nn.Module):
            if not (memories := [module for module in params.modules() if isinstance(module, MemoryModule)]):
                raise GramletError(
                    f"this {type(params).__name__} has no memory from gramlet. Train it with "
                    "torch.optim.AdamW, or pass RowOptimizer a list of the model's own tables"
                )
            groups: list[dict[str, Any]] = [
                {"params": [w for t in own.tables_by_name().values() for w in t.parameters()], **rows}
                | {"lr": table_lr or lr * own.table_rate}
                for own in memories
            ]
            tables = {table for group in groups for table in group["params"]}
            groups.insert(
                0, {"params": [w for w in params.parameters() if w.requires_grad and w not in tables]}
            )
        else:
            groups = [{"params": list(params), **rows, "lr": table_lr or lr}]
        super().__init__(groups, lr, **options)

    def _tables(self) -> list[tuple[Tensor, dict[str, Any]]]:
        groups = (group for group in self.param_groups if group.get("rows"))
        return [(table, group) for group in groups for table in group["params"] if table.requires_grad]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # this casts every state to its parameter's type
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for table, key in zip(group["params"], saved["params"], strict=True):
                if "squares" in self.state.get(table, ()):
                    self.state[table]["squares"] = state_dict["state"][key]["squares"].to(
                        table.device, copy=True
                    )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {table: table.grad for table, _ in self._tables()}
        is_idle = all(weight.grad is None for group in self.param_groups for weight in group["params"])
        if self.param_groups[1:] and not is_idle and any(grad is None for grad in gradients.values()):
            raise GramletError(
                "a table of the memory got no gradient: call `add` at each of its blocks and sites"
            )
        for table, group in self._tables():
            if table.grad is not None:
                self._update(table, group)
                table.grad = None  # or AdamW would apply it too
        super().step()
        for table, gradient in gradients.items():
            table.grad = gradient
        return loss

    @torch.no_grad()
    def _update(self, table: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[table]):  # Adam looks for a step in every state that it loads
            state.update(squares=torch.zeros(len(table), device=table.device), step=torch.zeros(()))
        state["step"] += 1
        if table.grad.is_sparse:
            coalesced = table.grad.coalesce()
            ids, gradient = coalesced.indices()[0], coalesced.values()
            rows: Any = ids
        else:  # to find the rows that were read, the host would have to wait for a GPU
            ids, gradient, rows = torch.arange(len(table), device=table.device), table.grad, slice(None)
        updated, state["squares"][rows] = updated_rows(
            table[rows], state["squares"][rows], gradient, float(group["lr"]), group["row_rms"]
        )
        table[rows] = rounded(updated, table.dtype, ids, int(state["step"]))


def updated_rows(
    rows: Tensor, squares: Tensor, gradient: Tensor, rate: float, row_rms: float | None
) -> tuple[Tensor, Tensor]:
    """The new rows, in float32, and their accumulators. A row with a gradient of zero keeps both."""
    new_squares = _mean_squares(gradient := gradient.float())
    squares = torch.where(new_squares > 0, squares * DECAY + new_squares, squares)
    updated = torch.addcmul(rows.float(), gradient, (rate * (squares + TINY).rsqrt())[:, None], value=-1)
    return (
        scaled_to(row_rms, updated).where(new_squares[:, None] > 0, rows) if row_rms else updated
    ), squares


def scaled_to(rms: float, rows: Tensor) -> Tensor:
    return rows * (rms * (_mean_squares(rows) + TINY).rsqrt())[:, None]


def rounded(rows: Tensor, dtype: torch.dtype, ids: Tensor, step: int) -> Tensor:
    """Round to bfloat16 stochastically, so that the mean is exact.

    The noise is a hash of the row, the column and the step, so it is the same on any number of ranks.
    """
    if dtype != torch.bfloat16:
        return rows.to(dtype)
    by_row = (ids + step % 2**31 * MIXERS[0]).int() * MIXERS[1]
    by_row = (by_row ^ (by_row >> 15)) * MIXERS[2]
    by_column = torch.arange(1, 2 * rows.shape[1], 2, dtype=torch.int32, device=rows.device) * MIXERS[1]
    noise = ((by_row[:, None] * by_column) >> 16) & 0xFFFF
    return ((rows.view(torch.int32) + noise) >> 16).short().view(torch.bfloat16)


def _mean_squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).square() / rows.shape[1]
