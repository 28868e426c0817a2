"""A table turns row ids into rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gramlet._arguments import warn_unused
from gramlet._errors import GramletError
from gramlet._pack.host_reader import HostReader
from gramlet._pack.manifest import TableEntry
from gramlet._pack.placement import Placements, resolve
from gramlet._pack.ram import require_ram_for

if TYPE_CHECKING:
    from gramlet._pack.device_reader import DeviceReader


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

    def __init__(
        self,
        folder: Path,
        entry: TableEntry,
        threads: int,
        placements: Placements = ("disk", "disk"),
        shard: range | None = None,
        gpu: Any = None,
    ) -> None:
        self.name, self.rows, self.width, self.error = entry.name, entry.rows, entry.width, entry.error
        self.levels, self.placement = entry.levels, placements[0]
        self._folder, self._entry, self._threads = folder, entry, threads
        self._placements, self._shard = placements, shard
        self.device: Any = gpu or "cpu"
        served = range(entry.rows) if shard is None else shard
        require_ram_for(entry, placements, len(served))
        self._reader: HostReader | DeviceReader
        if gpu is None:
            self._reader = HostReader(folder, entry, placements, served, shard is not None, threads)
        else:
            from gramlet._pack import device_reader  # loads torch

            self._reader = device_reader.DeviceReader(
                folder, entry, placements, served, shard is not None, threads, gpu
            )

    def lookup(self, ids: Any, out: Any = None, *, level: Any = None) -> Any:
        """The rows of `ids`, of any shape, as float32 [..., width]: NumPy for NumPy, torch for torch.

        `out` is filled and returned instead, and may be float32, float16 or bfloat16.
        `level` is how many of a ladder's levels to read: a number, or one per id. By default, all.
        """
        return self._reader.read(ids, out, level, refining=False)

    def prefetch(self, ids: Any, *, level: Any = None) -> None:
        """Start reading these rows from disk, and return without waiting."""
        self._reader.prefetch(ids, level)

    def to(self, placement: str, *, rows: range | None = None, deeper: str | None = None) -> "Table":
        """This table on "disk", or read whole and checked against its checksums into another placement.

        A CPU decodes from "disk" and "ram". A GPU decodes from "cuda" or "cuda:N", and from "pinned" host
        memory; unless one is named, it is the current GPU.

        `deeper` places a ladder's deeper levels elsewhere. With `rows` the result is a shard: it holds those
        rows alone, takes table-wide ids, and gives zeros for every id that it does not own, −1 included.
        """
        placements, gpu = resolve(placement, deeper)
        warn_unused("on a table of one level", deeper=deeper and self.levels == 1)
        if rows is None:
            rows = self._shard
        elif not (isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= self.rows):
            raise GramletError(f"rows must be a range with step 1 within range({self.rows}), not {rows!r}")
        if (placements, rows, gpu or "cpu") == (self._placements, self._shard, self.device):
            return self
        return Table(self._folder, self._entry, self._threads, placements, rows, gpu)

    def counters(self, *, reset: bool = False) -> dict[str, float]:
        """What was really read since the table was placed, or since the last reset.

        `lookups` counts rows, `deeper_reads` those of them that went past level 1, `bytes_read` their
        records, and `bits_read` is the mean of code bits per value, without the gains.
        """
        lookups, deeper_reads, deeper_levels = self._reader.kernel.counts(reset)
        records = lookups + deeper_levels
        return {
            "lookups": lookups,
            "deeper_reads": deeper_reads,
            "bytes_read": records * self._entry.row_bytes(0),
            "bits_read": self._entry.level_bits * records / max(lookups, 1),
        }

    def __repr__(self) -> str:
        shard = "" if self._shard is None else f", rows={self._shard}"
        return f"Table({self.name!r}, {self.rows:,} x {self.width}, {self.placement}{shard})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Table":
        return self

    def _refine(self, ids: Any, out: Any, levels: Any) -> Any:
        """`out` holds level 1 already, so only the rows that go deeper are read."""
        return self._reader.read(ids, out, levels, refining=True)
