"""A trained decoder on disk: an ordinary checkpoint folder whose tables have their family's real names."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from gramlet._checkpoints import xgram
from gramlet._checkpoints.config import integer
from gramlet._errors import GramletError
from gramlet._files import sync
from gramlet._memory.architecture import FORMAT_VERSION, MODEL_TYPE
from gramlet._memory.decoder import Decoder
from gramlet._memory.tables import Table, TableEmbedding, unallocated_table

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


def save_decoder(model: Decoder, folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        names = stored_names(model, name)
        tensors.update(zip(names, _split(tensor, len(names)), strict=True))
    write_tensors(tensors, folder / WEIGHTS)
    describe_decoder(model, folder)


def describe_decoder(model: Decoder, folder: Path) -> None:
    """Write all but the weights. config.json comes last, so a folder that has one is whole."""
    write_text(model.tokenizer.to_str(), folder / TOKENIZER)
    eos = model.tokenizer.id_to_token(model.eos)
    for_transformers = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, "pad_token": eos}
    write_json(for_transformers, folder / TOKENIZER_CONFIG)
    write_json(vars(model.config), folder / CONFIG)


def load_decoder(
    folder: str | os.PathLike[str], tables: Mapping[str, Table] | None = None, weights: Path | None = None
) -> Decoder:
    """The model in `folder`, on the CPU in float32, with its tokenizer as `.tokenizer`.

    `tables` stand in for the tables of the same names, which are then neither read nor allocated,
    and need not be in the folder. `weights` is the file of the other tensors, if it is not the folder's own.
    """
    folder = Path(folder)
    config = read_json(folder / CONFIG)
    if config.get("model_type") != MODEL_TYPE:
        raise GramletError(
            f"{folder} holds a {config.get('model_type')!r} model, not one from `gramlet train`"
        )
    if config.get("format_version") != FORMAT_VERSION:
        raise GramletError(
            f"{folder} has checkpoint format {config.get('format_version')!r}, "
            f"but this gramlet reads format {FORMAT_VERSION}: upgrade gramlet"
        )
    with torch.random.fork_rng(devices=[]):  # the initial weights are overwritten; leave the caller's seed be
        model = Decoder(config, read_tokenizer(folder / TOKENIZER), unallocated_table)
    for name, table in (tables or {}).items():
        _replace_table(model, name, table)
    model.load_state_dict(_read_weights(model, weights or folder / WEIGHTS), assign=True)
    if model.xgram:
        model.xgram.check_served_tables()
    return model.eval()


def _replace_table(model: Decoder, name: str, table: Table) -> None:
    embeddings = {
        f"{path}.weight": module for path, module in model.named_modules() if isinstance(module, nn.Embedding)
    }
    if name not in embeddings:
        raise GramletError(f"the model has no table {name}; it has {', '.join(embeddings)}")
    rows, width = embeddings[name].weight.shape
    folded = xgram.TABLE.fullmatch(name)  # its rows are counted once the routing is loaded
    if not folded and (table.rows, table.width) != (rows, width):
        raise GramletError(
            f"{name} is {table.rows:,} x {table.width}, but the model's table is {rows:,} x {width}: "
            "it was made from another table"
        )
    model.set_submodule(name.removesuffix(".weight"), TableEmbedding(table))


def _read_weights(model: Decoder, path: Path) -> dict[str, Tensor]:
    weights = {}
    try:
        with safe_open(path, framework="pt") as file:
            for name, expected in model.state_dict().items():
                pieces = [file.get_tensor(stored) for stored in stored_names(model, name)]
                shapes = [list(piece.shape) for piece in pieces]
                needed = [list(piece.shape) for piece in _split(expected, len(pieces))]
                if shapes != needed:
                    raise GramletError(f"{path} has {name} as {shapes}, but {CONFIG} describes {needed}")
                # A copy, which outlives the file.
                weights[name] = (
                    torch.cat([piece.flatten() for piece in pieces]).view_as(expected).to(expected.dtype)
                )
    except (OSError, SafetensorError) as error:
        raise GramletError(f"cannot load {path}: {error}") from error
    return weights


def _split(tensor: Tensor, parts: int) -> tuple[Tensor, ...]:
    return tensor.tensor_split(parts) if parts > 1 else (tensor,)  # a scalar has no axis to split


def stored_names(model: Decoder, name: str) -> list[str]:
    """Qwen's table is stored as numbered shards; every other tensor is stored whole."""
    if not name.endswith(".ngram_embedding.weight"):
        return [name]
    shards = integer(vars(model.config), "split_ngram_parts")
    return [f"{name.removesuffix('.weight')}.shard_{index}.weight" for index in range(shards)]


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise GramletError(f"cannot read {path} as a tokenizer.json: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise GramletError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise GramletError(f"{path} must hold a JSON object")
    return contents


def write_json(contents: Mapping[str, Any], path: Path) -> None:
    write_text(json.dumps(contents, indent=2) + "\n", path)


def write_text(text: str, path: Path) -> None:
    partial_path(path).write_text(text, encoding="utf-8")
    publish(path)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    partial = partial_path(path)
    partial.touch()
    mode = partial.stat().st_mode  # what the umask allows; safetensors would let only the owner read
    try:
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, partial, {"format": "pt"})
    except SafetensorError as error:
        raise GramletError(f"cannot write {path}: {error}") from error
    partial.chmod(mode)
    publish(path)


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def publish(path: Path) -> None:
    """Move a file written at `partial_path` into place: a kill leaves the old file or the whole new one."""
    sync(partial_path(path))
    partial_path(path).replace(path)
