"""An attached model is a backbone and the pack that was matched to it. The manual lists its files.

Guards stop other loaders from running it without its tables. A checkpoint's index and config each name a file
that does not exist. A GGUF lacks a split, and has a changed architecture name.
"""

import json
from pathlib import Path
from typing import Any, NoReturn

from gramlet._errors import GramletError
from gramlet._pack.manifest import MANIFEST, PACK_FOLDER, Manifest, read_manifest
from gramlet._pack.pack import Pack, up_to
from gramlet._sources.config import setting
from gramlet._sources.gguf import splits
from gramlet._sources.gguf.header import Value
from gramlet._sources.stores import fetch_all
from gramlet._sources.tensors import INDEX_SUFFIX, Checkpoint
from gramlet._util.files import json_object, read_json

ATTACHMENT, VERSION, GGUF_VERSION = "ngram_pack", 1, 2
# Unmodified loaders run even if a table is missing, but they reject an index that lists a missing file.
GUARD_TENSOR, GUARD_FILE = "ngram_pack", "tables-are-in-a-pack--load-with-gramlet.safetensors"
# MLX's loaders ignore that file. But they always reject a config that names a missing Python file.
CODE, GUARD_CODE = "model_file", "tables-are-in-a-pack--load-with-gramlet.py"
INDEX, LEFT_OUT = f"model{INDEX_SUFFIX}", "replaced_tensors.json"
UNLISTED = "unlisted_files"  # in the metadata of the index


def with_attachment(config: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Change `config` in place into that of a checkpoint whose pack has this manifest."""
    config.pop("transformers_weights", None)  # it would make transformers skip the index
    lift_code_guard(config)
    config.pop(ATTACHMENT, None)
    tables = {entry.name: entry.id for entry in manifest.tables}
    own_code = {CODE: config[CODE]} if config.get(CODE) else {}
    text_model_of(config)[ATTACHMENT] = {"version": VERSION, "path": PACK_FOLDER, "tables": tables} | own_code
    config[CODE] = GUARD_CODE
    return config


def lift_code_guard(config: dict[str, Any]) -> None:
    """Remove the guard from `config`, and restore the source's own `model_file` if it had one."""
    if config.get(CODE) == GUARD_CODE:
        del config[CODE]
        match setting(config, ATTACHMENT):
            case dict(attachment) if CODE in attachment:
                config[CODE] = attachment[CODE]


def is_attached_folder(folder: Path) -> bool:
    """Whether the guard or the config says so. Either is enough, in case the other has been lost."""
    if not (folder / INDEX).is_file():
        return False
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return has_guard(folder) or setting(config, ATTACHMENT) is not None


def has_guard(folder: Path) -> bool:
    """Whether the index has the guard. It parses nothing, so another model's odd index causes no error."""
    return (folder / INDEX).is_file() and GUARD_FILE.encode() in (folder / INDEX).read_bytes()


def attached_tables(checkpoint: Checkpoint) -> dict[str, str]:
    """The id of each table that `checkpoint` keeps in its pack. It is empty for an ordinary checkpoint."""
    match setting(checkpoint.config, ATTACHMENT):
        case None if GUARD_TENSOR not in checkpoint.names:
            return {}
        case {"version": int(version)} if version > VERSION:
            _refuse_newer(checkpoint, version, VERSION)
        case {"version": 1, "path": path, "tables": dict(tables)} if path == PACK_FOLDER and tables:
            return tables
    raise GramletError(f"{ATTACHMENT} in the config.json of {checkpoint} is damaged: attach the pack again")


def attachment_keys(pack: Pack) -> dict[str, Value]:
    """The keys that mark a GGUF as attached to `pack`."""
    tables = [entry.id for entry in pack.manifest.tables]
    return {splits.ATTACHMENT: Value.text(json.dumps({"version": GGUF_VERSION, "tables": tables}))}


def attached_ids(model: Checkpoint) -> list[str]:
    """The ids of the tables in a GGUF's own pack. It is empty for an ordinary GGUF."""
    if not model.gguf or splits.ATTACHMENT not in model.gguf.keys:
        return []
    match json_object(str(model.gguf.get(splits.ATTACHMENT)), f"{splits.ATTACHMENT} in {model}"):
        case {"version": int(version)} if version > GGUF_VERSION:
            _refuse_newer(model, version, GGUF_VERSION)
        case {"version": 1 | 2, "tables": list(tables)} if tables:
            return tables
    raise GramletError(f"{splits.ATTACHMENT} in {model} is damaged: attach the pack again")


def _refuse_newer(model: Checkpoint, version: int, known: int) -> NoReturn:
    raise GramletError(
        f"{model} was attached in the newer format version {version}, and this gramlet reads "
        f"up to {known}: upgrade gramlet"
    )


def added_rows_name(table: str) -> str:
    """The name of the backbone's tensor that holds the rows of tokens that were added later."""
    return f"{ATTACHMENT}.{table}.added_rows"


def text_model_of(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that holds the attachment."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def attached_pack(checkpoint: Checkpoint, threads: int | None = None, level: int | None = None) -> Pack:
    """The pack of an attached model, which must still be the one that was matched to it."""
    if not (tables := attached_ids(checkpoint) or attached_tables(checkpoint)):
        raise GramletError(f"{checkpoint} is not attached to a pack: see `gramlet attach`")
    folder = checkpoint.store.fetch(f"{PACK_FOLDER}/{MANIFEST}").parent
    manifest = read_manifest(folder)
    held = {entry.name: entry.id for entry in manifest.tables}
    if tables != (list(held.values()) if checkpoint.gguf else held):
        raise GramletError(f"{folder} is not the pack that was attached to {checkpoint}: attach it again")
    stored = (file.removeprefix(f"{PACK_FOLDER}/") for file in checkpoint.store.files)
    wanted = up_to(level, manifest).files_among(stored)
    fetch_all(checkpoint.store, (f"{PACK_FOLDER}/{file}" for file in wanted))
    return Pack(folder, threads, level)
