"""LongCat: one table per n-gram order and head, added to the token embedding."""

import re

from gramlet._errors import GramletError
from gramlet._families.family import Described, Family
from gramlet._sources.config import Config, integer, setting
from gramlet._sources.hashing import MAX_HEADS
from gramlet._sources.matrix import Matrix, read_piece
from gramlet._sources.tensors import Checkpoint

TABLE = re.compile(r"(?:.*\.)?ngram_embeddings\.embedders\.(\d+)\.weight")


def table_rows(config: Config) -> tuple[int, ...]:
    """The row count of each table, which is also its hash's modulus: order 2's heads first."""
    ratio = setting(config, "ngram_vocab_size_ratio")
    if not isinstance(ratio, int | float) or not 0 < ratio < 2**32:
        raise GramletError(f"config.json needs a positive ngram_vocab_size_ratio, and has {ratio!r}")
    tables = (integer(config, "emb_neighbor_num", least=2) - 1) * integer(config, "emb_split_num")
    if tables > MAX_HEADS:
        raise GramletError(f"config.json asks for {tables:,} n-gram tables; the limit is {MAX_HEADS:,}")
    base = int(ratio * integer(config, "vocab_size"))
    return tuple(base + 2 * index + 1 for index in range(tables))


def find_tables(checkpoint: Checkpoint) -> list[Matrix]:
    names = {int(match[1]): name for name in checkpoint.names if (match := TABLE.fullmatch(name))}
    if not names:
        return []
    configured = setting(checkpoint.config, "ngram_vocab_size_ratio") is not None
    expected = table_rows(checkpoint.config) if configured else ()
    tables = []
    for index in range(max(len(expected), max(names) + 1)):
        if index not in names:
            raise GramletError(f"{checkpoint} lacks ngram_embeddings.embedders.{index}: a shard is missing")
        piece = read_piece(checkpoint, names[index])
        if configured and (piece.rows,) != expected[index : index + 1]:
            raise GramletError(f"{names[index]} has {piece.rows:,} rows, but config.json gives {expected}")
        tables.append(Matrix(names[index], (piece,), FAMILY.name))
    return tables


def describe(checkpoint: Checkpoint, table: re.Match[str], width: int) -> Described:
    config, rows = checkpoint.config, table_rows(checkpoint.config)
    if int(table[1]) >= len(rows):
        raise GramletError(f"config.json has {len(rows)} tables")
    share = integer(config, "hidden_size", width * len(rows)) // len(rows)
    return Described(rows[int(table[1])], integer(config, "ngram_row_width", share))


def readers(checkpoint: Checkpoint, table: str) -> list[str]:
    return [table.replace(".embedders.", ".post_projs.")]


FAMILY: Family = Family("longcat", TABLE, find_tables, describe, readers)
