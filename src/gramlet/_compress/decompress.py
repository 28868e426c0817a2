"""A pack back to safetensors, with the source's own names, types and scales; or to a GGUF."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from gramlet._arguments import Location
from gramlet._compress.to_gguf import pack_to_gguf
from gramlet._errors import GramletError
from gramlet._files import (
    Layout,
    TensorSpec,
    explain_full_disk,
    replacing,
    require_space,
    safetensors_layout,
    write_at,
)
from gramlet._pack.manifest import SourceScale, SourceTensor, TableEntry
from gramlet._pack.pack import Pack, open_pack
from gramlet._pack.table import Table
from gramlet._progress import Odometer, Progress
from gramlet._sources.gguf.attached import own_pack
from gramlet._sources.gguf.splits import ATTACHED_MODEL, is_gguf
from gramlet._sources.tensors import DTYPES, FP8, INDEX_SUFFIX, Checkpoint


def decompress(
    pack: Location,
    out: Location,
    *,
    level: int | None = None,
    dtype: str | None = None,
    threads: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a pack's tables as the source stored them, for a loader that knows nothing of gramlet.

    `out` is one .safetensors file, or else a folder that gets a file for each table and an index.
    A .gguf file is for llama.cpp, and has the table as `dtype`, by default Q8_0. `pack` may then be an
    attached GGUF, to write the whole model.
    `level` is how many of a ladder's levels to read; by default, all.
    `revision` is a branch, tag or commit, for a Hub id.
    """
    target, tiers = Path(out), 1 if level == 1 else None
    model = Checkpoint(pack, revision) if is_gguf(pack) or Path(pack, ATTACHED_MODEL).is_file() else None
    opened = (
        own_pack(model, threads, tiers) if model else open_pack(pack, threads, level=tiers, revision=revision)
    )
    if is_gguf(target):
        _require_new(target, overwrite)
        pack_to_gguf(opened, model, target, dtype, level, progress)
    elif dtype:
        raise GramletError("dtype applies to a .gguf file: safetensors are written as the source stored them")
    else:
        _pack_to_safetensors(opened, target, level, overwrite, progress)


def _require_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise GramletError(f"{path} exists: pass --overwrite to replace it")


def _pack_to_safetensors(
    opened: Pack, target: Path, level: int | None, overwrite: bool, progress: Progress | None
) -> None:
    entries = opened._manifest.tables
    groups: dict[str, Sequence[TableEntry]] = {target.name: entries}
    folder = target.parent
    if target.suffix.lower() != ".safetensors":
        groups = {f"tables-{n:05}-of-{len(entries):05}.safetensors": [e] for n, e in enumerate(entries, 1)}
        folder = target
        weights = [*folder.glob("config.json"), *folder.glob("*.safetensors")]
        if foreign := [path.name for path in weights if not path.name.startswith("tables-")]:
            raise GramletError(
                f"{folder} holds {foreign[0]}, which an index of the tables would hide: name a new folder"
            )
    layouts = {file: _layout(group) for file, group in groups.items()}
    index = [f"model{INDEX_SUFFIX}"] if folder is target else []
    for file in (*groups, *index):
        _require_new(folder / file, overwrite)
    require_space(target, sum(layout.size for layout in layouts.values()))

    advance = Odometer(sum(entry.rows for entry in entries), progress)
    # Every file is written before the first moves into place, and the index moves last.
    with explain_full_disk(target, "free some space, then run the command again"), ExitStack() as stack:
        for file in index:
            weight_map = {name: file for file, layout in layouts.items() for name in layout.offsets}
            text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1)
            stack.enter_context(replacing(folder / file)).write_text(text)
        for file, group in groups.items():
            draft = stack.enter_context(replacing(folder / file))
            write_at(draft, 0, layouts[file].header)
            for entry in group:
                _write_table(opened[entry.name], level, draft, layouts[file], advance)


def _as_safetensors(entry: TableEntry) -> list[SourceTensor]:
    """A GGUF may have types that safetensors lacks, and scales that other loaders would not apply."""
    return [
        tensor
        if tensor.dtype in DTYPES and (tensor.dtype in FP8) == bool(tensor.scale)
        else replace(tensor, dtype="F32", scale=None)
        for tensor in entry.origin.tensors
    ]


def _layout(entries: Sequence[TableEntry]) -> Layout:
    specs = {}
    for entry in entries:
        for tensor in _as_safetensors(entry):
            specs[tensor.name] = TensorSpec(
                tensor.dtype, (tensor.rows, entry.width), DTYPES[tensor.dtype].itemsize
            )
            if scale := tensor.scale:
                specs[scale.name] = TensorSpec(scale.dtype, scale.shape, DTYPES[scale.dtype].itemsize)
    return safetensors_layout(specs, {"format": "pt"})


def _write_table(
    table: Table, level: int | None, path: Path, layout: Layout, advance: Callable[[int], None]
) -> None:
    entry = table._entry
    first = 0  # the table's id of this tensor's row 0
    for tensor in _as_safetensors(entry):
        scale = tensor.scale
        height = scale.block[0] if scale and scale.single is None else 1
        step = max(1, entry.block_rows // height) * height
        for start in range(0, tensor.rows, step):
            ids = range(first + start, first + min(start + step, tensor.rows))
            rows = table.to("ram", rows=ids).lookup(np.arange(ids.start, ids.stop), level=level)  # checked
            values, scales = _as_stored(rows, tensor)
            write_at(path, layout.offsets[tensor.name] + start * values[0].nbytes, values.tobytes())
            if scale:
                place = 0 if scale.single else start // height * scales[0].nbytes
                write_at(path, layout.offsets[scale.name] + place, scales.tobytes())
            advance(len(ids))
        first += tensor.rows


def _as_stored(rows: np.ndarray, tensor: SourceTensor) -> tuple[np.ndarray, np.ndarray]:
    """Values and their scales. A decoded value may exceed every source value, so each type saturates."""
    dtype, scales = DTYPES[tensor.dtype], np.empty(0)
    largest = min(float(ml_dtypes.finfo(dtype).max), float(np.finfo(np.float32).max))
    if (scale := tensor.scale) and scale.single:
        scales, rows = np.array([scale.single], DTYPES[scale.dtype]), rows / np.float32(scale.single)
    elif scale:
        scales = _block_scales(rows, scale, largest)
        spread = scales.astype(np.float32).repeat(scale.block[0], axis=0).repeat(scale.block[1], axis=1)
        rows = rows / spread[: rows.shape[0], : rows.shape[1]]
    return rows.clip(-largest, largest).astype(dtype), scales


def _block_scales(rows: np.ndarray, scale: SourceScale, largest: float) -> np.ndarray:
    """The scale that brings each block's peak to the largest FP8 value, or just under it."""
    peaks = np.abs(rows)
    for axis, extent in enumerate(scale.block):
        peaks = np.maximum.reduceat(peaks, np.arange(0, peaks.shape[axis], extent), axis=axis)
    limits = ml_dtypes.finfo(DTYPES[scale.dtype])
    least = max(float(limits.smallest_subnormal), 2.0**-126)  # engines disagree on the E8M0 byte 0
    scales = (peaks.astype(np.float64) / largest).clip(least, float(limits.max))
    return (2 ** np.ceil(np.log2(scales)) if scale.dtype == "F8_E8M0" else scales).astype(DTYPES[scale.dtype])
