"""Complete an attached GGUF for this machine, in a small cache folder.

NAME-00001-of-0000N.gguf        the stand-in: the model's keys, and an I8 tensor that is a hole in the file
NAME-00002-of-0000N.gguf, ...   links to the attached splits, under the names that llama.cpp looks for
descriptor                      named by the stand-in's first bytes

On Windows the links are hard ones, so the folder is on the model's drive.
"""

import hashlib
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

from gramlet._attach.attached import attached_pack
from gramlet._attach.gguf import served_rows
from gramlet._errors import GramletError
from gramlet._pack import page_checksums
from gramlet._pack.buffers import require_level
from gramlet._pack.manifest import MANIFEST, PACK_FOLDER, Manifest, read_manifest
from gramlet._pack.pack import up_to
from gramlet._pack.ram import require_ram
from gramlet._serving.llama.descriptor import describe
from gramlet._serving.options import Options
from gramlet._sources.gguf.header import Entry, Header, read_header
from gramlet._sources.gguf.splits import (
    ATTACHED_MODEL,
    ATTACHMENT,
    NUMBER,
    TABLE,
    is_gguf,
    split_keys,
    split_name,
)
from gramlet._sources.stores import LocalStore, fetch_all
from gramlet._sources.tensors import Checkpoint
from gramlet._transaction import replacing
from gramlet._util import system
from gramlet._util.files import (
    cache_on_disk_of,
    format_bytes,
    locked,
    read_at,
    remove_file,
    remove_tree,
    user_cache,
)

MAGIC = b"gramlet stand-in\n"  # as in plugin.cpp
REMEDY = "point XDG_CACHE_HOME " + (
    "elsewhere" if system.HAS_SYMLINKS else "at a folder on the model's drive, which must be NTFS or ReFS"
)


class Completed(NamedTuple):
    model: Path  # the file for llama.cpp to load
    descriptor: Path
    row_bytes: str  # ROWSxWIDTH=BYTES, as plugin.cpp reads it


def attached_model(path: str) -> Checkpoint | None:
    """The attached GGUF that `path` names, as a file or as its folder."""
    file = Path(path, ATTACHED_MODEL) if Path(path).is_dir() else Path(path)
    is_attached = (
        is_gguf(file) and file.is_file() and ATTACHMENT in read_header(LocalStore(file), file.name).keys
    )
    return Checkpoint(file) if is_attached else None


def check_options(options: Options, manifest: Manifest) -> None:
    if options.bits_read:
        raise GramletError(
            "llama.cpp does not expose its gates, so it does not support bits_read: pass a level instead"
        )
    if options.placement not in (None, "disk", "ram"):
        raise GramletError(f"for llama.cpp the placement must be disk or ram, not {options.placement!r}")
    require_level(options.level, manifest.tables)
    if options.placement == "ram":
        held = up_to(options.stored_level, manifest).tables
        require_ram(f"the pack of {manifest.source}", sum(entry.packed_bytes for entry in held))


def complete(model: Checkpoint, options: Options, name: str | None = None) -> Completed:
    check_options(options, read_manifest(model.store.fetch(f"{PACK_FOLDER}/{MANIFEST}").parent))
    pack = attached_pack(model, level=options.stored_level)
    entries = pack.manifest.tables
    if options.placement != "ram" and (advice := page_checksums.advice(pack.path, entries)):
        warnings.warn(advice, stacklevel=2)
    shape = served_rows(model, pack), entries[0].width
    padding = shape[0] - sum(entry.rows for entry in entries)
    descriptor = describe(pack, options.placement == "ram", options.level, padding)

    fetch_all(model.store, model.splits)
    splits = {
        split.get(NUMBER): model.store.fetch(file).absolute() for file, split in model.splits.items() if split
    }
    count, main = len(splits) + 1, next(iter(splits.values()))
    (free,) = set(range(count)) - splits.keys()  # the first; in version 1 of the format, the last
    keys = {**cast(Header, model.gguf).keys, **split_keys(free, count, len(model.names) + 1)}
    header = Header(keys, [Entry(TABLE, "I8", shape, shape[0] * shape[1])])
    # Named after its contents, so that servers with other models or options leave each other's files alone.
    digest = hashlib.sha256(descriptor + header.dump() + os.fsencode(main)).hexdigest()
    folder = (user_cache() if system.HAS_SYMLINKS else cache_on_disk_of(main)) / "llama" / digest[:16]
    name = name or main.parent.name
    if not name or not (name.isascii() or system.HAS_SYMLINKS):  # `plain_path` keeps a file's own name
        name = "model"
    paths = [folder / split_name(name, number, count) for number in range(count)]
    try:
        _remove_orphans(folder.parent)
        with locked(folder):
            # What is right already is left alone, since Windows replaces no file that a server has open.
            if not _holds(folder / "descriptor", descriptor, len(descriptor)):
                with replacing(folder / "descriptor") as draft:
                    draft.write_bytes(descriptor)
            for number, split in splits.items():
                _link(paths[number], split)
            _write_stand_in(paths[free], header, folder / "descriptor")
    except OSError as error:
        raise GramletError(
            f"cannot write a placeholder for the table in {folder} ({error.strerror}): {REMEDY}"
        ) from error
    row_bytes = round(sum(entry.packed_bytes for entry in entries) / shape[0])
    return Completed(system.plain_path(paths[0]), folder / "descriptor", f"{shape[0]}x{shape[1]}={row_bytes}")


def _holds(path: Path, head: bytes, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size and read_at(path, 0, len(head)) == head


def _link(path: Path, split: Path) -> None:
    if not (path.exists() and path.samefile(split)):
        remove_file(path)
        path.symlink_to(split) if system.HAS_SYMLINKS else path.hardlink_to(split.resolve())


def _remove_orphans(cache: Path) -> None:
    """Hard links would keep a deleted model on the disk."""
    for folder in () if system.HAS_SYMLINKS else cache.glob("*"):
        with suppress(OSError, GramletError), locked(folder, "it is being completed"):
            splits = [path.stat().st_nlink for path in folder.glob("*.gguf")]
            if splits and max(splits) == 1:
                remove_tree(folder, ignore_errors=True)
        with suppress(OSError):  # not empty
            folder.rmdir()


def _write_stand_in(path: Path, header: Header, descriptor: Path) -> None:
    first_bytes = MAGIC + os.fsencode(descriptor) + b"\0"
    if len(first_bytes) > header.entries[0].size:
        raise GramletError(
            f"the table is too small to name {descriptor}: point XDG_CACHE_HOME at a shorter path"
        )
    if _holds(path, head := header.dump() + first_bytes, header.file_bytes):
        return
    with replacing(path) as draft:
        draft.write_bytes(head)
        if not system.add_hole(draft, header.file_bytes):
            raise GramletError(
                f"the file system of {path.parent} has no sparse files, so a placeholder would take "
                f"{format_bytes(header.file_bytes)}: {REMEDY}"
            )
