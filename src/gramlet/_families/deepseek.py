"""DeepSeek Engram: one table per memory layer, FP8 with a power-of-two scale per 32 values."""

import re

import numpy as np

from gramlet._errors import GramletError
from gramlet._families import gguf
from gramlet._families.family import Described, Engines, Family
from gramlet._sources.config import Config, integer, integers, setting
from gramlet._sources.hashing import LayerHash, multiplier_bound, prime_head_sizes
from gramlet._sources.matrix import Matrix, read_piece
from gramlet._sources.tensors import Checkpoint

TABLE = re.compile(r"(?:.*\.)?layers\.(\d+)\.engram\.embed\.weight")
ARCHITECTURE, GGUF_TABLE = "deepseek41", re.compile(r"blk\.(\d{1,9})\.engram_embd\.weight")
SCALE_BLOCK = (1, 32)  # the config's weight_block_size describes the projections, not the tables
SEED_PER_LAYER = 10007


def layer_hash(config: Config, layer_id: int) -> LayerHash:
    """The hash of the memory in block `layer_id` (from 0). Checkpoints do not store it."""
    layer_ids = integers(config, "engram_layer_ids")
    if layer_id not in layer_ids:
        raise GramletError(f"layer {layer_id} has an Engram table, but engram_layer_ids is {layer_ids}")
    order = integer(config, "engram_max_ngram_size", least=2)
    heads = (order - 1) * integer(config, "engram_n_heads")
    sizes = prime_head_sizes(integer(config, "engram_vocab_size"), heads, layer_ids.index(layer_id))
    bound = multiplier_bound(integer(config, "engram_compressed_vocab_size"))
    draws = np.random.default_rng(SEED_PER_LAYER * layer_id).integers(0, bound, order, dtype=np.int64)
    return LayerHash(tuple(2 * int(draw) + 1 for draw in draws), sizes)


def find_tables(checkpoint: Checkpoint) -> list[Matrix]:
    names = {int(match[1]): name for name in checkpoint.names if (match := TABLE.fullmatch(name))}
    config = checkpoint.config
    configured = setting(config, "engram_layer_ids") is not None
    if names and configured and (missing := set(integers(config, "engram_layer_ids")) - set(names)):
        raise GramletError(f"{checkpoint} lacks the Engram table of layer {min(missing)}: a shard is missing")
    tables = []
    for layer_id, name in sorted(names.items()):
        piece = read_piece(checkpoint, name, block=SCALE_BLOCK)
        hashed = layer_hash(config, layer_id) if configured else None
        if hashed and piece.rows != sum(hashed.head_sizes):
            raise GramletError(
                f"{name} has {piece.rows:,} rows, but the heads in its config have {sum(hashed.head_sizes):,}"
            )
        tables.append(Matrix(name, (piece,), FAMILY.name, hashed))
    return tables


def describe(checkpoint: Checkpoint, table: re.Match[str], width: int) -> Described:
    hashed = layer_hash(checkpoint.config, int(table[1]))
    return Described(sum(hashed.head_sizes), integer(checkpoint.config, "engram_head_dim", width), hashed)


def describe_gguf(model: Checkpoint) -> dict[str, Described]:
    """llama.cpp joins the tables in one tensor. Earlier GGUFs have one for each, under these names."""
    apart = {int(match[1]): name for name in model.names if (match := GGUF_TABLE.fullmatch(name))}
    if apart:
        tensors = [read_piece(model, name).tensor for _, name in sorted(apart.items())]
        return {tensor.name: Described(tensor.shape[0], tensor.shape[1]) for tensor in tensors}
    tables = gguf.hashed_tables(model) if gguf.architecture(model) == ARCHITECTURE else {}
    return {f"blk.{layer}.engram_embd.weight": table for layer, table in tables.items()}


def readers(checkpoint: Checkpoint, table: str) -> list[str]:
    """One matrix gives the keys and the value."""
    return [table.replace("engram_embd.", "engram_kv.").replace("engram.embed.", "engram.wkv.")]


FAMILY: Family = Family(
    "deepseek",
    TABLE,
    find_tables,
    describe,
    readers,
    config_key="engram_layer_ids",
    engines=Engines(
        {"cuda": (), "pinned": ("--engram-config", '{"placement": "cpu"}')}, vllm_splits_by_head=True
    ),
)
GGUF = gguf.GgufFamily(FAMILY.name, describe_gguf, readers)
