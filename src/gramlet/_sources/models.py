"""A checkpoint that is a whole model: its config and tokenizer, and where an adapter's base lies."""

import os
from pathlib import Path

from gramlet._arguments import Location
from gramlet._errors import GramletError
from gramlet._sources.config import ADAPTER_TYPE
from gramlet._sources.stores import LocalStore
from gramlet._sources.tensors import Checkpoint

SIDE_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".md")


def open_model(checkpoint: Location, revision: str | None = None) -> Checkpoint:
    return require_config(Checkpoint(checkpoint, revision))


def require_config(opened: Checkpoint) -> Checkpoint:
    if opened.gguf:
        raise GramletError(f"{opened} is a GGUF, which only llama.cpp runs: see `gramlet run`")
    if not opened.config:
        raise GramletError(f"{opened} has no config.json: a model is a checkpoint folder or a Hub id")
    return opened


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Configs, tokenizer, chat template and licence: all but weights, in any format."""
    store = checkpoint.store
    return [
        file
        for file in store.files
        if (file.endswith(SIDE_FILES) or file.startswith(("LICENSE", "NOTICE")))
        and not (file.endswith(".index.json") or file.startswith(".") or "/" in file)
        and not (isinstance(store, LocalStore) and (store.folder / file).is_dir())
    ]


def fetch_side_files(checkpoint: Checkpoint) -> Path:
    """Returns their folder."""
    for file in side_files(checkpoint):
        checkpoint.store.fetch(file)
    return checkpoint.store.fetch("config.json").parent


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == ADAPTER_TYPE


def portable_name(base: str, adapter: Path) -> str:
    """An adapter names a local base by the way there, which holds when both move, and on other machines."""
    if not Path(base).is_absolute():
        return base
    way = os.path.relpath(base, adapter.resolve())
    return way if way.startswith(".") else f"./{way}"  # no Hub id starts with a dot


def located_name(base: str, adapter: Path) -> str:
    """Undoes `portable_name`."""
    return str((adapter / base).resolve()) if base.startswith(".") else base
