"""Gemma's per-layer embeddings: a row for each token, with a slice for each layer."""

import re

from gramlet._errors import GramletError
from gramlet._families import gguf
from gramlet._families.family import Described, Family
from gramlet._sources.config import integer
from gramlet._sources.matrix import Matrix, read_piece
from gramlet._sources.tensors import Checkpoint

TABLE = re.compile(r"(?:.*\.)?embed_tokens_per_layer\.weight")
ARCHITECTURES = ("gemma3n", "gemma4")
TOKEN_EMBEDDING = "token_embd.weight"


def find_tables(checkpoint: Checkpoint) -> list[Matrix]:
    tables = []
    for name in filter(TABLE.fullmatch, checkpoint.names):
        piece = read_piece(checkpoint, name)
        width = piece.tensor.shape[1]
        slices, spare = divmod(width, integer(checkpoint.config, "hidden_size_per_layer_input", width or 1))
        if spare:
            raise GramletError(f"{piece.tensor} does not divide into slices of hidden_size_per_layer_input")
        tables.append(Matrix(name, (piece,), FAMILY.name, slices=slices))
    return tables


def describe(checkpoint: Checkpoint, table: re.Match[str], width: int) -> Described:
    config, layers = checkpoint.config, integer(checkpoint.config, "num_hidden_layers")
    width = layers * integer(config, "hidden_size_per_layer_input")
    return Described(integer(config, "vocab_size_per_layer_input"), width, slices=layers)


def describe_gguf(model: Checkpoint) -> dict[str, Described]:
    if gguf.architecture(model) not in ARCHITECTURES or not gguf.key(
        model, "embedding_length_per_layer_input"
    ):
        return {}  # the larger models have no such table
    if TOKEN_EMBEDDING not in model.names or len(shape := model.tensor(TOKEN_EMBEDDING).shape) != 2:
        raise GramletError(f"{model} has no matrix {TOKEN_EMBEDDING} to tell its vocabulary")
    layers = gguf.integer(model, "block_count")
    width = layers * gguf.integer(model, "embedding_length_per_layer_input")
    return {gguf.TABLE: Described(shape[0], width, slices=layers)}


FAMILY: Family = Family("gemma", TABLE, find_tables, describe)
GGUF = gguf.GgufFamily(FAMILY.name, describe_gguf)
