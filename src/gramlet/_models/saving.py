"""`save_pretrained` of a model on a pack writes an attached folder, and the Trainer resumes from one."""

import glob
import inspect
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn

from gramlet._attach.attached import (
    GUARD_FILE,
    GUARD_TENSOR,
    INDEX,
    LEFT_OUT,
    attached_pack,
    is_attached_folder,
    with_attachment,
)
from gramlet._attach.backbone import Backbone
from gramlet._cards.credit import CARD, Credit, credit_of
from gramlet._cards.kinds import attached_card
from gramlet._errors import GramletError
from gramlet._files import explain_full_disk, read_json, replacing, sync, write_json
from gramlet._memory.tables import TableEmbedding
from gramlet._models.head import TableHead
from gramlet._models.modules import StandIn
from gramlet._models.saved_pack import SavedPack
from gramlet._pack.manifest import PACK_FOLDER
from gramlet._pack.table import Table
from gramlet._sources.models import open_model
from gramlet._sources.stores import LocalStore
from gramlet._sources.tensors import Checkpoint
from gramlet._transformers import saved_name, saves_adapter_alone, saves_on_this_rank

WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "backbone-*-of-*.safetensors")


@dataclass(frozen=True)
class Origin:
    """What a save needs of the checkpoint that was loaded, which may be gone by then."""

    credit: Credit = field(default_factory=Credit)
    left_out: bytes | None = None
    original: Path | None = None  # a local folder with the uncompressed tables

    @classmethod
    def of(cls, source: Checkpoint, hub_id: str | None) -> "Origin":
        store, credit = source.store, credit_of(source)
        is_original = isinstance(store, LocalStore) and not is_attached_folder(store.folder)
        return cls(
            replace(credit, model=hub_id or credit.model),
            store.fetch(LEFT_OUT).read_bytes() if LEFT_OUT in store.files else None,
            store.fetch("config.json").parent.resolve() if is_original else None,
        )


def save(stock: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (readers := _readers(model)) or saves_adapter_alone(model):
        return stock(model, *arguments, **keywords)
    call = inspect.signature(stock).bind(model, *arguments, **keywords).arguments
    options = {name: value for name, value in call.items() if name not in ("self", "kwargs")}
    folder, extra = Path(options.pop("save_directory")), dict(call.get("kwargs", {}))
    for option in ("variant", "distributed_checkpoint"):
        if options.get(option):
            raise GramletError(
                f"an attached folder has one set of weights, so it cannot be saved with {option}"
            )
    if not saves_on_this_rank(model, options.get("is_main_process", True)):
        return stock(model, *arguments, **keywords)
    if options.get("state_dict") is not None:
        options["state_dict"] = _without_fingerprints(options["state_dict"], readers)
    is_pushed = options.pop("push_to_hub", False)
    origin = next((m.origin for m in readers.values() if getattr(m, "origin", None)), Origin())
    pack = SavedPack(_tables_by_name(model, readers, options.get("save_original_format", True)))
    _check_target(folder, origin)
    pack.check_target(folder, folder / PACK_FOLDER)

    def write_backbone(draft: Path) -> None:
        with _unmarked(readers):
            stock(model, draft, **options, **extra)

    written = _write(folder, write_backbone, pack, origin)
    if is_pushed:
        _push(folder, written, options.get("token"), **extra)
    return None


def resume(load: Callable[[Path], Any], model: Any, folder: Path) -> Any:
    """`load` is the Trainer's own, and is shown an index without the guard."""
    source, readers = open_model(folder), _readers(model)
    pack = attached_pack(source)
    served = {getattr(reader.table, "_reference", None) for reader in readers.values()}
    for table in pack.values():
        if not any(mine and mine.fingerprint == table._reference.fingerprint for mine in served):
            raise GramletError(
                f"{folder} was saved with other rows for {table.name} than this model reads: "
                "load the model from that folder, and then resume"
            )
    backbone = Backbone(source, pack)
    places = {t.name: str(folder.absolute() / file) for file, held in backbone.files.items() for t in held}
    with tempfile.TemporaryDirectory() as scratch, _unmarked(readers):
        write_json({"weight_map": places}, Path(scratch, INDEX))
        return load(Path(scratch))


def _readers(model: nn.Module) -> dict[str, Any]:
    """The modules that read a table, by the name that their weight would have. Heads come last."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [
        (f"{path}.weight", module)
        for path, module in modules.items()
        if isinstance(module, StandIn | TableEmbedding)
        and not isinstance(modules.get(path.rpartition(".")[0]), StandIn)
    ]
    return dict(sorted(found, key=lambda item: isinstance(item[1], TableHead)))


def _tables_by_name(model: Any, readers: Mapping[str, Any], as_in_source: bool) -> dict[str, Table]:
    """A table that several modules read is stored once, as tied weights are."""
    names: dict[int, list[str]] = {}
    for path, reader in readers.items():
        if not isinstance(reader.table, Table) or reader.table._shard is not None:
            raise GramletError(f"cannot save {path}: it reads {reader.table}, not a whole table of a pack")
        names.setdefault(id(reader.table), []).append(saved_name(model, path) if as_in_source else path)
    tables = {id(reader.table): reader.table for reader in readers.values()}
    return {(t.name if t.name in names[key] else names[key][0]): t for key, t in tables.items()}


def _without_fingerprints(state: Mapping[str, Any], readers: Mapping[str, Any]) -> dict[str, Any]:
    for name in state.keys() & readers.keys():
        readers[name].load_state_dict({"weight": state[name]}, strict=False)  # raises if it is another's
    return {name: tensor for name, tensor in state.items() if name not in readers}


@contextmanager
def _unmarked(readers: Mapping[str, Any]) -> Iterator[None]:
    for reader in readers.values():
        reader.in_state_dict = False
    try:
        yield
    finally:
        for reader in readers.values():
            vars(reader).pop("in_state_dict", None)


def _check_target(folder: Path, origin: Origin) -> None:
    if folder.exists() and not folder.is_dir():
        raise GramletError(f"{folder} is a file, and a model is saved as a folder")
    if folder.resolve() == origin.original:
        raise GramletError(f"{folder} holds the original tables, which saving there would delete")


def _write(
    folder: Path, write_backbone: Callable[[Path], None], pack: SavedPack, origin: Origin
) -> list[str]:
    """Drafts all first, and keeps the old weights until the index moves. Returns the files' names."""
    in_use = set(read_json(folder / INDEX)["weight_map"].values()) if is_attached_folder(folder) else set()
    with explain_full_disk(folder, "free some space, then save again"), replacing(folder / INDEX) as index:
        draft = index.parent / "model"
        shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
        write_backbone(draft)
        write_json(_name_backbone(draft, in_use), index)
        write_json(with_attachment(read_json(draft / "config.json"), pack.manifest), draft / "config.json")
        if origin.left_out and pack.is_unchanged:
            (draft / LEFT_OUT).write_bytes(origin.left_out)
        pack.draft(draft / PACK_FOLDER, folder / PACK_FOLDER)
        drafted = sorted(draft.iterdir(), key=lambda path: path.suffix != ".safetensors")
        for path in drafted:
            sync(path)
        for path in drafted:
            if path.is_dir() and (folder / path.name).exists():
                (folder / path.name).rename(index.parent / f"earlier-{path.name}")
            path.replace(folder / path.name)
    written = [INDEX, *(path.name for path in drafted)]
    for path in [path for pattern in (*WEIGHTS, LEFT_OUT) for path in folder.glob(pattern)]:
        if path.name not in written:
            path.unlink()
    pack.remember(folder / PACK_FOLDER)
    attached_card(pack.manifest, origin.credit, resaved=True).write(folder)
    return [*written, CARD, *origin.credit.files]


def _name_backbone(draft: Path, taken: set[str]) -> dict[str, Any]:
    """Renames the files of weights to names that are not `taken`, and returns their index."""
    files = sorted(draft.glob("model*.safetensors"))
    stem = "backbone-b" if f"backbone-00001-of-{len(files):05}.safetensors" in taken else "backbone"
    places = {GUARD_TENSOR: GUARD_FILE}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"{stem}-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(draft / name), framework="pt") as stored:
            places |= dict.fromkeys(stored.keys(), name)
    return {"metadata": {"total_size": size}, "weight_map": places}


def _push(
    folder: Path,
    written: list[str],
    token: Any,
    repo_id: str | None = None,
    private: bool | None = None,
    **commit: Any,
) -> None:
    """transformers' own upload would leave an earlier model.safetensors, which hides the index."""
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    api.upload_folder(
        repo_id=api.create_repo(repo_id or folder.resolve().name, private=private, exist_ok=True).repo_id,
        folder_path=folder,
        allow_patterns=[*(glob.escape(name) for name in written), f"{PACK_FOLDER}/*"],
        delete_patterns=[*WEIGHTS, f"{PACK_FOLDER}/*"],
        **{name: commit[name] for name in ("commit_message", "create_pr") if name in commit},
    )
