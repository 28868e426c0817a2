"""Write a checkpoint that reads its tables from a pack."""

import copy
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gramlet._assembly import Contents, Link, Output, assemble
from gramlet._attach.attached import (
    GUARD_FILE,
    GUARD_TENSOR,
    INDEX,
    LEFT_OUT,
    attached_tables,
    lift_code_guard,
    with_attachment,
)
from gramlet._attach.backbone import Backbone
from gramlet._attach.earlier import CONFIG
from gramlet._attach.foreign import foreign_files
from gramlet._attach.gguf import check_gguf_match, gguf_backbone
from gramlet._attach.matching import matching_pack
from gramlet._attach.mlx import forget_storage, is_for_mlx, mlx_fault
from gramlet._attach.replaced import record_replaced
from gramlet._cards.credit import CARD, SOURCE_CARD, credit_of, is_credit
from gramlet._cards.kinds import attached_adapter_card, attached_card, attached_gguf_card, attached_mlx_card
from gramlet._errors import GramletError
from gramlet._families.discovery import least_build, model_side_files
from gramlet._pack.manifest import MANIFEST, PACK_FOLDER, Manifest, dump_manifest, read_manifest
from gramlet._pack.pack import Pack, open_pack
from gramlet._sources.models import is_adapter, located_name, needs_base, portable_name, require_config
from gramlet._sources.side_files import MODULE_WEIGHTS
from gramlet._sources.stores import LocalStore, fetch_all, stamp_of
from gramlet._sources.tensors import Checkpoint
from gramlet._transaction import Earlier, Transaction, json_bytes, visible_files
from gramlet._util.arguments import Location, path_of
from gramlet._util.progress import Progress

Files = dict[str, Contents | Link]

LEFT_SHOWN = 20
UNREMARKABLE = re.compile(r"\.git.*|\.cache|\.DS_Store|\._.*|(?i:README\.md)")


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
    """Write a model that reads its tables from `pack` to the folder `out`, and return that folder.

    The backbone and the pack are hard-linked into `out`, or copied if they are on another disk. The original
    tables are left out, and so are files that are not part of the model. The result loads only through
    gramlet. If the call is interrupted, repeat it to resume.

    Args:
        checkpoint: The folder or Hub id of the original model, or a GGUF. For a GGUF, the result is
            `model.gguf` in `out`, which `run` can serve.
        pack: The folder or Hub id of the pack.
        out: A new or empty folder to write the model to.
        level: Pass 1 to include only the first level of a ladder.
        revision: The branch, tag or commit of `checkpoint` to read from the Hub.
        trust_pack: Whether to accept a pack that gramlet cannot check, because the checkpoint's table is
            missing or unreadable. This also accepts a pack that was fitted to another backbone.
        progress: A function that is called with the number of backbone bytes done and the total.
    """
    write_attached(
        Checkpoint(checkpoint, revision), open_pack(pack, level=level), path_of(out), trust_pack, progress
    )
    return Path(out)


def write_attached(
    source: Checkpoint, opened: Pack, out: Path, trust_pack: bool, progress: Progress | None
) -> None:
    with Transaction(out, inputs=[*source.paths, opened.path]) as transaction:
        output = attached_model(source, opened, transaction.folder, trust_pack)
        if not transaction.is_done(output.job()):
            if others := visible_files(transaction.folder):
                raise GramletError(f"{out} holds {others[0]}: attach needs a new or empty folder")
            assemble(output, transaction, Earlier(), progress)
            report_files(source, output)


def attached_model(source: Checkpoint, opened: Pack, folder: Path, trust_pack: bool = False) -> Output:
    if source.gguf:
        check_gguf_match(source, opened, trust_pack)
        card = attached_gguf_card(opened.manifest, credit_of(source), least_build(source))
        model, copied = gguf_backbone(source, opened)
    else:
        opened = matching_pack(require_config(source), opened, trust_pack=trust_pack)
        in_mlx = is_for_mlx(source) and not mlx_fault(opened)
        kind = attached_adapter_card if needs_base(source) else attached_mlx_card if in_mlx else attached_card
        card = kind(opened.manifest, credit_of(source))
        model, copied = _checkpoint(source, opened, folder)
    credit = {name: Contents.of(data) for name, data in card.files(folder).items()}
    return Output(
        {**linked_pack(opened.path, opened.manifest), **credit, **model}, stamp_of(source.store, copied)
    )


def linked_pack(home: Path, manifest: Manifest) -> Files:
    """The pack's files. `manifest` may omit a ladder's deeper levels, or rename the tables in `home`."""
    store = LocalStore(home)
    files: Files = {file: Link(store, file) for file in manifest.files_among(store.files)}
    is_same = manifest == read_manifest(home)
    files[MANIFEST] = Contents.of((home / MANIFEST).read_bytes() if is_same else dump_manifest(manifest))
    return {f"{PACK_FOLDER}/{name}": file for name, file in files.items()}


def _checkpoint(source: Checkpoint, opened: Pack, folder: Path) -> tuple[Files, list[str]]:
    """Returns the files to write, and the names of the source's files that are copied in part."""
    backbone = Backbone(source, opened)
    if left := [name for name in attached_tables(source) if name not in opened]:
        raise GramletError(f"{source} keeps {left[0]} in its own pack, and {opened.path} does not have it")
    config = moved_config(source, folder)
    files = files_beside(backbone, but=(CONFIG, *forget_storage(config, opened)))
    files |= guarded_backbone(backbone)
    files[LEFT_OUT] = Contents.of(json_bytes(record_replaced(source, opened)))
    files[CONFIG] = Contents.of(json_bytes(with_attachment(config, opened.manifest)))
    return files, backbone.cut_files


def guarded_backbone(backbone: Backbone) -> Files:
    """The backbone's files, followed by their index."""
    files: Files = {}
    weight_map = {GUARD_TENSOR: GUARD_FILE}
    for number, file in enumerate(sorted(backbone.files), 1):
        # Never model.safetensors, which transformers would load without looking at the index.
        name = f"backbone-{number:05}-of-{len(backbone.files):05}.safetensors"
        files[name] = backbone.share_of(file)
        weight_map |= {tensor.name: name for tensor in backbone.files[file]}
    index = {"metadata": backbone.index_metadata(backbone.bytes), "weight_map": weight_map}
    return files | {INDEX: Contents.of(json_bytes(index))}


def files_beside(backbone: Backbone, but: Collection[str]) -> Files:
    """A model's side files, and the weights that its index does not list."""
    store = backbone.checkpoint.store
    fetch_all(store, wanted := [file for file in model_side_files(store) if file not in but])
    files: Files = {file: backbone.share_of(file) for file in backbone.unlisted}
    for file in wanted:  # people edit settings in place, so only weights are linked
        is_weights = file.endswith(MODULE_WEIGHTS)
        files[file] = Link(store, file) if is_weights else Contents.of(store.fetch(file).read_bytes())
    return files


def report_files(source: Checkpoint, output: Output) -> None:
    """Say which of the source's files stayed behind, and which documents came along from a local folder."""
    weights = set(source.names.values()) - foreign_files(source)
    taken = {name.partition("/")[0] for name in (*output.files, *weights)}
    names = dict.fromkeys(file.partition("/")[0] for file in ([] if source.gguf else source.store.files))
    if left := [name for name in names if not (name in taken or UNREMARKABLE.fullmatch(name))]:
        more = f", and {len(left) - LEFT_SHOWN:,} more" if len(left) > LEFT_SHOWN else ""
        print(
            "These files are not part of the model, and were not copied: "
            f"{', '.join(left[:LEFT_SHOWN])}{more}.",
            file=sys.stderr,
        )
    documents = [name for name in output.files if is_credit(name) and name != CARD]
    if documents and not source.store.revision:
        listed = ", ".join(documents).replace(SOURCE_CARD, f"{CARD} (as {SOURCE_CARD})")
        print(f"These files were also copied: {listed}. Check them before sharing.", file=sys.stderr)


def moved_config(source: Checkpoint, target: Path) -> dict[str, Any]:
    """The source's config, adjusted for a model in `target` whose weights are in other files."""
    config = copy.deepcopy(dict(source.config))
    match config.get("base"):
        case {"name": str(name)} if is_adapter(source):
            config["base"]["name"] = portable_name(located_name(name, Path(str(source))), target)
    config.pop("transformers_weights", None)  # it would make transformers skip the index
    lift_code_guard(config)
    return config
