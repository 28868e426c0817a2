"""Was a pack made from this checkpoint's tables?

One pack serves every quantisation of a backbone, so file hashes cannot say. Shapes, hash constants and a
sample of rows can.
"""

import re
from collections.abc import Mapping

import numpy as np

from gramlet._checkpoints import deepseek, longcat, qwen, xgram
from gramlet._checkpoints.config import integer, integers
from gramlet._checkpoints.discovery import FAMILIES, find_tables
from gramlet._checkpoints.hashing import LayerHash
from gramlet._checkpoints.matrix import Matrix
from gramlet._checkpoints.scales import SCALE_SUFFIXES
from gramlet._checkpoints.tensors import FLOATS, FP8, Checkpoint
from gramlet._convert.sampling import take_sample
from gramlet._errors import GramletError
from gramlet._kernels import cpu
from gramlet._pack import parts
from gramlet._pack.manifest import TableEntry
from gramlet._pack.pack import Pack

SAMPLE_VALUES = 2**19
RUN_ROWS = 64  # judged together, so that one foreign shard cannot hide in the average
# Encoding a slightly different row gives a different error; these bound the ratio, for a run and for all.
RUN_MARGIN, SAMPLE_MARGIN = 2.0, 1.2
REQUANTISATION_ERROR = 0.004  # of the rows' energy: E5M2 costs 0.003, and E4M3 0.0007


def table_tensors(checkpoint: Checkpoint, table: str) -> list[str]:
    """The tensors that hold `table` in any quantisation: shards, scales and codes."""
    module = table.removesuffix("weight")
    if any(family.TABLE.fullmatch(table) for family in FAMILIES):
        return [name for name in checkpoint.names if name.startswith(module)]
    # Some plain embeddings have parameters of their own, such as a norm.
    names = (table, *(module + suffix for suffix in SCALE_SUFFIXES))
    return [name for name in names if name in checkpoint.names]


def check_match(
    checkpoint: Checkpoint,
    pack: Pack,
    trust_pack: bool = False,
    kept_in_pack: Mapping[str, str] | None = None,
) -> None:
    """Raise unless each table of `pack` fits `checkpoint`. `trust_pack` waives only unreadable rows.

    `kept_in_pack` gives the id of each table that an attached checkpoint has already been matched with.
    """
    kept_in_pack = kept_in_pack or {}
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
        _shape_fault(entry, (matrix.rows, matrix.width))
        or (_hash_fault(entry, matrix.hash) if matrix.hash else None)
        or (_config_fault(checkpoint, entry) if entry.origin.multipliers and not matrix.hash else None)
        or _rows_fault(matrix, pack, entry)
    )


def _config_fault(checkpoint: Checkpoint, entry: TableEntry) -> str | None:
    """What can be told with no row at hand. Of a plain embedding, only the built model knows the shape."""
    if not entry.origin.family:
        return None
    try:
        shape, hashed = _configured_layout(checkpoint, entry)
    except GramletError as error:
        return f"the checkpoint describes no such {entry.origin.family} table ({error})"
    return _shape_fault(entry, shape) or (_hash_fault(entry, hashed) if hashed else None)


def _configured_layout(checkpoint: Checkpoint, entry: TableEntry) -> tuple[tuple[int, int], LayerHash | None]:
    config = checkpoint.config
    if match := deepseek.TABLE.fullmatch(entry.name):
        hashed = deepseek.layer_hash(config, int(match[1]))
        return (sum(hashed.head_sizes), integer(config, "engram_head_dim", entry.width)), hashed
    if xgram.TABLE.fullmatch(entry.name):  # the width is held against the model, once that is built
        return (len(xgram.read_routing(checkpoint).folds.rows), entry.width), None
    if match := longcat.TABLE.fullmatch(entry.name):
        rows = longcat.table_rows(config)
        if int(match[1]) >= len(rows):
            raise GramletError(f"config.json has {len(rows)} tables")
        width = integer(config, "hidden_size", entry.width * len(rows)) // len(rows)
        return (rows[int(match[1])], integer(config, "ngram_row_width", width)), None
    match, layer = qwen.TABLE.fullmatch(entry.name), re.search(r"layers\.(\d+)\.", entry.name)
    if not match or not layer:
        raise GramletError("this gramlet does not know the family")
    number, numbers = int(layer[1]) + 1, sorted(integers(config, "ple_layer_ids"))  # counted from 1
    if number not in numbers:
        raise GramletError(f"ple_layer_ids is {numbers}")
    hashed = qwen.stored_hash(checkpoint, match[1]) or qwen.layer_hash(config, numbers.index(number))
    heads, step = len(hashed.head_sizes), integer(config, "make_ngram_vocab_size_divisible_by", 128)
    joined_width = integer(config, "ple_embed_dim", integer(config, "hidden_size", entry.width * heads))
    return (-(-sum(hashed.head_sizes) // step) * step, joined_width // heads), hashed


def _hash_fault(entry: TableEntry, hashed: LayerHash) -> str | None:
    for label, ours, theirs in (
        ("head sizes", entry.origin.head_sizes, hashed.head_sizes),
        ("multipliers", entry.origin.multipliers, hashed.multipliers),
    ):
        if ours and ours != theirs:
            return f"the hash's {label} are {list(ours)} in the pack and {list(theirs)} in the checkpoint"
    return None


def _shape_fault(entry: TableEntry, shape: tuple[int, int]) -> str | None:
    if (entry.rows, entry.width) == shape:
        return None
    return f"it is {entry.rows:,} x {entry.width} in the pack and {shape[0]:,} x {shape[1]} in the checkpoint"


def _rows_fault(matrix: Matrix, pack: Pack, entry: TableEntry) -> str | None:
    """The pack must be about as close to the sampled rows as their own encoding is.

    The table's overall error would be a poor yardstick: rare tokens and heavy rows differ widely from it.
    """
    sample, means = take_sample(matrix, SAMPLE_VALUES), parts.read_means(pack.path, entry)
    follows_gap = np.diff(sample.ids, prepend=-2) > 1
    starts = np.flatnonzero(follows_gap | (np.arange(len(sample.ids)) % RUN_ROWS == 0))
    runs = list(zip(np.split(sample.ids, starts[1:]), np.split(sample.rows, starts[1:]), strict=True))
    expected = np.array(
        [
            cpu.encode(entry.program, entry.search, means, rows, int(ids[0])).squared_error
            for ids, rows in runs
        ]
    )
    original = sample.rows.astype(np.float64)
    found = np.add.reduceat(np.square(pack[entry.name].lookup(sample.ids) - original).sum(axis=1), starts)
    energy = np.add.reduceat(np.square(original).sum(axis=1), starts)
    slack = REQUANTISATION_ERROR * np.maximum(energy, energy.mean())  # FP8 flushes faint rows to zero

    def describe(rows: str, run: int | slice) -> str:
        for block in np.unique(sample.ids // entry.block_rows).tolist():  # or is the pack damaged?
            for tier in range(len(entry.tiers)):
                parts.read_block(pack.path, entry, tier, block)
        scale = np.sum(energy[run]) or 1.0
        return (
            f"{rows} differ by a relative error of {np.sum(found[run]) / scale:.3g}, "
            f"where compression explains {np.sum(expected[run]) / scale:.3g}"
        )

    if not found.sum() <= SAMPLE_MARGIN * expected.sum() + REQUANTISATION_ERROR * energy.sum():
        return describe(f"{len(sample.ids):,} sampled rows", slice(None))
    for run in np.flatnonzero(found > RUN_MARGIN * expected + slack):
        ids = runs[run][0]
        return describe(f"rows {ids[0]:,} to {ids[-1]:,}", int(run))
    return None
