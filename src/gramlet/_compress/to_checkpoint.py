"""An attached checkpoint back to an ordinary one, whose tables are the pack's, decoded."""

import json
from functools import partial
from pathlib import Path

from gramlet._attach.attach import copy_side_files, moved_config
from gramlet._attach.attached import ATTACHMENT, INDEX, LEFT_OUT, text_model_of
from gramlet._attach.backbone import Backbone
from gramlet._attach.replaced import replaced_tables
from gramlet._cards.credit import credit_of
from gramlet._cards.kinds import decompressed_card
from gramlet._compress.assembly import Contents, Output, copying
from gramlet._compress.to_safetensors import Decoded, contents_of, identity_of, index_of, layout_of, writable
from gramlet._errors import GramletError
from gramlet._families.discovery import family_of
from gramlet._files import link_or_copy
from gramlet._pack.pack import Pack
from gramlet._pack.table import Table
from gramlet._sources.config import setting
from gramlet._sources.index import UNSHARDED
from gramlet._sources.stores import stamp_of
from gramlet._sources.tensors import FLOATS, Checkpoint

CONFIG = "config.json"
WEIGHTS = ("*.safetensors", "*.index.json", "pytorch_model*.bin")


def whole_checkpoint(
    pack: Pack, model: Checkpoint, target: Path, dtype: str | None, level: int | None
) -> Output:
    """A backbone of one file gives one file. Shards are linked, and each table gets one more."""
    backbone = Backbone(model, pack)
    tables = [_decoded(table, model, dtype, level) for table in pack.values()]
    parts: list[str | Decoded] = [*sorted(backbone.files), *tables]
    links: dict[str, str] = {}
    if len(backbone.files) <= 1:
        files = {UNSHARDED: _joined(backbone, list(backbone.files), tables)}
    else:
        files = {}
        weight_map: dict[str, str] = {}
        for number, part in enumerate(parts, 1):
            file = f"model-{number:05}-of-{len(parts):05}.safetensors"
            if isinstance(part, Decoded):
                files[file] = contents_of([part])
            elif backbone.is_whole(part):
                links[file] = part
            else:
                files[file] = _joined(backbone, [part], [])
            weight_map |= dict.fromkeys(
                part.specs if isinstance(part, Decoded) else _names(backbone, part), file
            )
        size = backbone.bytes + sum(spec.size for table in tables for spec in table.specs.values())
        files[INDEX] = index_of(weight_map, {"total_size": size})
    for path in (path for pattern in WEIGHTS for path in target.glob(pattern)):
        if path.name not in (*files, *links):
            raise GramletError(f"{target} holds {path.name}, which is of another model: name a new folder")

    config = moved_config(model, target)
    del text_model_of(config)[ATTACHMENT]
    text = json.dumps(config, indent=2).encode() + b"\n"
    copied = stamp_of(model.store, backbone.files.keys() - links.values())
    return Output(
        files | {CONFIG: Contents(text, len(text), ())},
        (identity_of(tables), copied),
        partial(_add_others, pack, model, links),
    )


def _names(backbone: Backbone, file: str) -> list[str]:
    return [tensor.name for tensor in backbone.files[file]]


def _joined(backbone: Backbone, files: list[str], tables: list[Decoded]) -> Contents:
    layout = layout_of(tables, {name: spec for file in files for name, spec in backbone.specs(file).items()})
    copies = [
        step._replace(work=0)  # progress counts rows
        for file in files
        for t in backbone.files[file]
        for step in copying(t.store, file, t.offset, t.size, layout.offsets[t.name])
    ]
    return Contents(layout.header, layout.size, [*copies, *contents_of(tables, layout).steps])


def _add_others(pack: Pack, model: Checkpoint, links: dict[str, str], folder: Path) -> None:
    copy_side_files(model, folder, but=(CONFIG, LEFT_OUT))
    decompressed_card(pack._manifest, credit_of(model)).write(folder)
    for file, source in links.items():
        link_or_copy(model.store.fetch(source), folder / file)


def _decoded(table: Table, model: Checkpoint, dtype: str | None, level: int | None) -> Decoded:
    """As this checkpoint stored the table. The pack may be of another conversion, with other types and names.

    A loader that is given FP8 codes where it expects values, or the reverse, may well run on them.
    """
    family, replaced = family_of(table.name), replaced_tables(model).get(table.name)
    if family and family.folds:
        raise GramletError(
            f"{table.name} was folded for its pack, and no checkpoint holds it so: "
            "name a .safetensors file, for the folded rows alone"
        )
    tensors = replaced.tensors if replaced else table._entry.origin.tensors
    decoded = Decoded(table, writable(tensors, dtype), level)
    advice = "If its loader takes a table of floats, pass --dtype BF16, F16 or F32"
    if replaced:
        if sum(tensor.rows for tensor in tensors) != table.rows:
            raise GramletError(f"{LEFT_OUT} of {model} is damaged: attach the pack again")
        written = [(name, spec.dtype, spec.shape) for name, spec in decoded.specs.items()]
        if not dtype and (others := [stored for stored in replaced.stored if stored not in written]):
            name, kind, shape = others[0]
            raise GramletError(
                f"the source of {model} had {name} as {kind} {list(shape)}, "
                f"which gramlet does not write. {advice}"
            )
        return decoded
    unknown = f"{model} has no record of how its source stored {table.name}"
    again = "Attach the pack again, to a checkpoint that has the table"
    if not all(tensor.name.startswith(table.name.removesuffix("weight")) for tensor in tensors):
        raise GramletError(f"{unknown}, and the pack's source had it as {tensors[0].name}. {again}")
    is_quantised = any(setting(model.config, key) for key in ("quantization_config", "quantization"))
    if not dtype and ((family and is_quantised) or any(tensor.dtype not in FLOATS for tensor in tensors)):
        raise GramletError(f"{unknown}, which may have been quantised. {again}. {advice}")
    return decoded
