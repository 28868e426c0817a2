"""A table turns row ids into rows."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gramlet._errors import GramletError, RowIdError
from gramlet._files import format_bytes
from gramlet._kernels import cpu
from gramlet._kernels._native import ReadFault
from gramlet._pack import parts
from gramlet._pack.buffers import checked_ids, checked_output, new_rows
from gramlet._pack.manifest import TableEntry

PLACEMENTS = ("disk", "ram")
LOADING_THREADS = 8


class Table:
    """One table of a pack, from `gramlet.open(path)[name]`. It never changes, and threads may share it.

    Attributes:
        name: the tensor's name in its checkpoint.
        rows, width: the shape of the whole table.
        error: Σ‖x − x̂‖² / Σ‖x‖² against the source, over all rows.
        placement: "disk" or "ram".
    """

    def __init__(
        self,
        folder: Path,
        entry: TableEntry,
        threads: int,
        placement: str = "disk",
        shard: range | None = None,
    ) -> None:
        self.name, self.rows, self.width, self.error = entry.name, entry.rows, entry.width, entry.error
        self.placement = placement
        self._folder, self._entry, self._threads, self._shard = folder, entry, threads, shard
        means = parts.read_means(folder, entry)
        if placement == "disk":
            mapped = [parts.map_part(folder, entry, part) for part in range(len(entry.parts))]
            self._kernel = cpu.gatherer(entry.program, means, mapped, shard=shard, mapped=True)
        else:
            held = range(entry.rows) if shard is None else shard
            self._kernel = cpu.gatherer(entry.program, means, [self._load(held)], held.start, shard=shard)

    def lookup(self, ids: Any, out: Any = None) -> Any:
        """The rows of `ids`, of any shape, as float32 [..., width]: NumPy for NumPy, torch for torch.

        `out` is filled and returned instead, and may be float32, float16 or bfloat16.
        """
        ids, address, count, wide = checked_ids(ids)
        if out is None:
            out = new_rows(ids, self.width)
        output, out_address = checked_output(out, (*ids.shape, self.width))
        try:
            self._kernel.lookup(address, count, wide, output, out_address, self._threads)
        except (IndexError, ReadFault) as error:
            raise self._explained(error) from None
        return out

    def prefetch(self, ids: Any) -> None:
        """Start reading these rows from disk, and return without waiting."""
        ids, address, count, wide = checked_ids(ids)
        try:
            self._kernel.prefetch(address, count, wide)
        except IndexError as error:
            raise self._explained(error) from None

    def to(self, placement: str, *, rows: range | None = None) -> "Table":
        """This table in "ram", read whole and checked against its checksums, or on "disk".

        With `rows` it is a shard: it holds those rows alone, takes table-wide ids, and gives zeros for
        every id that it does not own, −1 included.
        """
        if placement not in PLACEMENTS:
            raise GramletError(f"unknown placement {placement!r}: choose {' or '.join(PLACEMENTS)}")
        if rows is None:
            rows = self._shard
        elif not (isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= self.rows):
            raise GramletError(f"rows must be a range with step 1 within range({self.rows}), not {rows!r}")
        if (placement, rows) == (self.placement, self._shard):
            return self
        return Table(self._folder, self._entry, self._threads, placement, rows)

    def __repr__(self) -> str:
        shard = "" if self._shard is None else f", rows={self._shard}"
        return f"Table({self.name!r}, {self.rows:,} x {self.width}, {self.placement}{shard})"

    def __deepcopy__(self, memo: dict[int, object]) -> "Table":
        return self

    def _load(self, held: range) -> np.ndarray:
        entry = self._entry
        needed, installed = (
            len(held) * entry.record_bytes,
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        )
        if needed > installed:
            raise GramletError(
                f"{self.name} needs {format_bytes(needed)} of RAM, and this machine has "
                f"{format_bytes(installed)}: serve it from disk"
            )
        records = np.empty((len(held), entry.record_bytes), np.uint8)  # NumPy asks for huge pages

        def load_block(block: int) -> None:
            rows = entry.block_range(block)
            start, stop = max(rows.start, held.start), min(rows.stop, held.stop)
            checked = parts.read_block(self._folder, entry, block)
            records[start - held.start : stop - held.start] = checked[start - rows.start : stop - rows.start]

        with ThreadPoolExecutor(min(self._threads, LOADING_THREADS)) as pool:
            list(
                pool.map(load_block, range(held.start // entry.block_rows, -(-held.stop // entry.block_rows)))
            )
        return records

    def _explained(self, error: Exception) -> GramletError:
        if isinstance(error, IndexError):
            return RowIdError(f"row id {error} is out of range: {self.name} has {self.rows:,} rows")
        return GramletError(
            f"could not read {self.name}: a file in {self._folder} was truncated, or its disk failed"
        )
