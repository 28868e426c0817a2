"""`attach` for a GGUF: match a pack to its table, and write its splits without that table."""

from collections.abc import Callable
from pathlib import Path

from gramlet._attach.matching import hash_fault, rows_fault, shape_fault
from gramlet._errors import GramletError
from gramlet._families.discovery import GGUF_FAMILIES, family_tables
from gramlet._families.family import Described
from gramlet._pack.manifest import TableEntry
from gramlet._pack.pack import Pack
from gramlet._progress import Odometer, Progress
from gramlet._sources.gguf.attached import attached_ids, attachment_keys
from gramlet._sources.gguf.header import Header
from gramlet._sources.gguf.splits import MAX_SPLITS, NUMBER, SCALE, TABLE, attached_name, split_keys
from gramlet._sources.gguf.writing import stored_bytes, write_gguf
from gramlet._sources.tensors import READABLE, Checkpoint

MAX_ROWS = 2**31 - 1  # llama.cpp's row ids are int32


def check_gguf_match(model: Checkpoint, pack: Pack, trust_pack: bool) -> None:
    """The pack's tables must be the model's, in order. Names do not count: checkpoints have others."""
    entries = pack._manifest.tables
    tables = {name: table for family in GGUF_FAMILIES for name, table in family.describe(model).items()}
    if not tables or (TABLE not in model.names and tables.keys() & model.names):
        raise GramletError(
            f"{model} has no table that llama.cpp can read from a pack. That is {TABLE}, of "
            f"{', '.join(family.name for family in GGUF_FAMILIES)} models from llama.cpp's current converter"
        )
    if len(entries) != len(tables):
        raise GramletError(
            f"{pack.path} is for another model: it has {len(entries)} tables, and {model} has {len(tables)}"
        )
    if sum(entry.rows for entry in entries) > MAX_ROWS:
        raise GramletError(f"{pack.path} has more than the {MAX_ROWS:,} rows that llama.cpp can address")
    if [entry.id for entry in entries] == attached_ids(model):
        return

    def refuse_if(fault: str | None, name: str) -> None:
        if fault:
            raise GramletError(f"{pack.path} was made from another table than {name} of {model}: {fault}")

    for entry, (name, table) in zip(entries, tables.items(), strict=True):
        refuse_if(_layout_fault(entry, table, is_last=entry is entries[-1]), name)
    if TABLE in model.names and model.tensor(TABLE).dtype in READABLE:
        for entry, matrix in zip(entries, family_tables(model), strict=True):
            refuse_if(
                shape_fault(entry, (matrix.rows, matrix.width)) or rows_fault(matrix, pack, entry),
                matrix.name,
            )
        return
    if not trust_pack:
        obstacle = (
            f"stores {TABLE} as {model.tensor(TABLE).dtype}" if TABLE in model.names else f"has no {TABLE}"
        )
        raise GramletError(
            f"cannot compare the rows of {pack.path} with those of {model}, which {obstacle}. "
            "If the pack was made from this model, pass --trust-pack (trust_pack=True)"
        )
    origin = entries[0].origin
    if (
        SCALE in model.names
        and entries[0].name == TABLE
        and not origin.family
        and not origin.tensors[0].scale
    ):
        raise GramletError(
            f"{pack.path} was made from a GGUF of the table alone, so its rows may or may not need the "
            f"{SCALE} of {model}: compress a GGUF that has both, or the original checkpoint"
        )


def _layout_fault(entry: TableEntry, table: Described, is_last: bool) -> str | None:
    """A hashed table may have padding after its last head, unless another table follows."""
    rows = max(entry.rows, table.rows) if table.hash and is_last else table.rows
    return shape_fault(entry, (rows, table.width)) or (hash_fault(entry, table.hash) if table.hash else None)


class GgufBackbone:
    """A GGUF's splits without the table. Its scale goes too, since a pack's rows have that applied."""

    def __init__(self, model: Checkpoint, pack: Pack) -> None:
        if len(model.splits) > MAX_SPLITS:
            raise GramletError(f"{model} has more than {MAX_SPLITS:,} splits")
        self._store = model.store
        keys = split_keys(0, len(model.splits) + 1, len(model.names.keys() - {TABLE, SCALE}) + 1)
        self._rewritten: dict[str, Header] = {}  # the other files are linked
        for number, (file, split) in enumerate(model.splits.items()):
            split = split or Header({NUMBER: split_keys(number, 0, 0)[NUMBER]}, ())
            entries = [entry for entry in split.entries if entry.name not in (TABLE, SCALE)]
            if number == 0:
                self._rewritten[file] = Header({**split.keys, **keys, **attachment_keys(pack)}, entries)
            elif len(entries) < len(split.entries) or not entries:
                self._rewritten[file] = Header(split.keys, entries)
        self._files = list(model.splits)
        self.bytes_to_copy = sum(header.file_bytes for header in self._rewritten.values())

    def place(self, folder: Path, link: Callable[[Path, Path], None], progress: Progress | None) -> None:
        advance = Odometer(
            sum(e.size for header in self._rewritten.values() for e in header.entries), progress
        )
        for number, file in enumerate(self._files):
            if header := self._rewritten.get(file):
                contents = (stored_bytes(self._store, file, entry) for entry in header.entries)
                write_gguf(folder / attached_name(number), header, contents, advance)
            else:
                link(self._store.fetch(file), folder / attached_name(number))
