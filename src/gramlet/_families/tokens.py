"""Recognize "token tables", a model's token embedding and output head, from its headers and config."""

import re
from collections.abc import Mapping

from gramlet._sources.config import DECODER_TYPE, setting
from gramlet._sources.leaves import matrix_name
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint

EMBEDDING = re.compile(
    r"(?:.*\.)?(?:embed_tokens|wte|word_embeddings?|shared|embed_in|tok(?:en)?_emb(?:d|eddings?)?)\.weight"
)
HEAD = re.compile(r"(?:.*\.)?(?:lm_head|embed_out|predictions\.decoder|lm_head\.decoder)\.weight")
# These names count only for a matrix with a row for each token.
LIKE_AN_EMBEDDING = re.compile(r"(?:.*\.)?(?!\w*(?:pos|type|segment))\w*emb\w*(?:\.weight)?")
LIKE_A_HEAD = re.compile(r"(?:\D*\.)?(?:head|output|output_layer|output_projection|proj_out)\.weight")
GGUF_HEAD = "output.weight"
HEADED_ARCHITECTURE = re.compile(r".*(?:LM|LMHead\w*|Generation|PreTraining|EncoderDecoderModel)")


def token_embeddings(checkpoint: Checkpoint) -> list[str]:
    """The names of the token embeddings. An encoder and a decoder may each have one."""
    return [name for name in _names(checkpoint) if _is(checkpoint, name, EMBEDDING, LIKE_AN_EMBEDDING)]


def is_token_table(checkpoint: Checkpoint, table: Matrix) -> bool:
    return not table.family and (
        _is(checkpoint, table.name, EMBEDDING, LIKE_AN_EMBEDDING) or _is_own_head(checkpoint, table.name)
    )


def is_head(checkpoint: Checkpoint, table: Matrix) -> bool:
    """Whether the model's logits come from this table. It is True if the checkpoint does not say."""
    if not is_token_table(checkpoint, table):
        return False
    if _is_own_head(checkpoint, table.name):
        return True
    architectures = checkpoint.config.get("architectures")
    if isinstance(architectures, list) and not any(
        HEADED_ARCHITECTURE.fullmatch(str(a)) for a in architectures
    ):
        return False
    has_own_head = any(_is_own_head(checkpoint, name) for name in _names(checkpoint))
    return bool(setting(checkpoint.config, "tie_word_embeddings", not has_own_head))


def _is_own_head(checkpoint: Checkpoint, name: str) -> bool:
    return name == GGUF_HEAD if checkpoint.gguf else _is(checkpoint, name, HEAD, LIKE_A_HEAD)


def _names(checkpoint: Checkpoint) -> list[str]:
    return list(dict.fromkeys(map(matrix_name, checkpoint.names)))


def _is(checkpoint: Checkpoint, name: str, usual: re.Pattern[str], possible: re.Pattern[str]) -> bool:
    if not (checkpoint.config or checkpoint.gguf or len(checkpoint.modules) > 1):
        return False  # a matrix alone belongs to no model
    if checkpoint.config.get("model_type") == DECODER_TYPE:  # that model reads only its memory from a pack
        return False
    if usual.fullmatch(name):
        return True
    if not (possible.fullmatch(name) and checkpoint.holds(name)):
        return False
    scopes = [checkpoint.config, *(part for part in checkpoint.config.values() if isinstance(part, Mapping))]
    shape = checkpoint.tensor(name).shape
    return len(shape) == 2 and any(scope.get("vocab_size") == shape[0] for scope in scopes)
