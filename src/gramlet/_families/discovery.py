"""Choose the tables of a checkpoint."""

import difflib
from collections.abc import Sequence

from gramlet._errors import GramletError
from gramlet._families import deepseek, gemma, longcat, qwen, xgram
from gramlet._families.family import Family
from gramlet._families.gguf import GgufFamily
from gramlet._sources.matrix import Matrix, read_piece
from gramlet._sources.tensors import FLOATS, FP8, READABLE, Checkpoint, Tensor

FAMILIES = (deepseek.FAMILY, qwen.FAMILY, longcat.FAMILY, gemma.FAMILY, xgram.FAMILY)
GGUF_FAMILIES = (deepseek.GGUF, qwen.GGUF, gemma.GGUF)  # those that llama.cpp runs
CANDIDATES_SHOWN = 8


def find_tables(checkpoint: Checkpoint, names: Sequence[str] = ()) -> list[Matrix]:
    """The named matrices; without names, a known family's tables or the checkpoint's only matrix."""
    if names:
        return [_named(checkpoint, name) for name in dict.fromkeys(names)]
    if tables := family_tables(checkpoint):
        return tables
    matrices = _matrices(checkpoint)
    if (
        len(matrices) == 1
        and not checkpoint.config
        and set(checkpoint.names.values()) <= set(checkpoint.store.files)
    ):
        return [_named(checkpoint, matrices[0].name)]
    raise GramletError(f"no n-gram table found in {checkpoint}; {_candidates(matrices)}")


def family_tables(checkpoint: Checkpoint) -> list[Matrix]:
    families = GGUF_FAMILIES if checkpoint.gguf else FAMILIES
    return [table for family in families for table in family.find_tables(checkpoint)]


def family_of(table: str) -> Family | None:
    """The family that names a table so."""
    return next((family for family in FAMILIES if family.table.fullmatch(table)), None)


def readers_of(checkpoint: Checkpoint, table: Matrix) -> list[str]:
    """The weights that multiply a table's rows; none if its family does not say."""
    families = GGUF_FAMILIES if checkpoint.gguf else FAMILIES
    readers = next((family.readers for family in families if family.name == table.family), None)
    return readers(checkpoint, table.name) if readers else []


def _named(checkpoint: Checkpoint, name: str) -> Matrix:
    family: Family | GgufFamily | None
    if checkpoint.gguf:
        family = next((family for family in GGUF_FAMILIES if name in family.describe(checkpoint)), None)
    else:
        family = family_of(name)
    if family:
        for table in family.find_tables(checkpoint):
            if table.name == name:
                return table
    if name not in checkpoint.names:
        close = difflib.get_close_matches(name, checkpoint.names, n=1, cutoff=0.8)
        hint = f"did you mean {close[0]}?" if close else _candidates(_matrices(checkpoint))
        raise GramletError(f"{checkpoint} has no tensor {name}; {hint}")
    return Matrix(name, (read_piece(checkpoint, name),))


def _matrices(checkpoint: Checkpoint) -> list[Tensor]:
    """Every readable matrix at hand but the scales, tallest first."""
    present = set(checkpoint.store.files)
    tensors = [checkpoint.tensor(name) for name, file in checkpoint.names.items() if file in present]
    matrices = [
        tensor
        for tensor in tensors
        if len(tensor.shape) == 2
        and tensor.dtype in READABLE
        and not tensor.name.endswith(("scale", "scale_inv"))
    ]
    return sorted(matrices, key=lambda tensor: -tensor.shape[0])


def _candidates(matrices: list[Tensor]) -> str:
    if not matrices:
        return f"it holds no matrix of {', '.join(FLOATS | FP8)}"
    listed = "".join(f"\n  {tensor}" for tensor in matrices[:CANDIDATES_SHOWN])
    more = f"\n  and {len(matrices) - CANDIDATES_SHOWN} more" if len(matrices) > CANDIDATES_SHOWN else ""
    return f"name a matrix with --tensor:{listed}{more}"
