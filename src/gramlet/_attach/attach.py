"""`attach`: write a checkpoint that runs on a pack."""

import copy
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from gramlet._arguments import Location
from gramlet._attach.attached import (
    GUARD_FILE,
    GUARD_TENSOR,
    INDEX,
    LEFT_OUT,
    attached_tables,
    with_attachment,
)
from gramlet._attach.backbone import Backbone
from gramlet._attach.gguf import GgufBackbone, check_gguf_match
from gramlet._attach.matching import matching_pack
from gramlet._attach.replaced import record_replaced
from gramlet._cards.credit import credit_of, is_credit
from gramlet._cards.kinds import attached_card, attached_gguf_card
from gramlet._errors import GramletError
from gramlet._files import (
    explain_full_disk,
    link_or_copy,
    replacing,
    require_space,
    write_json,
    write_text,
)
from gramlet._pack.manifest import MANIFEST, PACK_FOLDER, dump_manifest, read_manifest
from gramlet._pack.pack import Pack, open_pack
from gramlet._progress import Odometer, Progress
from gramlet._sources.models import is_adapter, located_name, portable_name, require_config, side_files
from gramlet._sources.stores import fetch_all
from gramlet._sources.tensors import Checkpoint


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
        checkpoint, pack: folders or Hub ids. `checkpoint` may be a GGUF, and `run` then serves
            `out`/model.gguf.
        out: a new or empty folder. It appears whole or not at all.
        level: 1 links a ladder's first level alone.
        revision: a branch, tag or commit, for a checkpoint on the Hub.
        trust_pack: accept the pack although the checkpoint's rows are absent or unreadable.
        progress: called with the bytes of the backbone done, and its bytes in all.
    """
    target = Path(out).resolve()
    with (
        explain_full_disk(target, "free some space, then run the command again"),
        replacing(target, visible=True) as folder,  # first of all, to remove what a killed run left
    ):
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise GramletError(f"{out} exists: attach needs a new or empty folder")
        source, opened = Checkpoint(checkpoint, revision), open_pack(pack, level=level)
        if source.gguf:
            _attach_gguf(source, opened, folder, target, trust_pack, progress)
        else:
            _attach_safetensors(require_config(source), opened, folder, target, trust_pack, progress)
    return Path(out)


def _attach_gguf(
    source: Checkpoint, opened: Pack, folder: Path, target: Path, trust_pack: bool, progress: Progress | None
) -> None:
    check_gguf_match(source, opened, trust_pack)
    backbone = GgufBackbone(source, opened)
    require_space(target, backbone.bytes_to_copy)
    _place_pack(opened, folder / PACK_FOLDER, link_or_copy)
    attached_gguf_card(opened._manifest, credit_of(source)).write(folder)
    backbone.place(folder, link_or_copy, progress)


def _attach_safetensors(
    source: Checkpoint, opened: Pack, folder: Path, target: Path, trust_pack: bool, progress: Progress | None
) -> None:
    opened = matching_pack(source, opened, trust_pack=trust_pack)
    backbone = Backbone(source, opened)
    if left := [name for name in attached_tables(source) if name not in opened]:
        raise GramletError(f"{source} keeps {left[0]} in its own pack, and {opened.path} does not have it")
    require_space(target, backbone.bytes_to_copy)
    _place_pack(opened, folder / PACK_FOLDER, _link)
    copy_side_files(source, folder)
    attached_card(opened._manifest, credit_of(source)).write(folder)
    weight_map = _place_backbone(backbone, folder, progress)
    write_json(record_replaced(source, opened), folder / LEFT_OUT)
    write_json({"metadata": {"total_size": backbone.bytes}, "weight_map": weight_map}, folder / INDEX)
    write_json(with_attachment(moved_config(source, target), opened._manifest), folder / "config.json")


def copy_side_files(source: Checkpoint, folder: Path, but: Collection[str] = ()) -> None:
    """The licence and the source's card are left to the new card."""
    files = [file for file in side_files(source) if not is_credit(file) and file not in but]
    fetch_all(source.store, files)
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.store.fetch(file), folder / file)


def _place_pack(pack: Pack, folder: Path, link: Callable[[Path, Path], None]) -> None:
    folder.mkdir(parents=True)
    if pack._manifest != read_manifest(pack.path):  # a ladder's first level, or renamed tables
        write_text(dump_manifest(pack._manifest).decode(), folder / MANIFEST)
    else:
        link(pack.path / MANIFEST, folder / MANIFEST)
    for file in pack._manifest.files_among(path.name for path in pack.path.iterdir()):
        link(pack.path / file, folder / file)


def _place_backbone(backbone: Backbone, folder: Path, progress: Progress | None) -> dict[str, str]:
    advance = Odometer(backbone.bytes, progress)
    weight_map = {GUARD_TENSOR: GUARD_FILE}
    for number, file in enumerate(sorted(backbone.files), 1):
        # Never model.safetensors, which transformers would load without looking at the index.
        name = f"backbone-{number:05}-of-{len(backbone.files):05}.safetensors"
        if backbone.is_whole(file):
            _link(backbone.checkpoint.store.fetch(file), folder / name)
            advance(backbone.bytes_in(file))
        else:
            backbone.extract(file, folder / name, advance)
        weight_map |= {tensor.name: name for tensor in backbone.files[file]}
    return weight_map


def moved_config(source: Checkpoint, target: Path) -> dict[str, Any]:
    """The source's, for a model in `target` whose weights are in other files."""
    config = copy.deepcopy(dict(source.config))
    match config.get("base"):
        case {"name": str(name)} if is_adapter(source):
            config["base"]["name"] = portable_name(located_name(name, Path(str(source))), target)
    config.pop("transformers_weights", None)  # would point transformers past the index
    return config


def _link(source: Path, target: Path) -> None:
    """A hard link outlives the source, which the user may well delete; a symbolic one crosses disks."""
    try:
        os.link(source.resolve(strict=True), target)
    except OSError:
        target.symlink_to(source.resolve(strict=True))
