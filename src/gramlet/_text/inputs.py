"""What calibration and evaluation both make of their arguments."""

from collections.abc import Sequence
from pathlib import Path

from gramlet._arguments import Location, as_list, whole_number
from gramlet._errors import GramletError
from gramlet._sources.config import setting
from gramlet._sources.tensors import Checkpoint

DEFAULT_CONTEXT = 512
MAX_TOKENS = 2**24  # observing them takes about 20 bytes a lookup


def existing_files(given: Location | Sequence[Location] | None) -> list[Path]:
    paths = list(map(Path, as_list(given)))
    for path in paths:
        if not path.is_file():
            raise GramletError(f"{path} is not a file")
    return paths


def window_length(source: Checkpoint, context: int | None, max_tokens: int) -> int:
    whole_number(max_tokens, "max_tokens", 2, MAX_TOKENS)
    longest = setting(source.config, "max_position_embeddings") or setting(
        source.config, "n_positions", MAX_TOKENS
    )
    if context is None:
        return min(DEFAULT_CONTEXT, longest)
    return whole_number(context, "context", 4, longest)
