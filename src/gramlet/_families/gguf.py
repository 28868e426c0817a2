"""What the families share in a GGUF: one tensor that holds their tables end to end, and keys for the hash."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gramlet._errors import GramletError
from gramlet._families.family import Described
from gramlet._sources.gguf.splits import ARCHITECTURE, HEAD, SCALE, TABLE
from gramlet._sources.hashing import MAX_HEADS, LayerHash
from gramlet._sources.matrix import Matrix, Piece, read_piece
from gramlet._sources.tensors import Checkpoint
from gramlet._util.arguments import whole_number, whole_numbers


@dataclass(frozen=True)
class GgufFamily:
    name: str  # as packs record it
    # The tables that a GGUF should hold, in order, with their minimum row counts; none for another family.
    describe: Callable[[Checkpoint], dict[str, Described]]
    builds: Mapping[str, str]  # by architecture: the earliest llama.cpp that is known to run it on a pack
    readers: Callable[[Checkpoint, str], list[str]] | None = None  # as a `Family` has them
    read: Callable[[Checkpoint, str], Piece] = read_piece  # reads a table that has its own tensor
    takes_scale: bool = False  # whether llama.cpp multiplies its rows by a SCALE, if the model has one

    def find_tables(self, model: Checkpoint) -> list[Matrix]:
        tables, matrices, first = self.describe(model), [], 0
        for name, table in tables.items():
            if name in model.names:
                pieces = [self.read(model, name)]
            elif TABLE in model.names:
                pieces = [_rows_of(read_piece(model, TABLE), name, first, table.rows)]
            elif table.hash and any(map(HEAD.fullmatch, model.names)):
                pieces = _heads(model, table.hash)
            else:
                raise GramletError(
                    f"{model} lacks its table, {TABLE}: name a GGUF that has it, or the original checkpoint"
                )
            matrix = Matrix(name, tuple(pieces), self.name, table.hash, table.slices)
            if matrix.rows < table.rows or matrix.width != table.width:
                raise GramletError(
                    f"the keys of {model} ask for {table.rows:,} x {table.width:,}, not {pieces[0].tensor}"
                )
            matrices.append(_unpadded(matrix, table.padding) if table.padding else matrix)
            first += table.rows
        return matrices


def _heads(model: Checkpoint, hashed: LayerHash) -> list[Piece]:
    names = {int(match[1]): name for name in model.names if (match := HEAD.fullmatch(name))}
    if sorted(names) != list(range(len(hashed.head_sizes))):
        raise GramletError(f"{model} has {len(hashed.head_sizes)} hash heads, and not one tensor for each")
    if SCALE in model.names:
        raise GramletError(
            f"{model} has one tensor per hash head, and gramlet cannot tell whether {SCALE} applies to them"
        )
    pieces = [read_piece(model, names[head]) for head in range(len(names))]
    for piece, rows in zip(pieces, hashed.head_sizes, strict=True):
        if piece.rows < rows:
            raise GramletError(f"{piece.tensor} is too short for its hash head, which has {rows:,} rows")
    return list(map(Piece.first, pieces, hashed.head_sizes))


def _unpadded(matrix: Matrix, most: int) -> Matrix:
    """Drop trailing rows of zeros, so that the pack also serves the original checkpoint."""
    used = np.flatnonzero(matrix.read(start := max(0, matrix.rows - most), matrix.rows).any(axis=1))
    rows = start + int(used[-1]) + 1 if len(used) else matrix.rows
    return replace(matrix, pieces=(matrix.pieces[0].first(rows),))


def _rows_of(joined: Piece, name: str, first: int, count: int) -> Piece:
    tensor = joined.tensor
    if first + count > joined.rows:
        raise GramletError(f"{tensor} is too short for its hash, which reaches {first + count:,} rows")
    row_bytes = tensor.size // joined.rows
    offset, shape = tensor.offset + first * row_bytes, (count, tensor.shape[1])
    return replace(
        joined, tensor=replace(tensor, name=name, shape=shape, offset=offset, size=count * row_bytes)
    )


def architecture(model: Checkpoint) -> str:
    return str(model.gguf.get(ARCHITECTURE)) if model.gguf else ""


def key(model: Checkpoint, name: str) -> object:
    """One of the architecture's own keys, or None."""
    return model.gguf.get(f"{architecture(model)}.{name}") if model.gguf else None


def integer(model: Checkpoint, name: str, least: int = 1) -> int:
    return whole_number(key(model, name), f"{architecture(model)}.{name} in {model}", least)


def hashed_tables(model: Checkpoint) -> dict[int, Described]:
    """The table of each layer, from the `ple` keys, which list the constants of one layer after another."""
    if not key(model, "ple.layers"):
        return {}
    layers, multipliers, sizes, offsets = (
        whole_numbers(key(model, f"ple.{name}"), f"{architecture(model)}.ple.{name} in {model}", least)
        for name, least in (
            ("layers", 0),
            ("layer_multipliers", 0),
            ("head_vocab_sizes", 1),
            ("head_offsets", 0),
        )
    )
    order, width = (
        integer(model, "ple.ngram_size", least=2),
        integer(model, "embedding_length_per_layer_input"),
    )
    heads = (order - 1) * integer(model, "ple.heads_per_ngram")
    if (len(multipliers), len(sizes)) != (len(set(layers)) * order, len(layers) * heads) or len(
        sizes
    ) > MAX_HEADS:
        raise GramletError(
            f"the ple keys of {model} disagree on the number of hash heads, or exceed {MAX_HEADS:,}"
        )
    if offsets != (0, *itertools.accumulate(sizes[:-1])):
        raise GramletError(f"ple.head_offsets in {model} is not the running sum of ple.head_vocab_sizes")
    hashes = [
        LayerHash(multipliers[n * order :][:order], sizes[n * heads :][:heads]) for n in range(len(layers))
    ]
    return {layer: Described(sum(h.head_sizes), width, h) for layer, h in zip(layers, hashes, strict=True)}
