"""A table turns row ids into rows."""

from pathlib import Path
from typing import Any

import numpy as np

from gramlet._errors import GramletError, RowIdError
from gramlet._kernels import cpu
from gramlet._kernels._native import ReadFault
from gramlet._pack import parts
from gramlet._pack.buffers import checked_ids, checked_output, new_rows
from gramlet._pack.manifest import TableEntry
from gramlet._pack.placement import Placements, resolve


class Table:
    """One table of a pack, from `gramlet.open(path)[name]`. Its rows never change, and threads may share it.

    Attributes:
        name: the tensor's name in its checkpoint.
        rows, width: the shape of the whole table.
        levels: of a ladder; 1 for CP.
        error: Σ‖x − x̂‖² / Σ‖x‖² against the source, over all rows and with every level read.
        placement: "disk", "ram", "pinned", "cuda" or "cuda:N".
        device: where tensors of ids and rows must be: "cpu", or the torch device of a GPU.
    """

    device: Any = "cpu"

    def __init__(
        self,
        folder: Path,
        entry: TableEntry,
        threads: int,
        placements: Placements = ("disk", "disk"),
        shard: range | None = None,
    ) -> None:
        self.name, self.rows, self.width, self.error = entry.name, entry.rows, entry.width, entry.error
        self.levels, self.placement = entry.program.levels, placements[0]
        self._folder, self._entry, self._threads = folder, entry, threads
        self._placements, self._shard = placements, shard
        self._kernel = self._place(range(entry.rows) if shard is None else shard)

    def lookup(self, ids: Any, out: Any = None, *, level: Any = None) -> Any:
        """The rows of `ids`, of any shape, as float32 [..., width]: NumPy for NumPy, torch for torch.

        `out` is filled and returned instead, and may be float32, float16 or bfloat16.
        `level` is how many of a ladder's levels to read: a number, or one per id. By default, all.
        """
        return self._read(ids, out, level, refining=False)

    def prefetch(self, ids: Any, *, level: Any = None) -> None:
        """Start reading these rows from disk, and return without waiting."""
        ids, address, count, wide = checked_ids(ids)
        _levels, depths = self._depths(ids, level)
        try:
            self._kernel.prefetch(count, address, wide, *depths)
        except (IndexError, ValueError) as error:
            raise self._explained(error) from None

    def to(self, placement: str, *, rows: range | None = None, deeper: str | None = None) -> "Table":
        """This table on "disk", or read whole and checked against its checksums into another placement.

        A CPU decodes from "disk" and "ram". A GPU decodes from "cuda" or "cuda:N", and from "pinned" host
        memory; unless one is named, it is the current GPU.

        `deeper` places a ladder's deeper levels elsewhere. With `rows` the result is a shard: it holds those
        rows alone, takes table-wide ids, and gives zeros for every id that it does not own, −1 included.
        """
        placements, gpu = resolve(placement, deeper)
        if rows is None:
            rows = self._shard
        elif not (isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= self.rows):
            raise GramletError(f"rows must be a range with step 1 within range({self.rows}), not {rows!r}")
        if (placements, rows, gpu or "cpu") == (self._placements, self._shard, self.device):
            return self
        if gpu is None:
            return Table(self._folder, self._entry, self._threads, placements, rows)
        from gramlet._pack.device_table import DeviceTable

        return DeviceTable(self._folder, self._entry, self._threads, placements, rows, gpu)

    def counters(self, *, reset: bool = False) -> dict[str, float]:
        """What was really read since the table was placed, or since the last reset.

        `lookups` counts rows, `deeper_reads` those of them that went past level 1, `bytes_read` their
        records, and `bits_read` is the mean of code bits per value, without the gains.
        """
        lookups, deeper_reads, deeper_levels = self._kernel.counts(reset)
        records = lookups + deeper_levels
        return {
            "lookups": lookups,
            "deeper_reads": deeper_reads,
            "bytes_read": records * self._entry.row_bytes(0),
            "bits_read": self._entry.program.bits * records / max(lookups, 1),
        }

    def __repr__(self) -> str:
        shard = "" if self._shard is None else f", rows={self._shard}"
        return f"Table({self.name!r}, {self.rows:,} x {self.width}, {self.placement}{shard})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Table":
        return self

    def _place(self, served: range) -> Any:
        """Map or load the records of `served`, and return the kernel that reads them."""
        folder, entry = self._folder, self._entry
        tiers = [
            cpu.Tier([parts.map_part(folder, entry, tier, part) for part in range(len(files))], mapped=True)
            if self._placements[tier] == "disk"
            else cpu.Tier([parts.load_rows(folder, entry, tier, served, self._threads)], served.start)
            for tier, files in enumerate(entry.tiers)
        ]
        self._mapped = [part for tier in tiers if tier.mapped for part in tier.parts]
        means = parts.read_means(folder, entry)
        return cpu.gatherer(entry.program, means, tiers, served, self._shard is not None)

    def _read(self, ids: Any, out: Any, level: Any, *, refining: bool) -> Any:
        """When `refining`, `out` holds level 1 already and only the rows that go deeper are read."""
        ids, address, count, wide = checked_ids(ids)
        _levels, depths = self._depths(ids, level)
        if out is None:
            out = new_rows(ids, self.width)
        output, out_address = checked_output(out, (*ids.shape, self.width))
        try:
            request = count, address, wide, *depths, refining, output, out_address, self._threads
            # Past the end of a file that shrank, the rest of its last page reads as zeros and not as a fault.
            if self._kernel.lookup(*request) and any(map(parts.is_cut_short, self._mapped)):
                raise ReadFault
        except (IndexError, ValueError, ReadFault) as error:
            raise self._explained(error) from None
        return out

    def _depths(self, ids: Any, level: Any) -> tuple[Any, tuple[int, bool, int]]:
        """The array to keep alive, and the kernel's arguments: its address and type, or else one level."""
        if level is None:
            return None, (0, False, self.levels)
        if type(level) is int and 1 <= level <= self.levels:
            return None, (0, False, level)
        levels, address, _, wide = checked_ids(level, "levels")
        if not levels.shape and ids.shape:
            return self._depths(ids, np.full(ids.shape, int(levels)))
        if levels.shape != ids.shape:
            raise GramletError(f"level must be a number or have the shape of the ids, {list(ids.shape)}")
        return levels, (address, wide, 1)

    def _explained(self, error: Exception) -> GramletError:
        if isinstance(error, IndexError):
            return RowIdError(f"row id {error} is out of range: {self.name} has {self.rows:,} rows")
        if isinstance(error, ValueError):
            return GramletError(f"level {error} is out of range: {self.name} has levels 1 to {self.levels}")
        return GramletError(
            f"could not read {self.name}: a file in {self._folder} was truncated, or its disk failed"
        )
