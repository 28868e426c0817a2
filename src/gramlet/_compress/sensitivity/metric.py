"""The metric H, such that an error e in a row costs the model e H eᵀ."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gramlet._errors import GramletError

TEXT_DAMPING = 0.5  # times the median eigenvalue, because a few directions can dominate the mean


@dataclass(frozen=True, eq=False)
class Metric:
    kind: Literal["weights", "text"]
    starts: tuple[int, ...]  # the first row of each run of rows that share a matrix
    matrices: np.ndarray  # [runs, slices, width, width], each with a mean eigenvalue of 1

    def for_fitting(self, run: int, index: int) -> np.ndarray:
        """The matrix to fit to. One from text is damped, since a short text underrates weak directions."""
        matrix = self.matrices[run, index]
        if self.kind == "weights":
            return matrix
        return matrix + np.eye(len(matrix)) * TEXT_DAMPING * np.median(np.linalg.eigvalsh(matrix))

    def energy(self, ids: np.ndarray, rows: np.ndarray) -> float:
        """Σ x H xᵀ over `rows`, whose `ids` are ascending."""
        total, slices = 0.0, self.matrices.shape[1]
        for matrices, own in zip(
            self.matrices, np.split(rows, np.searchsorted(ids, self.starts[1:])), strict=True
        ):
            for matrix, columns in zip(matrices, np.hsplit(own.astype(np.float64), slices), strict=True):
                total += np.vdot(columns @ matrix, columns)
        return total


def normalized(matrices: np.ndarray, table: str, origin: str) -> np.ndarray:
    """Scale each matrix to a mean eigenvalue of 1. `origin` names their source, for error messages."""
    width = matrices.shape[-1]
    if not np.isfinite(matrices).all():
        raise GramletError(f"cannot fit {table} to its model: {origin} gave NaN or infinity")
    sizes = np.trace(matrices, axis1=-2, axis2=-1)[..., None, None] / width
    if not sizes.all():
        raise GramletError(
            f"cannot fit {table} to its model: according to {origin}, some of its rows are never read"
        )
    return matrices / sizes
