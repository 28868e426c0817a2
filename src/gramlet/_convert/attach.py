"""A checkpoint less its tables, and the attached checkpoint that joins it to a pack.

config.json                    the source's, with `ngram_pack` among the keys of the text model
model.safetensors.index.json   the backbone, and a guard
backbone-*.safetensors
pack/
"""

import copy
import fnmatch
import json
import math
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gramlet._checkpoints.config import Config, setting
from gramlet._checkpoints.stores import LocalStore
from gramlet._checkpoints.tensors import INDEX_SUFFIX, Checkpoint, Tensor
from gramlet._convert.matching import check_match, table_tensors
from gramlet._errors import GramletError
from gramlet._files import TensorSpec, explain_full_disk, require_space, safetensors_layout, sync, write_at
from gramlet._hub import hub_errors
from gramlet._pack.manifest import CALIBRATIONS, MANIFEST, read_manifest
from gramlet._pack.pack import Location, Pack, open_pack, up_to
from gramlet._progress import Odometer, Progress

ATTACHMENT, VERSION, PACK_FOLDER = "ngram_pack", 1, "pack"
# Stock loaders run on a table that is merely absent, but all refuse an index that lists an absent file.
GUARD_TENSOR, GUARD_FILE = "ngram_pack", "tables-are-in-a-pack--load-with-gramlet.safetensors"
SIDE_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".md")
COPY_BYTES = 2**26


def attach(
    checkpoint: Location,
    pack: Location,
    out: Location,
    *,
    level: int | None = None,
    revision: str | None = None,
    trust_pack: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Make the folder `out` a checkpoint that runs on `pack`, and return it.

    The backbone and the pack are linked and the original tables are left out. Only gramlet loads the result.

    Args:
        checkpoint, pack: folders or Hub ids.
        out: a new or empty folder. It appears whole or not at all.
        level: 1 links a ladder's first level alone, to be loaded with `bits_read=1`.
        revision: a branch, tag or commit, for a checkpoint on the Hub.
        trust_pack: accept the pack although the checkpoint's rows are absent or unreadable.
        progress: called with the bytes of the backbone done, and its bytes in all.
    """
    target = Path(out).resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise GramletError(f"{out} exists: attach needs a new or empty folder")
    source, opened = open_model(checkpoint, revision), open_pack(pack, level=level)
    backbone = Backbone(source, opened)
    check_match(source, opened, trust_pack, attached_tables(source))
    if left := [name for name in attached_tables(source) if name not in opened]:
        raise GramletError(f"{source} keeps {left[0]} in its own pack, and {opened.path} does not have it")
    require_space(target, backbone.bytes_to_copy)

    with explain_full_disk(target, "free some space, then run the command again"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{target.name}.unfinished-", dir=target.parent) as scratch:
            folder = Path(scratch, target.name)
            (folder / PACK_FOLDER).mkdir(parents=True)
            for file in side_files(source):
                shutil.copyfile(fetch(source, file), folder / file)
            calibrations = (path.name for path in opened.path.glob(CALIBRATIONS))
            for file in (MANIFEST, *opened._manifest.files, *calibrations):
                _link(opened.path / file, folder / PACK_FOLDER / file)
            weight_map = _place_backbone(backbone, folder, progress)
            index = {"metadata": {"total_size": backbone.bytes}, "weight_map": weight_map}
            _write_json(index, folder / f"model{INDEX_SUFFIX}")
            _write_json(_attached_config(source.config, opened), folder / "config.json")
            folder.replace(target)
    return Path(out)


def open_model(checkpoint: Location, revision: str | None = None) -> Checkpoint:
    opened = Checkpoint(checkpoint, revision)
    if not opened.config:
        raise GramletError(f"{opened} has no config.json: a model is a checkpoint folder or a Hub id")
    return opened


def attached_tables(checkpoint: Checkpoint) -> dict[str, str]:
    """The id of each table that `checkpoint` keeps in its pack; none if it is not an attached one."""
    match setting(checkpoint.config, ATTACHMENT):
        case None if GUARD_TENSOR not in checkpoint.names:
            return {}
        case {"version": int(version)} if version > VERSION:
            raise GramletError(
                f"{checkpoint} was attached in the newer format version {version}, and this gramlet reads "
                f"up to {VERSION}: upgrade gramlet"
            )
        case {"version": 1, "path": path, "tables": dict(tables)} if path == PACK_FOLDER and tables:
            return tables
    raise GramletError(f"{ATTACHMENT} in the config.json of {checkpoint} is damaged: attach the pack again")


def attached_pack(checkpoint: Checkpoint, threads: int | None = None, level: int | None = None) -> Pack:
    """The pack of an attached checkpoint, which must still be the one that was matched to it."""
    tables = attached_tables(checkpoint)
    folder = fetch(checkpoint, f"{PACK_FOLDER}/{MANIFEST}").parent
    manifest = read_manifest(folder)
    if {entry.name: entry.id for entry in manifest.tables} != tables:
        raise GramletError(f"{folder} is not the pack that was attached to {checkpoint}: attach it again")
    stored = (file.removeprefix(f"{PACK_FOLDER}/") for file in checkpoint.store.files)
    for file in (*up_to(level, manifest).files, *fnmatch.filter(stored, CALIBRATIONS)):
        fetch(checkpoint, f"{PACK_FOLDER}/{file}")
    return Pack(folder, threads, level)


class Backbone:
    """The tensors of a checkpoint other than those of `tables`, file by file."""

    def __init__(self, checkpoint: Checkpoint, tables: Iterable[str]) -> None:
        self.checkpoint = checkpoint
        left_out = {GUARD_TENSOR, *(name for table in tables for name in table_tensors(checkpoint, table))}
        self.files: dict[str, list[Tensor]] = defaultdict(list)
        for name, file in checkpoint.names.items():
            if name not in left_out:
                self.files[file].append(checkpoint.tensor(name))

    def is_whole(self, file: str) -> bool:
        """Whether the file holds nothing else."""
        return len(self.files[file]) == len(self.checkpoint.header(file))

    def bytes_in(self, file: str) -> int:
        return sum(tensor.size for tensor in self.files[file])

    @property
    def bytes(self) -> int:
        return sum(map(self.bytes_in, self.files))

    @property
    def bytes_to_copy(self) -> int:
        return sum(self.bytes_in(file) for file in self.files if not self.is_whole(file))

    def extract(self, file: str, target: Path, advance: Callable[[int], object] = lambda count: None) -> None:
        """Copy a file's share of the backbone by byte range, so that the table beside it is never read."""
        specs = {}
        for tensor in self.files[file]:
            item_bytes, spare = divmod(tensor.size, max(1, math.prod(tensor.shape)))
            if spare:
                raise GramletError(f"{tensor} has values of less than a byte, and shares {file} with a table")
            specs[tensor.name] = TensorSpec(tensor.dtype, tensor.shape, item_bytes)
        layout = safetensors_layout(specs, {"format": "pt"})
        write_at(target, 0, layout.header)
        for tensor in self.files[file]:
            for start in range(0, tensor.size, COPY_BYTES):
                data = tensor.store.read(file, tensor.offset + start, min(COPY_BYTES, tensor.size - start))
                write_at(target, layout.offsets[tensor.name] + start, data)
                advance(len(data))
        sync(target)


def fetch(checkpoint: Checkpoint, file: str) -> Path:
    """Where a file of the checkpoint lies on this machine, after a download if it is on the Hub."""
    store = checkpoint.store
    if isinstance(store, LocalStore):
        return store.folder / file
    from huggingface_hub import hf_hub_download

    with hub_errors(f"could not fetch {file} of {checkpoint} from the Hub"):
        return Path(hf_hub_download(store.location, file, revision=store.revision))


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


def _place_backbone(backbone: Backbone, folder: Path, progress: Progress | None) -> dict[str, str]:
    advance = Odometer(backbone.bytes, progress)
    weight_map = {GUARD_TENSOR: GUARD_FILE}
    for number, file in enumerate(sorted(backbone.files), 1):
        # Never model.safetensors, which transformers would load without looking at the index.
        name = f"backbone-{number:05}-of-{len(backbone.files):05}.safetensors"
        if backbone.is_whole(file):
            _link(fetch(backbone.checkpoint, file), folder / name)
            advance(backbone.bytes_in(file))
        else:
            backbone.extract(file, folder / name, advance)
        weight_map |= {tensor.name: name for tensor in backbone.files[file]}
    return weight_map


def _attached_config(source: Config, pack: Pack) -> dict[str, Any]:
    config = copy.deepcopy(dict(source))
    config.pop("transformers_weights", None)  # would point transformers past the index
    text_model = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    tables = {entry.name: entry.id for entry in pack._manifest.tables}
    text_model[ATTACHMENT] = {"version": VERSION, "path": PACK_FOLDER, "tables": tables}
    return config


def _link(source: Path, target: Path) -> None:
    """A hard link outlives the source, which the user may well delete; a symbolic one crosses disks."""
    try:
        os.link(source.resolve(strict=True), target)
    except OSError:
        target.symlink_to(source.resolve(strict=True))


def _write_json(contents: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    sync(path)
