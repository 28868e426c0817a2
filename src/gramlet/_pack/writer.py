"""Build a pack in a transaction's draft. Each block is journaled, so an interrupted run loses little."""

import base64
import math
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gramlet._codecs.coding import ExactRows
from gramlet._errors import OVERWRITE, GramletError
from gramlet._kernels.cpu import Encoded, split_tiers
from gramlet._pack import page_checksums, parts
from gramlet._pack.manifest import (
    CALIBRATIONS,
    FORMAT,
    MANIFEST,
    OLD_SCRATCH,
    Manifest,
    Part,
    TableEntry,
    crc32,
    dump_manifest,
)
from gramlet._pack.side_files import read_coding, with_side_files
from gramlet._transaction import JOURNAL, Transaction, listing
from gramlet._util.files import sync, write_at

OTHER_TABLES = "of other tables, or of source files that have changed since: restore them to resume it"
DATA_FILE = re.compile(r"table-\d+\.(part-\d+|deeper-\d+|means|basis|exact)\.(safetensors|crc32)")


def part_name(table: int, tier: int, part: int) -> str:
    return f"table-{table:03}.{'deeper' if tier else 'part'}-{part:03}.safetensors"


class OtherJobError(GramletError):
    def __init__(self, transaction: Transaction, difference: str = OTHER_TABLES) -> None:
        transaction.is_resumable = True
        super().__init__(
            f"{transaction.folder} holds an unfinished pack {difference}, or {OVERWRITE} to start again"
        )


class Provenance(NamedTuple):
    """Identifies the source rows that a block was encoded from."""

    stamp: str  # the stamp of the source's files when they were read
    rows_crc32: str


class Written(NamedTuple):
    """A line of the journal."""

    table: int
    block: int
    crc32: list[str]  # for each tier
    energy: float
    squared_errors: list[float]  # for each level
    stamp: str = ""  # earlier releases did not write this field or the following ones
    rows_crc32: str = ""
    worst_error: float | None = None
    outliers: Sequence[int] = ()  # rows to keep exact
    their_values: str = ""  # float32, in base 64


def pack_files(folder: Path) -> list[str]:
    """The files of the pack in `folder`, even a damaged one. Another program's manifest is ignored."""
    names = listing(folder) if folder.is_dir() else []
    files = [name for name in names if DATA_FILE.fullmatch(name)]
    if MANIFEST in names and (files or FORMAT.encode() in (folder / MANIFEST).read_bytes()[:256]):
        files += [MANIFEST, *(name for name in names if fnmatchcase(name, CALIBRATIONS))]
    return files


def adopt_unfinished(transaction: Transaction) -> None:
    """Take over the work that release 0.1 or 0.2 left unfinished."""
    if not ((old := transaction.folder / OLD_SCRATCH) / JOURNAL).is_file():
        return
    transaction.begin()
    transaction.is_resumable = True
    for path in old.glob("*.fit.safetensors"):
        path.replace(transaction.scratch / path.name)
    shutil.copyfile(old / JOURNAL, transaction.scratch / JOURNAL)
    for name in ("lock", MANIFEST):
        (old / name).unlink(missing_ok=True)
    transaction.draft.rmdir()  # Windows replaces no folder, even an empty one
    old.replace(transaction.draft)


def unfinished_tables(
    transaction: Transaction, settings: str, versions: Mapping[str, str]
) -> list[str] | None:
    """The ids of the tables that an earlier run began. Raises if its settings or source files differ."""
    match transaction.job:
        case {"settings": began, "source": source, "tables": list(ids)} as job:
            if began != settings:
                raise OtherJobError(transaction, f"with other settings: pass {began} to resume it")
            if source != versions:
                pinned = (
                    job.get("revision")
                    and f"of another revision: pass --revision {job['revision']} to resume it"
                )
                raise OtherJobError(transaction, pinned or OTHER_TABLES)
            return ids
    return None


class PackWriter:
    """Writes a pack, and resumes what an earlier run of the same job left.

    `draft` lacks only checksums and errors. `fits` are files that save what a resumed run might not compute
    identically a second time.
    """

    def __init__(
        self,
        transaction: Transaction,
        draft: Manifest,
        settings: str,
        versions: Mapping[str, str],
        fits: Mapping[str, bytes],
    ) -> None:
        self._transaction, self.staging, self.draft = transaction, transaction.draft, draft
        ids = [table.id for table in draft.tables]
        job = {"revision": draft.revision, "settings": settings, "source": dict(versions), "tables": ids}
        if transaction.job != job:
            transaction.abandon()
            for name, data in fits.items():
                (transaction.scratch / name).write_bytes(data)
                sync(transaction.scratch / name)
        self.written: dict[tuple[int, int], Written] = {}
        self._resume(transaction.begin(job))

    def write_file(self, name: str, data: bytes) -> None:
        (self.staging / name).write_bytes(data)

    def write_block(
        self,
        index: int,
        block: int,
        encoded: Encoded,
        provenance: Provenance,
        outliers: ExactRows | None = None,
    ) -> None:
        table = self.draft.tables[index]
        tiers = split_tiers(table.levels, encoded.records)
        for tier, records in enumerate(tiers):
            file, offset = parts.block_offset(table, tier, block)
            write_at(self.staging / file, offset, records)
            page_checksums.write_block(self.staging, table, tier, block, records)
        checksums = list(map(crc32, tiers))
        errors, worst = encoded.squared_errors, float(encoded.row_errors.max())
        entry = Written(index, block, checksums, encoded.energy, errors, *provenance, worst)
        if outliers:
            values = base64.b64encode(outliers.rows.astype("<f4").tobytes()).decode()
            entry = entry._replace(outliers=outliers.ids.tolist(), their_values=values)
        self._note(entry)

    def has_block(self, index: int, block: int, provenance: Provenance) -> bool:
        """Whether the block has already been written from the same rows."""
        entry = self.written.get((index, block))
        return bool(entry and entry.rows_crc32 and entry.rows_crc32 == provenance.rows_crc32)

    def confirm_block(self, index: int, block: int, provenance: Provenance) -> None:
        self._note(self.written[index, block]._replace(stamp=provenance.stamp))

    def _note(self, entry: Written) -> None:
        self._transaction.note(entry)
        self.written[entry.table, entry.block] = entry

    def finish(self) -> Manifest:
        """Write the manifest, which completes the pack."""
        tables = tuple(self._finished(index, table) for index, table in enumerate(self.draft.tables))
        self.write_file(MANIFEST, dump_manifest(manifest := replace(self.draft, tables=tables)))
        return manifest

    def _finished(self, index: int, table: TableEntry) -> TableEntry:
        blocks = [self.written[index, block] for block in range(table.blocks)]
        checksums: dict[str, str] = defaultdict(str)
        for entry in blocks:
            for files, checksum in zip(table.tiers, entry.crc32, strict=True):
                checksums[files[table.locate(entry.block)[0]].file] += checksum
        tiers = tuple(tuple(Part(part.file, checksums[part.file]) for part in files) for files in table.tiers)
        energy = math.fsum(entry.energy for entry in blocks) or math.inf
        by_level = zip(*(entry.squared_errors for entry in blocks), strict=True)
        errors = tuple(float(f"{math.fsum(squares) / energy:.6g}") for squares in by_level)
        worst = [entry.worst_error for entry in blocks if entry.worst_error is not None]
        worst_error = float(f"{max(worst):.6g}") if len(worst) == len(blocks) else None
        return replace(
            self._with_outliers(index, table, blocks), tiers=tiers, errors=errors, worst_error=worst_error
        )

    def _with_outliers(self, index: int, table: TableEntry, blocks: list[Written]) -> TableEntry:
        groups = [
            ExactRows(
                np.array(b.outliers),
                np.frombuffer(base64.b64decode(b.their_values), "<f4").reshape(-1, table.width),
            )
            for b in blocks
            if b.outliers
        ]
        if not groups:
            return table
        coding = read_coding(self.staging, table)
        exact = ExactRows.joined([*groups, *filter(None, [coding.exact])])
        table, files = with_side_files(index, table, replace(coding, exact=exact))
        for file, data in files.items():
            self.write_file(file, data)
        return table

    def _resume(self, entries: list[Any]) -> None:
        (self.staging / JOURNAL).unlink(missing_ok=True)  # an earlier release kept it there
        for table in self.draft.tables:
            for tier, files in enumerate(table.tiers):
                for index, part in enumerate(files):
                    write_at(self.staging / part.file, 0, parts.part_layout(table, tier, index).header)
        # After a power cut the journal may be ahead of the data, so trust only what reads back.
        for entry in {(fields[0], fields[1]): Written(*fields) for fields in entries}.values():
            table = self.draft.tables[entry.table]
            found = [
                parts.read_unchecked(self.staging, table, t, entry.block) for t in range(len(table.tiers))
            ]
            if list(map(crc32, found)) == entry.crc32:
                for tier, records in enumerate(found):
                    page_checksums.write_block(self.staging, table, tier, entry.block, records)
                self.written[entry.table, entry.block] = entry
