"""ggml's types as baselines, through the gguf package. It can read the K and IQ types, but not write them."""

from collections.abc import Sequence

import numpy as np

from gramlet._evaluation.baselines import Quantiser
from gramlet._sources.gguf.types import BLOCK_TYPES, WRITABLE, decode, encode
from gramlet._sources.matrix import Matrix

SERVED_TYPES = tuple(name for name in BLOCK_TYPES if name in WRITABLE)
TYPES = ("TQ1_0", "TQ2_0", *SERVED_TYPES)  # the first two are for ternary models, and so only on request
USUAL_TYPE = "Q4_0"  # what a user would otherwise take


def quantiser(name: str, width: int) -> Quantiser:
    """Rows are padded with zeros to whole blocks."""
    padding = -width % BLOCK_TYPES[name].block

    def apply(rows: np.ndarray) -> np.ndarray:
        return decode(encode(np.pad(rows, [(0, 0), (0, padding)]), name), name)[:, :width]

    return Quantiser(apply, BLOCK_TYPES[name].row_bytes(width + padding))


def misfit(name: str, matrices: Sequence[Matrix]) -> str | None:
    """Why ggml could not store these tables in a type."""
    block = BLOCK_TYPES[name].block
    for matrix in matrices:
        if matrix.width % block:
            return f"{name} has blocks of {block} values, and {matrix.name} has rows of {matrix.width}"
    return None
