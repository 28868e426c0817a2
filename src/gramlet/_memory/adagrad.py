"""How a table learns: Adagrad with one accumulator for each row."""

import math

import torch
from torch import Tensor


def adagrad_step(table: Tensor, gradient: Tensor, squares: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """The ids of the rows in a sparse gradient, and those rows after a step.

    `squares`, [rows], grows in place. A row's first update has the RMS `rate`.
    """
    gradient = gradient.coalesce()  # one entry per distinct row
    ids, values = gradient.indices()[0], gradient.values()
    squares[ids] += rms_by_row(values).square()
    rates = rate * (squares[ids] + 1e-30).rsqrt()
    return ids, table.index_select(0, ids).addcmul_(values, rates[:, None], value=-1)


def rms_by_row(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1) / math.sqrt(rows.shape[1])
