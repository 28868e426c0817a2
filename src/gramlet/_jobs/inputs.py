"""What calibration and evaluation both make of their arguments."""

import os
from collections.abc import Sequence
from pathlib import Path

from gramlet._checkpoints.config import integer, setting
from gramlet._checkpoints.tensors import Checkpoint
from gramlet._errors import GramletError
from gramlet._pack.pack import Location

DEFAULT_CONTEXT = 512
MAX_TOKENS = 2**24  # observing them takes about 20 bytes a lookup


def as_list(given: Location | Sequence[Location] | None) -> list[Location]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def existing_files(given: Location | Sequence[Location] | None) -> list[Path]:
    paths = list(map(Path, as_list(given)))
    for path in paths:
        if not path.is_file():
            raise GramletError(f"{path} is not a file")
    return paths


def window_length(source: Checkpoint, context: int | None, max_tokens: int) -> int:
    if type(max_tokens) is not int or not 2 <= max_tokens <= MAX_TOKENS:
        raise GramletError(f"max_tokens must be between 2 and {MAX_TOKENS:,}, not {max_tokens!r}")
    longest = setting(source.config, "max_position_embeddings") or setting(
        source.config, "n_positions", MAX_TOKENS
    )
    if context is None:
        return min(DEFAULT_CONTEXT, longest)
    if type(context) is not int or not 4 <= context <= longest:
        raise GramletError(f"context must be between 4 and the model's {longest:,} tokens, not {context!r}")
    return context


def vocabulary_size(source: Checkpoint) -> int:
    return integer(source.config, "vocab_size")
