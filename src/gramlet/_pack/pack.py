"""Open a pack, and describe it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gramlet._errors import GramletError, UnknownTableError
from gramlet._hub import is_hub_id
from gramlet._hub.repository import Repository
from gramlet._kernels import cpu
from gramlet._pack.cost import USUAL_TYPE, Cost
from gramlet._pack.manifest import MANIFEST, Manifest, TableEntry, read_manifest
from gramlet._pack.table import Table
from gramlet._util.arguments import Location, path_of


class Pack(Mapping[str, Table]):
    """A read-only mapping from table names to `Table` objects, which `gramlet.open` returns.

    Its `path` is the pack's folder. You can pass a `Pack` to any function that takes the path of a pack.
    """

    def __init__(
        self,
        folder: Path,
        threads: int | None = None,
        level: int | None = None,
        _names: Mapping[str, str] | None = None,
    ) -> None:
        self.path, self._threads = folder.absolute(), cpu.thread_count(threads)
        manifest, names = up_to(level, read_manifest(folder)), _names or {}
        entries = tuple(replace(entry, name=names.get(entry.name, entry.name)) for entry in manifest.tables)
        self._level, self.manifest = level, replace(manifest, tables=entries)
        self._tables = {entry.name: Table(self.path, entry, self._threads) for entry in entries}

    def renamed(self, names: Mapping[str, str]) -> "Pack":
        """Return the same pack with its tables renamed. `names` maps each old name to a new one."""
        return Pack(self.path, self._threads, self._level, names)

    def __getitem__(self, name: str) -> Table:
        if name not in self._tables:
            raise UnknownTableError(f"{self.path} has no table {name}; it has {', '.join(self)}")
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Pack({str(self.path)!r}, tables={list(self)})"


def open_pack(
    path: Location, threads: int | None = None, *, level: int | None = None, revision: str | None = None
) -> Pack:
    """Open a pack from a folder or a Hub id. Its files are memory-mapped, and no row is read yet."""
    if level is None and isinstance(path, Pack):
        level = path._level
    return Pack(_locate(path, revision, level), threads, level)


def up_to(level: int | None, manifest: Manifest) -> Manifest:
    if level not in (None, 1):
        raise GramletError(
            f"level must be None or 1 to open a pack, not {level!r}: pass other levels to `lookup`"
        )
    return manifest.first_level() if level else manifest


def _locate(pack: Location, revision: str | None, level: int | None) -> Path:
    if not is_hub_id(pack, revision):
        if not path_of(pack).is_dir():
            raise GramletError(f"{pack} is not a pack: there is no such folder")
        return Path(pack)
    repository = Repository(str(pack), revision)
    if MANIFEST not in repository.files:
        raise GramletError(f"{pack} is not a pack: it has no {MANIFEST}")
    folder = repository.fetch(MANIFEST).parent
    repository.fetch_all(up_to(level, read_manifest(folder)).files_among(repository.files))
    return folder


def describe(manifest: Manifest) -> dict[str, Any]:
    tables, cost = [_describe_table(entry) for entry in manifest.tables], manifest.fit.cost
    return {
        "source": manifest.source,
        "revision": manifest.revision,
        "source_bytes": sum(table["source_bytes"] for table in tables),
        "bytes": sum(table["bytes"] for table in tables),
        "tables": tables,
        "cost": cost and describe_cost(cost),
        "notes": list(manifest.fit.notes),
    }


def describe_cost(cost: Cost) -> dict[str, Any]:
    return {
        "measure": cost.measure,
        "value": max(loss.pack for loss in cost.losses),
        "max_kl": cost.max_kl,
        "passed": cost.share_of_bound <= 1,
        "harmful": cost.is_harmful,
        "judgement": cost.verdict(),
        "texts": [{"text": loss.text, "pack": loss.pack, USUAL_TYPE: loss.usual} for loss in cost.losses],
    }


def _describe_table(entry: TableEntry) -> dict[str, Any]:
    reading = entry.basis and entry.basis.reading
    return {
        "name": entry.name,
        "family": entry.origin.family,
        "rows": entry.rows,
        "width": entry.width,
        "codec": entry.codec,
        "bits": entry.level_bits * entry.levels,
        "stored_bits": entry.stored_bits,
        "slices": entry.slices,
        "bases": len(entry.basis.starts) * entry.slices if entry.basis else 0,
        "exact_rows": entry.exact.rows if entry.exact else 0,
        "reader": asdict(reading) | {"errors": list(reading.errors[: entry.levels])} if reading else None,
        "effort": entry.effort,
        "means": len(entry.means.starts) if entry.means else 0,
        "error": entry.error,
        "worst_error": entry.worst_error,
        "level_errors": list(entry.errors),
        "source_dtype": entry.origin.tensors[0].dtype,
        "source_bytes": entry.origin.stored_bytes,
        "bytes": entry.packed_bytes,
        "first_level_bytes": entry.first_level().packed_bytes,
    }
