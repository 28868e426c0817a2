"""The Triton kernels as torch operators, and the data that they need from a table."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gramlet._codecs.basis import Basis
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import MAX_LEVELS, Means, Program
from gramlet._kernels import gather, gather_basis
from gramlet._kernels.pieces import cut_into_pieces

MAX_IDS = 2**31 - 1  # in one launch; the kernels number them in 32 bits


class Launch(NamedTuple):
    groups_per_thread: int
    warps: int


# A small batch waits on latency, and wants the shortest threads. A large one needs more reads in flight than
# a GPU has threads. `python -m benchmarks.kernels` times the alternatives.
SMALL_BATCH, LARGE_BATCH = Launch(1, 4), Launch(4, 4)
SMALL_BATCH_VALUES = 2**21  # about one group for each thread that an H100 holds at once


class Tile(NamedTuple):
    rows: int
    columns: int  # at most
    warps: int


# With a basis, a small batch is spread over many programs, although each then decodes its rows again. In a
# large batch, many rows share each read of a matrix.
SMALL_TILE, LARGE_TILE = Tile(32, 64, 4), Tile(32, 256, 4)
FEWEST_COLUMNS = 32  # 8 for each of four warps
SMALL_TILE_VALUES = 2**20  # about four small tiles for each multiprocessor of an H100


class Gatherer:
    """Serves `ids` from `tiers`, which are uint8 [rows, bytes] on `device` or in pinned host memory.

    For any other id, a `shard` gives zeros and a complete table gives NaN.
    """

    def __init__(
        self,
        coding: Coding,
        tiers: Sequence[Tensor],
        ids: range,
        shard: bool,
        device: torch.device,
    ) -> None:
        code, means, exact = coding.code, coding.means, coding.exact
        self._tiers = tiers  # the directory holds only their addresses
        with torch.inference_mode(False):  # otherwise the counts could not be reset outside inference mode
            slots = gather.COUNT_SLOTS.value, gather.SLOT_WORDS.value
            self._counts = torch.zeros(slots, dtype=torch.int64, device=device)
        self._in_basis = isinstance(code, Basis)
        own = _basis_layout(code, means) if isinstance(code, Basis) else _plain_layout(code, means)
        exact_ids = exact.ids.tolist() if exact else []
        directory = [
            *(tensor.data_ptr() for tensor in (tiers[0], tiers[-1], self._counts)),
            *(ids.start, ids.stop, 0 if shard else gather.NAN_GAIN.value),
            *own.weights + (0,) * (MAX_LEVELS - len(own.weights)),
            *(*own.starts, *exact_ids, *own.matrices),
        ]
        shape = coding.width // coding.slices, coding.slices, code.levels, len(own.starts), len(exact_ids)
        self._format = [*shape, *own.format]
        # These are flat, because `torch.compile` could take a short axis for the batch size.
        self._tensors = (
            torch.tensor(directory, dtype=torch.int64, device=device),
            *(torch.tensor(array.ravel(), device=device) for array in own.arrays),
            torch.tensor(own.means.ravel(), dtype=torch.float32, device=device),
            _narrowest(exact.rows.ravel()).to(device) if exact else None,
        )

    def lookup(self, out: Tensor, ids: Tensor, levels: Tensor | None, level: int, refining: bool) -> None:
        """Read each row up to its entry in `levels`, and at most to `level`. Nothing is checked."""
        operator = torch.ops.gramlet.lookup_in_basis if self._in_basis else torch.ops.gramlet.lookup
        operator.default(out, ids, levels, *self._tensors, self._format, level, refining)

    def counts(self, reset: bool) -> list[int]:
        """Lookups, deeper reads and deeper levels. This waits for the current stream."""
        totals = self._counts.sum(dim=0)[:3].tolist()
        if reset:
            self._counts.zero_()
        return totals


class _Layout(NamedTuple):
    """What differs between the two kernels, in the order of their arguments."""

    arrays: Sequence[np.ndarray]
    means: np.ndarray  # [runs, width]
    format: tuple[int, ...]
    starts: Sequence[int]  # the first row of each run
    weights: tuple[int, ...] = ()  # one per level of a plain ladder
    matrices: Sequence[int] = ()  # for each run, the basis's own run that holds it


def _plain_layout(program: Program, means: Means) -> _Layout:
    trellis = program.bits, program.window_bits, program.multiplier, program.increment
    starts = means.starts if means.vectors.any() else ()
    return _Layout([np.array(program.alphabet, np.float32)], means.vectors, trellis, starts, program.weights)


def _basis_layout(basis: Basis, means: Means) -> _Layout:
    """A run ends wherever the mean or the matrix changes."""
    starts = np.union1d(means.starts, basis.starts)
    matrices = np.searchsorted(basis.starts, starts, side="right") - 1
    format = basis.allocation.code_bytes, math.prod(basis.entries.shape[:2])
    return _Layout(cut_into_pieces(basis), means.of(starts), format, starts.tolist(), (), matrices.tolist())


def _narrowest(rows: np.ndarray) -> Tensor:
    """Convert to the narrowest type that holds every value exactly, as a pack does."""
    wide = torch.tensor(rows, device="cpu")
    narrow = (wide.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((values for values in narrow if torch.equal(values.float(), wide)), wide)


def _request(ids: Tensor, levels: Tensor | None) -> tuple[Any, ...]:
    """What both kernels take after `out`."""
    if ids.is_contiguous():
        walk = 1, 1, 0  # columns, and the two strides. Triton compiles one column to no division at all
    else:
        ids = ids.reshape(-1, ids.shape[-1])  # a view, unless it would take three strides
        walk = ids.shape[1], ids.stride(0), ids.stride(1)
    return ids, None if levels is None else levels.contiguous(), ids.numel(), *walk


def _lookup(out: Tensor, ids: Tensor, levels: Tensor | None, *arguments: Any) -> None:
    *tensors, format, level, refining = arguments
    count, (width, slices) = ids.numel(), format[:2]
    if count == 0:
        return
    launch = SMALL_BATCH if out.numel() <= SMALL_BATCH_VALUES else LARGE_BATCH
    block = 32 * launch.warps * launch.groups_per_thread
    groups = count * slices * -(-width // gather.GROUP.value)
    with torch.cuda.device(out.get_device()):  # Triton launches on the current one; a CPU's -1 does nothing
        gather.gather_rows[(-(-groups // block),)](
            out, *_request(ids, levels), *tensors, *format, level, refining, block, num_warps=launch.warps
        )


def _lookup_in_basis(out: Tensor, ids: Tensor, levels: Tensor | None, *arguments: Any) -> None:
    *tensors, format, level, refining = arguments
    count, (width, slices, _, runs) = ids.numel(), format[:4]
    if count == 0:
        return
    # A run is a hash head, and heads are the last axis of the ids. A wrong guess costs only time.
    heads = ids.shape[-1] if ids.ndim > 1 and runs > 1 else min(runs, count)
    tile = SMALL_TILE if out.numel() <= SMALL_TILE_VALUES else LARGE_TILE
    columns = min(tile.columns, max(FEWEST_COLUMNS, 1 << (width - 1).bit_length()))
    programs = -(-count // (heads * tile.rows)) * heads * slices * -(-width // columns)
    with torch.cuda.device(out.get_device()):
        gather_basis.gather_rows_in_basis[(programs,)](
            *(out, *_request(ids, levels), heads, *tensors, *format, level, refining, tile.rows, columns),
            num_warps=tile.warps,
            num_stages=1,  # a piece has too few steps to fill a pipeline
            maxnreg=255,  # by default, the assembler spills a few registers to stay at 128
            enable_fp_fusion=False,  # the format rounds every product before it is added
        )


def _trace(*arguments: Any) -> None:
    """The operators make no tensor, so a compiler has nothing to infer."""


def _define(name: str, launch: Callable[..., None], own_tensors: str) -> None:
    _library.define(
        f"{name}(Tensor(a!) out, Tensor ids, Tensor? levels, Tensor directory, {own_tensors}, "
        "Tensor means, Tensor? exact, int[] format, int level, bool refining) -> ()",
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    _library.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gramlet::{name}", _trace, lib=_library)


# Unlike `torch.library.custom_op`, this puts no Python between the dispatcher and the launch.
_library = torch.library.Library("gramlet", "FRAGMENT")
_define("lookup", _lookup, "Tensor alphabet")
_define("lookup_in_basis", _lookup_in_basis, "Tensor pieces, Tensor alphabets, Tensor entries, Tensor scales")
