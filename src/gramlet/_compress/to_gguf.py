"""A pack back to a GGUF that stock llama.cpp loads: the table alone, or an attached model made whole."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gramlet._errors import GramletError
from gramlet._files import explain_full_disk, replacing, require_space
from gramlet._pack.pack import Pack
from gramlet._progress import Odometer, Progress
from gramlet._sources.gguf.header import Entry, Header, Value
from gramlet._sources.gguf.splits import ATTACHMENT, COUNT, NUMBER, SCALE, TABLE, TENSOR_COUNT
from gramlet._sources.gguf.types import GGML_TYPES, WRITABLE, decode, encode
from gramlet._sources.gguf.writing import stored_bytes, write_gguf
from gramlet._sources.tensors import Checkpoint

DEFAULT_TYPE = "Q8_0"  # adds 0.00003 to the pack's error; F32 where the width does not allow it


def pack_to_gguf(
    pack: Pack,
    model: Checkpoint | None,
    target: Path,
    dtype: str | None,
    level: int | None,
    progress: Progress | None,
) -> None:
    """`model` is the attached GGUF whose pack this is, if the backbone is wanted too."""
    table = _table_entry(pack, dtype)
    keys: dict[str, Value] = {}
    tensors: list[tuple[Entry, Iterator[bytes]]] = [(table, _encoded_rows(pack, table.dtype, level))]
    if model and model.gguf:
        keys = {
            k: v for k, v in model.gguf.keys.items() if k not in (ATTACHMENT, NUMBER, COUNT, TENSOR_COUNT)
        }
        for file, split in model.splits.items():
            tensors += [
                (entry, stored_bytes(model.store, file, entry)) for entry in (split.entries if split else ())
            ]
    elif any(
        tensor.scale and tensor.scale.single for e in pack._manifest.tables for tensor in e.origin.tensors
    ):
        # The model of such a source may have a scale of its own, and llama.cpp would apply it to these rows a
        # second time. Finding two, it refuses to load.
        tensors.append((Entry(SCALE, "F32", (1,), 4), iter([np.float32(1).tobytes()])))
    header = Header(keys, [entry for entry, _ in tensors])
    require_space(target, header.file_bytes)
    advance = Odometer(sum(entry.size for entry in header.entries), progress)
    with explain_full_disk(target, "free some space, then run the command again"), replacing(target) as draft:
        write_gguf(draft, header, (contents for _, contents in tensors), advance)


def _table_entry(pack: Pack, dtype: str | None) -> Entry:
    width, *others = {table.width for table in pack.values()}
    if others:
        raise GramletError(f"the tables of {pack.path} differ in width, so no GGUF tensor can hold them")
    legal = [name for name in WRITABLE if width % GGML_TYPES[name].block == 0]
    chosen = str(dtype).upper() if dtype else DEFAULT_TYPE if DEFAULT_TYPE in legal else "F32"
    if chosen not in legal:
        raise GramletError(f"rows of width {width} can be written as {', '.join(legal)}, not as {dtype}")
    rows = sum(table.rows for table in pack.values())
    return Entry(TABLE, chosen, (rows, width), rows * GGML_TYPES[chosen].row_bytes(width))


def _encoded_rows(pack: Pack, dtype: str, level: int | None) -> Iterator[bytes]:
    # llama.cpp joins the tables in the order of their layers, whatever order they were compressed in.
    for table in sorted(
        pack.values(), key=lambda table: [int(n) for n in re.findall(r"\d{1,9}", table.name)]
    ):
        for ids in map(table._entry.block_range, range(table._entry.blocks)):
            rows = table.to("ram", rows=ids).lookup(np.arange(ids.start, ids.stop), level=level)  # checked
            with np.errstate(all="ignore"):
                blocks = encode(rows, dtype)
                if not np.isfinite(decode(blocks, dtype)).all():
                    raise GramletError(f"{table.name} has values too large for {dtype}: choose BF16 or F32")
            yield blocks.tobytes()
