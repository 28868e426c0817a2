"""Is a table its model's token embedding, and its output head too? Told from headers and the config alone."""

import re
import shlex

from gramlet._sources.config import setting
from gramlet._sources.matrix import Matrix
from gramlet._sources.tensors import Checkpoint

HEADED_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
OWN_HEAD = re.compile(r"(?:.*\.)?(?:lm_head|embed_out|predictions\.decoder)\.weight|output\.weight")
TEXT_FLAGS = ("--text", "FILE", "--exact-rows", "256")
GGUF_EMBEDDING = "token_embd.weight"


def is_token_table(checkpoint: Checkpoint, table: Matrix) -> bool:
    """Whether a token's id is its row."""
    if checkpoint.gguf:
        return table.name == GGUF_EMBEDDING or table.slices > 1
    return table.slices > 1 or (not table.family and table.rows == setting(checkpoint.config, "vocab_size"))


def is_tied(checkpoint: Checkpoint, table: Matrix) -> bool:
    if table.family or not is_token_table(checkpoint, table):
        return False
    if any(OWN_HEAD.fullmatch(name) for name in checkpoint.names if name != table.name):
        return False
    architectures = checkpoint.config.get("architectures")
    has_head = isinstance(architectures, list) and any(
        str(name).endswith(HEADED_ARCHITECTURES) for name in architectures
    )
    return bool(checkpoint.gguf) or (has_head and setting(checkpoint.config, "tie_word_embeddings", True))


def tied_advice(
    checkpoint: Checkpoint, table: Matrix, out: object = "pack", revision: str | None = None
) -> str:
    advice = f"{table.name} is also the model's output head, where a small row error can cost much."
    if checkpoint.gguf:
        return f"{advice} Compress it from the original checkpoint, with --text and --exact-rows"
    command = ["gramlet", "compress", str(checkpoint), str(out), "--tensor", table.name]
    command += ["--revision", revision] if revision else []
    return f"{advice} Code it for the model:\n  {shlex.join([*command, *TEXT_FLAGS])}"
