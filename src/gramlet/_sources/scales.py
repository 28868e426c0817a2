"""The scales of FP8 tensors: which values each one covers, and whether it can be used."""

import math
from dataclasses import dataclass

import numpy as np

from gramlet._errors import GramletError
from gramlet._sources.config import Config, setting
from gramlet._sources.tensors import FLOATS, Tensor

# All of these multiply, the "inverse" included: it inverts the scale that was used to quantise.
SCALE_SUFFIXES = ("scale", "weight_scale", "weight_scale_inv")

Block = tuple[int, int]  # rows and columns that share one scale


@dataclass(frozen=True)
class Scale:
    tensor: Tensor
    block: Block
    single: float | None = None  # the value, where one serves the whole tensor

    def apply(self, rows: np.ndarray, start: int) -> None:
        """Multiply float32 `rows`, which begin at row `start` of their tensor, in place."""
        if self.single is not None:
            rows *= np.float32(self.single)
            return
        height, span = self.block
        covering = np.arange(start, start + len(rows)) // height
        scales = self.tensor.read(int(covering[0]), int(covering[-1]) + 1).astype(np.float32)
        scales = scales[covering - covering[0]]
        if (bad := np.argwhere(~(np.isfinite(scales) & (scales >= 0)))).size:
            value, row = scales[tuple(bad[0])], start + bad[0][0]
            raise GramletError(f"{self.tensor.name} has the unusable scale {value} for row {row}")
        for index, column in enumerate(range(0, rows.shape[1], span)):
            rows[:, column : column + span] *= scales[:, index, None]


def read_scale(weight: Tensor, scale: Tensor, config: Config, block: Block | None) -> Scale:
    """Check `scale` against `weight`. A family that fixes the `block` accepts no other."""
    if scale.dtype not in FLOATS and scale.dtype != "F8_E8M0":
        raise GramletError(f"{scale} is an unusable scale: it should be a float or F8_E8M0")
    rows, width = weight.shape
    if block is None and math.prod(scale.shape) == 1:
        value = float(scale.read(0, 1).astype(np.float32).item())
        if not 0 < value < math.inf:
            raise GramletError(f"{scale.name} is {value}, an unusable scale")
        return Scale(scale, (max(rows, 1), width), value)
    grid = (*scale.shape, 1) if len(scale.shape) == 1 else scale.shape
    for height, span in [block] if block else _plausible_blocks(weight, grid, config):
        if grid == (-(-rows // height), -(-width // span)):
            return Scale(scale, (height, span))
    wanted = f"one per {block[1]} values of a row" if block else "one per tensor, row, or block of known size"
    raise GramletError(f"{scale} is an unusable scale for {weight}: there should be {wanted}")


def _plausible_blocks(weight: Tensor, grid: tuple[int, ...], config: Config) -> list[Block]:
    """Whole rows, the config's block, or a power-of-two block that tiles exactly. Others are ambiguous."""
    blocks = [(1, weight.shape[1])]
    match setting(config, "quantization_config"):
        case {"weight_block_size": [int(height), int(span)]} if height > 0 and span > 0:
            blocks += [(height, span), (1, span)]
    if len(grid) == 2 and all(grid):
        (height, spare_rows), (span, spare_columns) = map(divmod, weight.shape, grid)
        if not spare_rows and not spare_columns and (height * span).bit_count() == 1:
            blocks.append((height, span))
    return blocks
