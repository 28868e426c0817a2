"""Any supported checkpoint as a model whose tables are served from elsewhere. Imports torch when called."""

import hashlib
import importlib.util
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gramlet._checkpoints.fingerprint import fingerprint
from gramlet._checkpoints.stores import LocalStore
from gramlet._checkpoints.tensors import Checkpoint
from gramlet._checkpoints.xgram import ADAPTER_TYPE
from gramlet._convert.attach import Backbone, attached_pack, attached_tables, fetch, open_model, side_files
from gramlet._convert.matching import check_match
from gramlet._errors import GramletError
from gramlet._files import explain_full_disk, require_space
from gramlet._pack import calibration
from gramlet._pack.pack import Location, Pack, open_pack
from gramlet._pack.placement import resolve

if TYPE_CHECKING:
    from gramlet._memory.tables import Table

SPREADING_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(
    checkpoint: Location,
    pack: Location | None = None,
    placement: str = "ram",
    *,
    deeper: str | None = None,
    bits_read: float | None = None,
    policy: str = "damage",
    recompute_gate: bool = False,
    dtype: Any = None,
    device_map: Any = None,
    threads: int | None = None,
    revision: str | None = None,
    trust_pack: bool = False,
    base: Any = None,
) -> Any:
    """A model that reads its tables from a pack. The original tables are neither allocated nor downloaded.

    Args:
        checkpoint: a folder or a Hub id: a transformers model, one from `gramlet train`, an X-GRAM adapter,
            or any of them attached to a pack.
        pack: a folder or a Hub id. Without it, an attached checkpoint uses its own pack, and any other
            its original tables.
        placement: of the pack's tables: "ram", or "disk" to read rows as they are needed; for a GPU to
            decode them, "cuda", "cuda:N" or "pinned". `device_map` places the rest of the model.
        deeper: where a ladder's deeper levels go; by default, with level 1.
        bits_read: the mean of a calibrated ladder's levels to read per lookup; by default, all.
        policy: which lookups read deeper: "damage", "gate", "frequency" or "random".
        recompute_gate: from the refined rows. It costs a second projection, and pays at high budgets.
        dtype, device_map: of the backbone, as in transformers' `from_pretrained`.
        threads: for large lookups; by default, one for each core.
        revision: a branch, tag or commit, for a checkpoint on the Hub.
        trust_pack: accept the pack although the checkpoint's rows are absent or unreadable.
        base: for an adapter, the loaded model to add it to; by default, the one that it names is loaded.

    On a pack, the model's `pack_tables` are its tables by name, whose counters say what was read.
    """
    require_extra()
    resolve(placement, deeper)
    calibration.check_policy(policy)
    source = open_model(checkpoint, revision)
    if base is not None and not _is_adapter(source):
        raise GramletError(f"`base` is the model for an X-GRAM adapter, and {source} is not an adapter")
    if pack is None and not attached_tables(source):
        if bits_read is not None:
            raise GramletError(f"bits_read needs a ladder pack, and {source} has no pack")
        return _load(Backbone(source, ()), {}, placement, threads, dtype, device_map, base)

    # A budget of one bit is level 1 alone: it needs neither thresholds nor the deeper files.
    opened = matching_pack(source, pack, threads, trust_pack, level=1 if bits_read == 1 else None)
    if bits_read is not None:
        errors = calibration.ladder_errors(opened)
        calibration.check_budget(bits_read, len(errors))
    if refined := bits_read not in (None, 1):
        stored = calibration.read_calibration(opened, model_fingerprint(source, opened))
        thresholds = stored.thresholds(policy, bits_read, errors)
    tables = {name: table.to(placement, deeper=deeper) for name, table in opened.items()}
    model = _load(Backbone(source, opened), tables, placement, threads, dtype, device_map, base)
    if refined:
        from gramlet._engines.sites import require_sites
        from gramlet._memory.refinement import set_budget

        set_budget(require_sites(model, tables), stored, thresholds, policy, recompute_gate)
    model.pack_tables = tables
    return model


def matching_pack(
    source: Checkpoint,
    pack: Location | None,
    threads: int | None = None,
    trust_pack: bool = False,
    level: int | None = None,
) -> Pack:
    """`pack`, once it is known to be made from the checkpoint's tables; or else the checkpoint's own."""
    if pack is None:
        if not attached_tables(source):
            raise GramletError(f"{source} is not an attached checkpoint, so name its pack")
        return attached_pack(source, threads, level)
    opened = open_pack(pack, threads, level=level)
    check_match(source, opened, trust_pack, attached_tables(source))
    return opened


def model_fingerprint(source: Checkpoint, pack: Pack) -> str:
    """The same for a checkpoint and for its attached form."""
    return fingerprint(tensor for tensors in Backbone(source, pack).files.values() for tensor in tensors)


def load_with_tables(
    checkpoint: Location | Checkpoint,
    tables: Mapping[str, "Table"],
    *,
    dtype: Any = None,
    device_map: Any = None,
    revision: str | None = None,
) -> Any:
    """The model, with `tables` in place of those that `find_tables` names so. Only shapes are checked."""
    require_extra()
    return _load(Backbone(_opened(checkpoint, revision), tables), tables, "ram", None, dtype, device_map)


def load_tokenizer(checkpoint: Location | Checkpoint, *, revision: str | None = None) -> Any:
    """The transformers tokenizer of any checkpoint that `load_model` takes."""
    require_extra()
    from gramlet._engines.transformers_models import read_tokenizer

    source = _opened(checkpoint, revision)
    if _is_adapter(source):
        source = _base_of(source)
    return read_tokenizer(source, _fetch_side_files(source))


def require_extra(*more: str) -> None:
    for package in ("torch", "transformers", *more):
        if importlib.util.find_spec(package) is None:
            raise GramletError(f"running a model needs {package}: install gramlet with its models extra")


def _opened(checkpoint: Location | Checkpoint, revision: str | None) -> Checkpoint:
    """One that `open_model` returned has its revision already."""
    return checkpoint if isinstance(checkpoint, Checkpoint) else open_model(checkpoint, revision)


def _load(
    backbone: Backbone,
    tables: Mapping[str, "Table"],
    placement: str,
    threads: int | None,
    dtype: Any,
    device_map: Any,
    base: Any = None,
) -> Any:
    from gramlet._memory.architecture import MODEL_TYPE

    source, dtype = backbone.checkpoint, _float_type(dtype)
    _check_device(device_map)
    if attached := [name for name in attached_tables(source) if name not in tables]:
        pack = attached_pack(source, threads)
        tables = {**tables, **{name: pack[name].to(placement) for name in attached}}
    if _is_adapter(source):
        return _load_adapter(backbone, tables, dtype, device_map, base)
    folder = _fetch_side_files(source)
    if source.config.get("model_type") == MODEL_TYPE:
        return _load_decoder(backbone, folder, tables, dtype, device_map)
    from gramlet._engines.transformers_models import load_pretrained, read_config

    config = read_config(source, folder)  # an unknown model is refused before its weights are fetched
    weights = {_weights_path(backbone, file): tensors for file, tensors in backbone.files.items()}
    return load_pretrained(source, config, folder, weights, tables, dtype, device_map)


def _float_type(dtype: Any) -> Any:
    """None stands for the checkpoint's own type."""
    import torch

    if dtype in (None, "auto"):
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if found not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise GramletError(
            f"dtype must be a floating-point type of 16 bits or more, or its name, not {dtype!r}"
        )
    return found


def _check_device(device_map: Any) -> None:
    import torch

    if isinstance(device_map, str | int | torch.device) and device_map not in SPREADING_DEVICE_MAPS:
        try:
            torch.empty(0, device=device_map)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise GramletError(
                f"the device {device_map!r} cannot be used: {str(error).splitlines()[0]}"
            ) from error


def _load_decoder(
    backbone: Backbone, folder: Path, tables: Mapping[str, "Table"], dtype: Any, device_map: Any
) -> Any:
    import torch

    from gramlet._memory.checkpoint import load_decoder

    source = backbone.checkpoint
    try:
        device = torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError) as error:
        raise GramletError(f"{source} runs on one device, and device_map is {device_map!r}") from error
    return load_decoder(folder, tables, _only_weights(backbone)).to(device, dtype)


def _load_adapter(
    backbone: Backbone, tables: Mapping[str, "Table"], dtype: Any, device_map: Any, base: Any
) -> Any:
    from gramlet._engines.adapter.storage import load_adapter

    source = backbone.checkpoint
    if base is None:
        base = _load(Backbone(_base_of(source), ()), {}, "ram", None, dtype, device_map)
    elif dtype is not None or device_map is not None:
        raise GramletError(
            "dtype and device_map say how to load the base model, and `base` is loaded already"
        )
    return load_adapter(base, source.config, _only_weights(backbone), tables, str(source))


def _is_adapter(source: Checkpoint) -> bool:
    return source.config.get("model_type") == ADAPTER_TYPE


def _base_of(adapter: Checkpoint) -> Checkpoint:
    from gramlet._engines.adapter.storage import read_base

    name = read_base(adapter.config, str(adapter)).name
    advice = "load the base model yourself, and pass it to load_model as `base`"
    if not name:
        raise GramletError(f"{adapter} does not say where its base model is: {advice}")
    try:
        base = open_model(name)
    except GramletError as error:
        raise GramletError(f"cannot open the base model of {adapter} ({error}): {advice}") from error
    if _is_adapter(base):
        raise GramletError(f"the base model of {adapter} is {base}, which is itself an adapter")
    return base


def _only_weights(backbone: Backbone) -> Path:
    """gramlet's own checkpoints have one file of weights, which `attach` renames."""
    from gramlet._memory.checkpoint import WEIGHTS

    if not backbone.files:
        raise GramletError(f"{backbone.checkpoint} holds tables alone, without the rest of the model")
    return _weights_path(backbone, WEIGHTS if WEIGHTS in backbone.files else min(backbone.files))


def _fetch_side_files(source: Checkpoint) -> Path:
    for file in side_files(source):
        fetch(source, file)
    return fetch(source, "config.json").parent


def _weights_path(backbone: Backbone, file: str) -> Path:
    """A local file with this share of the backbone. Of a Hub file that has a table too, an excerpt."""
    from huggingface_hub import cached_assets_path, try_to_load_from_cache

    store = backbone.checkpoint.store
    if isinstance(store, LocalStore) or backbone.is_whole(file):
        return fetch(backbone.checkpoint, file)
    if isinstance(downloaded := try_to_load_from_cache(store.location, file, revision=store.revision), str):
        return Path(downloaded)
    contents = hashlib.sha256(repr((file, [t.name for t in backbone.files[file]])).encode()).hexdigest()
    folder = cached_assets_path("gramlet", store.location, str(store.revision))
    excerpt = folder / f"{contents[:16]}.safetensors"
    if not excerpt.exists():
        require_space(folder, backbone.bytes_in(file))
        with (
            explain_full_disk(folder, "free some space, or point HF_HOME at another disk"),
            tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch,
        ):
            backbone.extract(file, Path(scratch, excerpt.name))
            Path(scratch, excerpt.name).replace(excerpt)
    return excerpt
