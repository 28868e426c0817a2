"""A reader sees the error e in a row as e H eᵀ. This is H."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gramlet._errors import GramletError


@dataclass(frozen=True, eq=False)
class Metric:
    kind: Literal["weights", "text"]
    starts: tuple[int, ...]  # the first row of each run that is read alike
    matrices: np.ndarray  # [runs, slices, width, width], each with a mean eigenvalue of 1

    def energy(self, ids: np.ndarray, rows: np.ndarray) -> float:
        """Σ x H xᵀ over the `rows` of the rising `ids`."""
        total, slices = 0.0, self.matrices.shape[1]
        for matrices, own in zip(
            self.matrices, np.split(rows, np.searchsorted(ids, self.starts[1:])), strict=True
        ):
            for matrix, columns in zip(matrices, np.hsplit(own.astype(np.float64), slices), strict=True):
                total += np.vdot(columns @ matrix, columns)
        return total


def normalised(matrices: np.ndarray, table: str, origin: str) -> np.ndarray:
    """`origin` says what the matrices were taken from."""
    width = matrices.shape[-1]
    if not np.isfinite(matrices).all():
        raise GramletError(f"the metric of {table} is not finite: {origin} gave NaN or infinity")
    sizes = np.trace(matrices, axis1=-2, axis2=-1)[..., None, None] / width
    if not sizes.all():
        raise GramletError(f"the metric of {table} is singular: by {origin}, some of its rows are never read")
    # A layer norm takes away one direction.
    if (rank := int(np.linalg.matrix_rank(matrices, hermitian=True, rtol=1e-9).min())) < width - 1:
        warnings.warn(
            f"the metric of {table} is singular: by {origin}, only {rank} of {width} directions are read. "
            "The others get few bits or none, so the pack suits this model alone",
            stacklevel=2,
        )
    return matrices / sizes
