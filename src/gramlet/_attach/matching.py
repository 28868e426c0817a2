"""Was a pack made from this checkpoint's tables?

One pack serves every quantisation of a backbone, so file hashes cannot say. Shapes, hash constants and a
sample of rows can.
"""

from dataclasses import replace

import numpy as np

from gramlet._arguments import Location
from gramlet._attach.attached import attached_pack, attached_tables
from gramlet._attach.backbone import table_tensors
from gramlet._codecs.basis import Basis
from gramlet._errors import GramletError
from gramlet._families.discovery import family_of, find_tables
from gramlet._kernels import cpu
from gramlet._pack import parts
from gramlet._pack.manifest import TableEntry
from gramlet._pack.pack import Pack, open_pack
from gramlet._pack.side_files import read_coding
from gramlet._sources.gguf.types import rounding_error
from gramlet._sources.hashing import LayerHash
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import take_sample
from gramlet._sources.tensors import FLOATS, FP8, Checkpoint

SAMPLE_VALUES = 2**19
RUN_ROWS = 64  # judged together, so that one foreign shard cannot hide in the average
# Encoding a slightly different row gives a different error; these bound the ratio, for a run and for all.
RUN_MARGIN, SAMPLE_MARGIN = 2.0, 1.2
REQUANTISATION_ERROR = 0.004  # of the rows' energy: E5M2 costs 0.003, and E4M3 0.0007
# ggml's types lose more on heavy tails than on Gaussian rows. Foreign rows differ by about 2.
ROUNDING_MARGIN, MAX_ROUNDING = 2.0, 0.5


def matching_pack(
    source: Checkpoint,
    pack: Location | None,
    threads: int | None = None,
    trust_pack: bool = False,
    level: int | None = None,
) -> Pack:
    """`pack`, once it is known to be made from the checkpoint's tables; or else the checkpoint's own."""
    if pack is None:
        if not attached_tables(source):
            raise GramletError(f"{source} is not an attached checkpoint, so name its pack")
        return attached_pack(source, threads, level)
    opened = open_pack(pack, threads, level=level)
    check_match(source, opened, trust_pack)
    return opened


def check_match(checkpoint: Checkpoint, pack: Pack, trust_pack: bool = False) -> None:
    """Raise unless each table of `pack` fits `checkpoint`. `trust_pack` waives only unreadable rows."""
    kept_in_pack = attached_tables(checkpoint)  # these were matched when they were attached
    for entry in pack._manifest.tables:
        if kept_in_pack.get(entry.name) == entry.id:
            continue
        obstacle = _why_unreadable(checkpoint, entry.name)
        fault = _config_fault(checkpoint, entry) if obstacle else _table_fault(checkpoint, pack, entry)
        if obstacle and not entry.origin.family and entry.name not in (*checkpoint.names, *kept_in_pack):
            fault = "it has no such tensor"
        if fault:
            raise GramletError(
                f"{pack.path} was made from another table than {entry.name} of {checkpoint}: {fault}"
            )
        if obstacle and not trust_pack:
            raise GramletError(
                f"cannot compare the rows of {pack.path} with those of {checkpoint}, which {obstacle}. "
                "If the pack was made from this model, pass --trust-pack (trust_pack=True)"
            )


def _why_unreadable(checkpoint: Checkpoint, table: str) -> str | None:
    names = table_tensors(checkpoint, table)
    if not names:
        return f"has no tensor {table}"
    for name in names:
        if checkpoint.names[name] not in checkpoint.store.files:
            return f"lacks {checkpoint.names[name]}, a file of {table}"
    values = [checkpoint.tensor(name) for name in names if name == table or name.endswith(".weight")]
    if not values or any(tensor.dtype not in FLOATS | FP8 for tensor in values):
        return f"stores {table} in a format that gramlet does not read"
    return None


def _table_fault(checkpoint: Checkpoint, pack: Pack, entry: TableEntry) -> str | None:
    (matrix,) = find_tables(checkpoint, [entry.name])
    return (
        shape_fault(entry, (matrix.rows, matrix.width))
        or (hash_fault(entry, matrix.hash) if matrix.hash else None)
        or (_config_fault(checkpoint, entry) if entry.origin.multipliers and not matrix.hash else None)
        or rows_fault(matrix, pack, entry)
    )


def _config_fault(checkpoint: Checkpoint, entry: TableEntry) -> str | None:
    """What can be told with no row at hand. Of a plain embedding, only the built model knows the shape."""
    if not entry.origin.family:
        return None
    family = family_of(entry.name)
    if not family or not (name := family.table.fullmatch(entry.name)):
        return f"this gramlet does not know the family {entry.origin.family}"
    try:
        rows, width, hashed, _ = family.describe(checkpoint, name, entry.width)
    except GramletError as error:
        return f"the checkpoint describes no such {entry.origin.family} table ({error})"
    return shape_fault(entry, (rows, width)) or (hash_fault(entry, hashed) if hashed else None)


def hash_fault(entry: TableEntry, hashed: LayerHash) -> str | None:
    for label, ours, theirs in (
        ("head sizes", entry.origin.head_sizes, hashed.head_sizes),
        ("multipliers", entry.origin.multipliers, hashed.multipliers),
    ):
        if ours and ours != theirs:
            return f"the hash's {label} are {list(ours)} in the pack and {list(theirs)} in the checkpoint"
    return None


def shape_fault(entry: TableEntry, shape: tuple[int, int]) -> str | None:
    if (entry.rows, entry.width) == shape:
        return None
    return f"it is {entry.rows:,} x {entry.width} in the pack and {shape[0]:,} x {shape[1]} in the checkpoint"


def rows_fault(matrix: Matrix, pack: Pack, entry: TableEntry) -> str | None:
    """The pack must be about as close to the sampled rows as their own encoding is.

    The table's overall error would be a poor yardstick: rare tokens and heavy rows differ widely from it.
    """
    sample, coding = take_sample(matrix, SAMPLE_VALUES), read_coding(pack.path, entry)
    if isinstance(coding.code, Basis):
        coding = replace(
            coding, code=replace(coding.code, analysis=coding.code.inverse())
        )  # once, for all runs
    follows_gap = np.diff(sample.ids, prepend=-2) > 1
    starts = np.flatnonzero(follows_gap | (np.arange(len(sample.ids)) % RUN_ROWS == 0))
    runs = list(zip(np.split(sample.ids, starts[1:]), np.split(sample.rows, starts[1:]), strict=True))
    expected = np.array(
        [cpu.encode(replace(coding, exact=None), rows, int(ids[0])).squared_error for ids, rows in runs]
    )
    original = sample.rows.astype(np.float64)
    found = np.add.reduceat(np.square(pack[entry.name].lookup(sample.ids) - original).sum(axis=1), starts)
    energy = np.add.reduceat(np.square(original).sum(axis=1), starts)
    rounding = rounding_error(matrix.pieces[0].tensor.dtype) + rounding_error(entry.origin.tensors[0].dtype)
    allowed = REQUANTISATION_ERROR + min(ROUNDING_MARGIN * rounding, MAX_ROUNDING)
    slack = allowed * np.maximum(energy, energy.mean())  # FP8 flushes faint rows to zero

    def describe(rows: str, run: int | slice) -> str:
        for block in np.unique(sample.ids // entry.block_rows).tolist():  # or is the pack damaged?
            for tier in range(len(entry.tiers)):
                parts.read_block(pack.path, entry, tier, block)
        scale = np.sum(energy[run]) or 1.0
        return (
            f"{rows} differ by a relative error of {np.sum(found[run]) / scale:.3g}, "
            f"where compression explains {np.sum(expected[run]) / scale:.3g}"
        )

    if not found.sum() <= SAMPLE_MARGIN * expected.sum() + allowed * energy.sum():
        return describe(f"{len(sample.ids):,} sampled rows", slice(None))
    for run in np.flatnonzero(found > RUN_MARGIN * expected + slack):
        ids = runs[run][0]
        return describe(f"rows {ids[0]:,} to {ids[-1]:,}", int(run))
    return None
