"""The Triton kernel as a torch operator, `gramlet::lookup`, and what one table must hand it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramlet._codecs.coding import Coding
from gramlet._codecs.program import MAX_LEVELS, Program
from gramlet._errors import GramletError
from gramlet._kernels import gather

MAX_IDS = 2**31 - 1  # in one launch; the kernel numbers them in 32 bits


class Launch(NamedTuple):
    groups_per_thread: int
    warps: int


# A small batch waits on latency, and wants the shortest threads. A large one needs more reads in flight than
# a GPU has threads. `python -m benchmarks.kernels` times the alternatives.
SMALL_BATCH, LARGE_BATCH = Launch(1, 4), Launch(4, 4)
SMALL_BATCH_VALUES = 2**21  # about one group for each thread that an H100 holds at once


class Gatherer:
    """Serves `ids` from `tiers`, uint8 [rows, bytes] on `device` or in mapped, pinned host memory.

    For any other id, a `shard` gives zeros and a whole table gives NaN.
    """

    def __init__(
        self,
        coding: Coding,
        tiers: Sequence[Tensor],
        ids: range,
        shard: bool,
        device: torch.device,
    ) -> None:
        program, means = coding.code, coding.means
        if not isinstance(program, Program) or coding.slices > 1 or coding.exact:
            raise GramletError("a GPU does not read format version 2")
        self._tiers = tiers  # the directory holds only their addresses
        with torch.inference_mode(False):  # or else they could not be reset outside it
            slots = gather.COUNT_SLOTS.value, gather.SLOT_WORDS.value
            self._counts = torch.zeros(slots, dtype=torch.int64, device=device)
        directory = [
            *(tensor.data_ptr() for tensor in (tiers[0], tiers[-1], self._counts)),
            *(ids.start, ids.stop, 0 if shard else gather.NAN_GAIN.value),
            *program.weights + (0,) * (MAX_LEVELS - program.levels),
            *means.starts,
        ]
        self._directory = torch.tensor(directory, dtype=torch.int64, device=device)
        self._alphabet = torch.tensor(program.alphabet, dtype=torch.float32, device=device)
        self._means = torch.tensor(means.vectors, dtype=torch.float32, device=device)
        runs = len(means.starts) if means.vectors.any() else 0
        trellis = program.bits, program.window_bits, program.multiplier, program.increment
        self._format = [means.vectors.shape[1], *trellis, program.levels, runs]  # in the kernel's order

    def lookup(self, out: Tensor, ids: Tensor, levels: Tensor | None, level: int, refining: bool) -> None:
        """Reads each row to its entry in `levels`, or else to `level`, which bounds those. Checks nothing."""
        table = self._directory, self._alphabet, self._means, self._format
        torch.ops.gramlet.lookup.default(out, ids, levels, *table, level, refining)

    def counts(self, reset: bool) -> list[int]:
        """Lookups, deeper reads and deeper levels. This waits for the current stream."""
        totals = self._counts.sum(dim=0)[:3].tolist()
        if reset:
            self._counts.zero_()
        return totals


def _launch(
    out: Tensor,
    ids: Tensor,
    levels: Tensor | None,
    directory: Tensor,
    alphabet: Tensor,
    means: Tensor,
    format: list[int],
    level: int,
    refining: bool,
) -> None:
    count, width = ids.numel(), format[0]
    if count == 0:
        return
    if ids.is_contiguous():
        walk = 1, 1, 0  # columns, and the two strides. Triton compiles one column to no division at all
    else:
        ids = ids.reshape(-1, ids.shape[-1])  # a view, unless it would take three strides
        walk = ids.shape[1], ids.stride(0), ids.stride(1)
    if levels is not None:
        levels = levels.contiguous()
    launch = SMALL_BATCH if count * width <= SMALL_BATCH_VALUES else LARGE_BATCH
    block = 32 * launch.warps * launch.groups_per_thread
    groups = count * -(-width // gather.GROUP.value)
    arguments = out, ids, levels, count, *walk, directory, alphabet, means, *format, level, refining, block
    with torch.cuda.device(
        out.get_device()
    ):  # Triton launches on the current device; a CPU's -1 does nothing
        gather.gather_rows[(-(-groups // block),)](*arguments, num_warps=launch.warps)


def _trace(*arguments: Any) -> None:
    """The operator makes no tensor, so a compiler has nothing to infer."""


# Unlike `torch.library.custom_op`, this puts no Python between the dispatcher and the launch.
_library = torch.library.Library("gramlet", "FRAGMENT")
_library.define(
    "lookup(Tensor(a!) out, Tensor ids, Tensor? levels, Tensor directory, Tensor alphabet, Tensor means, "
    "int[] format, int level, bool refining) -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_library.impl("lookup", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("gramlet::lookup", _trace, lib=_library)
