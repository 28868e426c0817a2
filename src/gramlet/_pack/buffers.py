"""Check the ids and the output of a lookup, NumPy or torch, and give the kernel their addresses.

This runs for every generated token, so the common case does a few attribute reads and no conversions.
"""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from gramlet._errors import GramletError
from gramlet._kernels.cpu import BFLOAT16, FLOAT16, FLOAT32
from gramlet._pack.manifest import TableEntry
from gramlet._util.dtypes import dtype_of

NUMPY_OUTPUTS = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16}  # and bfloat16


@cache
def _torch_types() -> tuple[dict[Any, bool], dict[Any, int]]:
    torch = sys.modules["torch"]
    outputs = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
    return {torch.int64: True, torch.int32: False}, outputs


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def checked_ids(ids: Any, what: str = "row ids") -> tuple[Any, int, int, bool]:
    """Returns contiguous ids (which the caller must keep alive), their address and count, and `is_int64`."""
    if is_tensor(ids):
        if not ids.is_cpu:
            raise GramletError(f"the table is on the CPU, but the {what} are on {ids.device}")
        wide = _torch_types()[0].get(ids.dtype)
        if wide is None:
            if ids.is_floating_point() or ids.is_complex() or ids.dtype is sys.modules["torch"].bool:
                raise GramletError(f"{what} must be integers, not {ids.dtype}")
            ids, wide = ids.long(), True
        ids = ids.contiguous()
        return ids, ids.data_ptr(), ids.numel(), wide
    ids = np.asarray(ids)
    if ids.dtype.kind not in "iu" and ids.size:
        raise GramletError(f"{what} must be integers of at most 64 bits, not {ids.dtype}")
    wide = ids.dtype != np.int32
    if not (ids.flags.c_contiguous and ids.flags.aligned) or (wide and ids.dtype != np.int64):
        ids = np.array(ids, np.int64 if wide else np.int32, order="C")
    return ids, ids.ctypes.data, ids.size, wide


def checked_offsets(offsets: Any, count: int) -> np.ndarray:
    """Check the offsets at which the bags start. The last one is `count`, the number of ids."""
    offsets = np.asarray(checked_ids(offsets, "offsets")[0], np.int64)
    if offsets.ndim != 1 or not offsets.size:
        raise GramletError(f"offsets must have the shape [bags + 1], not {list(offsets.shape)}")
    if offsets[0] != 0 or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        shown = np.array2string(offsets, threshold=8, separator=", ")
        raise GramletError(f"offsets must rise from 0 to the number of ids, {count:,}; they are {shown}")
    return offsets


def checked_weights(weights: Any, count: int) -> np.ndarray:
    if is_tensor(weights):
        if not weights.is_cpu or weights.dtype is not sys.modules["torch"].float32:
            raise GramletError(f"weights must be float32 on the CPU, not {weights.dtype} on {weights.device}")
        weights = weights.detach().numpy()
    weights = np.asarray(weights)
    if weights.dtype != np.float32 or weights.shape != (count,):
        raise GramletError(
            f"weights must be float32 [{count}], one for each id, not {weights.dtype} {list(weights.shape)}"
        )
    return np.require(weights, requirements=["C", "A"])


def new_rows(like: Any, shape: tuple[int, ...]) -> Any:
    if is_tensor(like):
        return like.new_empty(shape, dtype=sys.modules["torch"].float32)
    return np.empty(shape, np.float32)


def checked_output(out: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    """The kernel's code for the type of `out`, and its address."""
    if is_tensor(out):
        output = _torch_types()[1].get(out.dtype)
        if output is not None and out.shape == shape and out.is_cpu and out.is_contiguous():
            if out.requires_grad:
                raise GramletError("out must not require gradients")
            return output, out.data_ptr()
    elif isinstance(out, np.ndarray) and out.shape == shape and out.flags.carray:
        output = NUMPY_OUTPUTS.get(out.dtype)
        if output is not None or out.dtype == dtype_of("BF16"):
            return BFLOAT16 if output is None else output, out.ctypes.data
    given = f"{out.dtype} {list(out.shape)}" if hasattr(out, "dtype") else type(out).__name__
    raise GramletError(
        "out must be a contiguous, writable CPU array of float32, float16 or bfloat16 "
        f"and shape {list(shape)}; it is {given}"
    )


def require_level(level: int | None, entries: Iterable[TableEntry]) -> None:
    for entry in entries:
        if level and level > entry.levels:
            raise bad_level(level, entry)


def bad_level(level: object, entry: TableEntry) -> GramletError:
    return GramletError(f"level {level} is out of range: {entry.name} has levels 1 to {entry.levels}")
