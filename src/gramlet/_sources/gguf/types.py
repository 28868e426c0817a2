"""ggml's tensor types: their sizes, what their rounding costs, and conversion from and to float32."""

import math
from typing import NamedTuple

import numpy as np


class GgmlType(NamedTuple):
    id: int
    block: int  # values that are quantized together; a row's width is a multiple of this
    block_bytes: int
    # Σ‖x − x̂‖² / Σ‖x‖² of ggml's own quantizer on Gaussian rows, from `make bench`; None if not for weights.
    error: float | None = None

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block

    def row_bytes(self, width: int) -> int:
        return width // self.block * self.block_bytes


GGML_TYPES = {
    "Q1_0": GgmlType(41, 128, 18, 0.36),
    "IQ1_S": GgmlType(19, 256, 50, 0.24),
    "TQ1_0": GgmlType(34, 256, 54, 0.65),
    "IQ1_M": GgmlType(29, 256, 56, 0.34),
    "TQ2_0": GgmlType(35, 256, 66, 0.65),
    "IQ2_XXS": GgmlType(16, 256, 66, 0.12),
    "Q2_0": GgmlType(42, 64, 18, 0.51),
    "IQ2_XS": GgmlType(17, 256, 74, 0.090),
    "IQ2_S": GgmlType(22, 256, 82, 0.070),
    "Q2_K": GgmlType(10, 256, 84, 0.088),
    "IQ3_XXS": GgmlType(18, 256, 98, 0.046),
    "IQ3_S": GgmlType(21, 256, 110, 0.028),
    "Q3_K": GgmlType(11, 256, 110, 0.023),
    "MXFP4": GgmlType(39, 32, 17, 0.013),
    "IQ4_XS": GgmlType(23, 256, 136, 0.0059),
    "NVFP4": GgmlType(40, 64, 36, 0.0091),
    "Q4_0": GgmlType(2, 32, 18, 0.0074),
    "IQ4_NL": GgmlType(20, 32, 18, 0.0058),
    "Q4_K": GgmlType(12, 256, 144, 0.0051),
    "Q4_1": GgmlType(3, 32, 20, 0.0061),
    "Q5_0": GgmlType(6, 32, 22, 0.0018),
    "Q5_K": GgmlType(13, 256, 176, 0.0013),
    "Q5_1": GgmlType(7, 32, 24, 0.0014),
    "Q6_K": GgmlType(14, 256, 210, 0.00031),
    "F8_E4M3": GgmlType(43, 1, 1, 0.00071),
    "Q8_0": GgmlType(8, 32, 34, 0.000029),
    "BF16": GgmlType(30, 1, 2, 0.0),
    "F16": GgmlType(1, 1, 2, 0.0),
    "F32": GgmlType(0, 1, 4, 0.0),
    "F64": GgmlType(28, 1, 8),
    "I8": GgmlType(24, 1, 1),
    "I16": GgmlType(25, 1, 2),
    "I32": GgmlType(26, 1, 4),
    "I64": GgmlType(27, 1, 8),
}
BLOCK_TYPES = {name: kind for name, kind in GGML_TYPES.items() if kind.block > 1}
# The types that the gguf package can write, and that llama.cpp's GET_ROWS reads.
WRITABLE = ("MXFP4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "BF16", "F16", "F32")
# These types are newer than the gguf package. A block is a float16 gain and then indices into these points,
# low bits first.
POINTS = {"Q1_0": np.array([-1, 1], np.float32), "Q2_0": np.array([-1, 0, 1, 2], np.float32)}


def decode(blocks: np.ndarray, dtype: str) -> np.ndarray:
    """uint8 [rows, row bytes] to float32 [rows, width]."""
    import gguf

    kind = GGML_TYPES[dtype]
    if dtype not in POINTS:
        return gguf.dequantize(_joined(blocks), gguf.GGMLQuantizationType(kind.id)).reshape(len(blocks), -1)
    points, flat = POINTS[dtype], blocks.reshape(-1, kind.block_bytes)
    shifts = np.arange(0, 8, len(points).bit_length() - 1, dtype=np.uint8)
    indices = flat[:, 2:, None] >> shifts & len(points) - 1
    return (points[indices] * flat[:, :2].view("<f2")[:, :, None]).reshape(len(blocks), -1)


def encode(rows: np.ndarray, dtype: str) -> np.ndarray:
    """float32 [rows, width] to uint8 [rows, row bytes], for a WRITABLE type."""
    import gguf

    blocks = gguf.quantize(_joined(rows), gguf.GGMLQuantizationType(GGML_TYPES[dtype].id))
    return blocks.view(np.uint8).reshape(len(rows), -1)


def rounded(rows: np.ndarray, dtype: str) -> np.ndarray:
    """Round float32 rows to a WRITABLE type and back. Incomplete blocks are padded with zeros."""
    width = rows.shape[1]
    padded = np.pad(rows, [(0, 0), (0, -width % GGML_TYPES[dtype].block)])
    return decode(encode(padded, dtype), dtype)[:, :width]


def _joined(rows: np.ndarray) -> np.ndarray:
    """Join rows into longer ones, which is 3 to 4 times faster: gguf converts only 16 rows per call."""
    return rows.reshape(math.gcd(len(rows), 256), -1)
