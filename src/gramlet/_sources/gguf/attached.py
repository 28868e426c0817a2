"""An attached GGUF: a backbone in numbered splits, of which the last is absent, and the pack for its table.

model.gguf            the source's keys, with `gramlet.attachment`; and its first split's tensors
backbone-*.gguf       the source's other splits
pack/

Stock llama.cpp refuses it for want of that split. `gramlet run` supplies a stand-in for it.
"""

import json

from gramlet._errors import GramletError
from gramlet._files import json_object
from gramlet._pack.manifest import MANIFEST, PACK_FOLDER, read_manifest
from gramlet._pack.pack import Pack, up_to
from gramlet._sources.gguf.header import Value
from gramlet._sources.gguf.splits import ATTACHMENT
from gramlet._sources.stores import fetch_all
from gramlet._sources.tensors import Checkpoint

VERSION = 1


def attachment_keys(pack: Pack) -> dict[str, Value]:
    tables = [entry.id for entry in pack._manifest.tables]
    return {ATTACHMENT: Value.text(json.dumps({"version": VERSION, "tables": tables}))}


def attached_ids(model: Checkpoint) -> list[str]:
    """Of the tables in the model's own pack; none if it is not an attached GGUF."""
    if not model.gguf or ATTACHMENT not in model.gguf.keys:
        return []
    match json_object(str(model.gguf.get(ATTACHMENT)), f"{ATTACHMENT} in {model}"):
        case {"version": int(version)} if version > VERSION:
            raise GramletError(
                f"{model} was attached in the newer format version {version}, and this gramlet reads "
                f"up to {VERSION}: upgrade gramlet"
            )
        case {"version": 1, "tables": list(tables)} if tables:
            return tables
    raise GramletError(f"{ATTACHMENT} in {model} is damaged: attach the pack again")


def own_pack(model: Checkpoint, threads: int | None = None, level: int | None = None) -> Pack:
    """The pack of an attached GGUF, which must still be the one that was matched to it."""
    if not (ids := attached_ids(model)):
        raise GramletError(f"{model} is not attached to a pack: see `gramlet attach`")
    folder = model.store.fetch(f"{PACK_FOLDER}/{MANIFEST}").parent
    manifest = read_manifest(folder)
    if [entry.id for entry in manifest.tables] != ids:
        raise GramletError(f"{folder} is not the pack that was attached to {model}: attach it again")
    stored = (file.removeprefix(f"{PACK_FOLDER}/") for file in model.store.files)
    fetch_all(model.store, (f"{PACK_FOLDER}/{file}" for file in up_to(level, manifest).files_among(stored)))
    return Pack(folder, threads, level)
