"""Qwen PLE: one table per memory layer, cut into numbered shards that share one scale."""

import re
from collections import defaultdict

from gramlet._errors import GramletError
from gramlet._families import gguf
from gramlet._families.family import Described, Engines, Family
from gramlet._sources.config import Config, integer, integers, setting
from gramlet._sources.hashing import LayerHash, multiplier_bound, prime_head_sizes
from gramlet._sources.matrix import Matrix, read_piece
from gramlet._sources.tensors import Checkpoint

TABLE = re.compile(r"(.*\.ple_embedding)\.ngram_embedding\.(?:shard_(\d+)\.)?weight")
HASH_TENSORS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
ARCHITECTURE = "qwen4exp"  # in a GGUF
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
SEED_PER_LAYER = 10007


def layer_hash(config: Config, position: int) -> LayerHash:
    """The hash of the memory layer at `position` in the sorted ple_layer_ids, as first initialised."""
    order = integer(config, "ngram_size", 3, least=2)
    heads = (order - 1) * integer(config, "heads_per_ngram", 8)
    sizes = prime_head_sizes(integer(config, "ngram_vocab_size_base"), heads, position)
    bound = multiplier_bound(integer(config, "vocab_size"))
    seed = integer(config, "seed", 1234, least=0) + SEED_PER_LAYER * position
    draws = (_splitmix64(seed + GOLDEN_GAMMA * (age + 1)) % bound for age in range(order))
    return LayerHash(tuple(2 * draw + 1 for draw in draws), sizes)


def _splitmix64(state: int) -> int:
    state = (state + GOLDEN_GAMMA) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def padded_rows(config: Config, hashed: LayerHash, default_step: int = 128) -> int:
    step = integer(config, "make_ngram_vocab_size_divisible_by", default_step)
    return -(-sum(hashed.head_sizes) // step) * step


def stored_hash(checkpoint: Checkpoint, module: str) -> LayerHash | None:
    """The hash that a `ple_embedding` module stores. Loaders prefer it to the computed one."""
    names = [f"{module}.{suffix}" for suffix in HASH_TENSORS]
    if not all(name in checkpoint.names for name in names):
        return None
    multipliers, sizes, offsets = (tuple(checkpoint.tensor(name).integers()) for name in names)
    hashed = LayerHash(multipliers, sizes)
    if not sizes or min(sizes) < 1 or offsets != hashed.offsets:
        raise GramletError(f"{names[2]} is not the running sum of positive {HASH_TENSORS[1]}")
    return hashed


def find_tables(checkpoint: Checkpoint) -> list[Matrix]:
    shards: dict[str, dict[int, str]] = defaultdict(dict)
    for name in checkpoint.names:
        if match := TABLE.fullmatch(name):
            shards[match[1]][int(match[2] or 0)] = name
    if shards and setting(checkpoint.config, "ple_layer_ids") is not None:
        for layer in integers(checkpoint.config, "ple_layer_ids"):  # counted from 1
            if not any(f".layers.{layer - 1}." in f".{module}" for module in shards):
                raise GramletError(f"{checkpoint} lacks the table of layers.{layer - 1}: a shard is missing")
    return [_join(checkpoint, module, shards[module]) for module in sorted(shards)]


def _require_every_file(checkpoint: Checkpoint, table: str) -> None:
    """With neither a config nor a hash, only a file's name can tell that more shards lie elsewhere."""
    files = set(checkpoint.names.values())
    for file in sorted(files):
        if (numbered := re.search(r"-\d+-of-(\d+)\.", file)) and int(numbered[1]) > len(files):
            raise GramletError(
                f"{file} is one of {int(numbered[1])} files, so shards of {table} may be missing: "
                "name the checkpoint's folder, with its config.json"
            )


def _join(checkpoint: Checkpoint, module: str, shards: dict[int, str]) -> Matrix:
    table = f"{module}.ngram_embedding"
    name = f"{table}.weight"
    hashed = stored_hash(checkpoint, module)
    count = max(shards) + 1
    if shards.get(0, name) != name:
        parts = integer(checkpoint.config, "split_ngram_parts", count)
        if not hashed and not checkpoint.config:
            _require_every_file(checkpoint, table)
        if hashed:  # a small table can run out of rows before it runs out of parts
            rows = padded_rows(checkpoint.config, hashed, default_step=1)
            parts = min(parts, -(-rows // max([1, *checkpoint.tensor(shards[0]).shape[:1]])))
        count = max(count, parts)
    if (missing := next((index for index in range(count) if index not in shards), None)) is not None:
        raise GramletError(f"{checkpoint} lacks {table}.shard_{missing}.weight: a shard is missing")
    pieces = tuple(
        read_piece(checkpoint, shards[index], shared_scale=f"{table}.weight_scale") for index in range(count)
    )
    matrix = Matrix(name, pieces, FAMILY.name, hashed)
    # Loaders put shard i at i times the full shard length, so only the tail may be shorter.
    for index, piece in enumerate(pieces):
        if piece.rows != min(pieces[0].rows, max(0, matrix.rows - index * pieces[0].rows)):
            raise GramletError(f"{shards[index]} has {piece.rows:,} rows, but shard 0 has {pieces[0].rows:,}")
    if matrix.hash and matrix.rows < sum(matrix.hash.head_sizes):
        raise GramletError(
            f"{name} has {matrix.rows:,} rows, but its hash reaches {sum(matrix.hash.head_sizes):,}: "
            "a shard is missing"
        )
    return matrix


def describe(checkpoint: Checkpoint, table: re.Match[str], width: int) -> Described:
    config, layer = checkpoint.config, re.search(r"layers\.(\d+)\.", table[1])
    numbers = sorted(integers(config, "ple_layer_ids"))  # counted from 1
    if not layer or int(layer[1]) + 1 not in numbers:
        raise GramletError(f"ple_layer_ids is {numbers}")
    hashed = stored_hash(checkpoint, table[1]) or layer_hash(config, numbers.index(int(layer[1]) + 1))
    heads = len(hashed.head_sizes)
    joined_width = integer(config, "ple_embed_dim", integer(config, "hidden_size", width * heads))
    return Described(padded_rows(config, hashed), joined_width // heads, hashed)


def describe_gguf(model: Checkpoint) -> dict[str, Described]:
    tables = gguf.hashed_tables(model) if gguf.architecture(model) == ARCHITECTURE else {}
    if len(tables) > 1:
        raise GramletError(f"{model} has {len(tables)} memory layers, and llama.cpp runs Qwen with one")
    return dict(zip([gguf.TABLE], tables.values(), strict=False))


def readers(checkpoint: Checkpoint, table: str) -> list[str]:
    if checkpoint.gguf:
        (layer,) = gguf.hashed_tables(checkpoint)
        return [f"blk.{layer}.ple_{part}.weight" for part in ("key", "value")]
    return [f"{table.rpartition('ple_embedding.')[0]}{part}_proj.weight" for part in ("key", "value")]


FAMILY: Family = Family(
    "qwen",
    TABLE,
    find_tables,
    describe,
    readers,
    computed_tensors=HASH_TENSORS,
    engines=Engines(
        {"cuda": ("--no-ple-offload-embedding",), "pinned": ("--ple-offload-embedding",)},
        vllm_splits_by_head=False,
    ),
)
GGUF = gguf.GgufFamily(FAMILY.name, describe_gguf, readers)
