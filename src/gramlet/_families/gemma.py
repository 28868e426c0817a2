"""Gemma's per-layer embeddings: a row for each token, with a slice for each layer."""

from gramlet._errors import GramletError
from gramlet._families import gguf
from gramlet._families.family import Described
from gramlet._sources.tensors import Checkpoint

ARCHITECTURES = ("gemma3n", "gemma4")
TOKEN_EMBEDDING = "token_embd.weight"


def describe_gguf(model: Checkpoint) -> dict[str, Described]:
    if gguf.architecture(model) not in ARCHITECTURES or not gguf.key(
        model, "embedding_length_per_layer_input"
    ):
        return {}  # the larger models have no such table
    if TOKEN_EMBEDDING not in model.names or len(shape := model.tensor(TOKEN_EMBEDDING).shape) != 2:
        raise GramletError(f"{model} has no matrix {TOKEN_EMBEDDING} to tell its vocabulary")
    width = gguf.integer(model, "block_count") * gguf.integer(model, "embedding_length_per_layer_input")
    return {gguf.TABLE: Described(shape[0], width)}


GGUF = gguf.GgufFamily("gemma", describe_gguf)
