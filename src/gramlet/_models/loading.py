"""Any supported checkpoint as a model whose tables are served from elsewhere. Imports torch when called."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gramlet._attach.attached import attached_pack, attached_tables
from gramlet._attach.backbone import Backbone
from gramlet._errors import GramletError
from gramlet._sources.config import DECODER_TYPE
from gramlet._sources.models import fetch_side_files, is_adapter, open_model
from gramlet._sources.tensors import Checkpoint

if TYPE_CHECKING:
    from gramlet._memory.tables import Table

SPREADING_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def load_with_tables(
    source: Checkpoint,
    tables: Mapping[str, "Table"],
    *,
    dtype: Any = None,
    device_map: Any = None,
    base: Any = None,
    **options: Any,
) -> Any:
    """The model, with `tables` in place of those that `find_tables` names so. Only shapes are checked."""
    backbone, dtype = Backbone(source, tables), _float_type(dtype)
    _check_device(device_map)
    tables = {**tables, **kept_tables(source, tables)}
    options = {"dtype": dtype, "device_map": device_map, **options}
    options = {name: value for name, value in options.items() if value is not None}
    if is_adapter(source):
        return _load_adapter(backbone, tables, base, options)
    folder = fetch_side_files(source)
    if source.config.get("model_type") == DECODER_TYPE:
        return _load_decoder(backbone, folder, tables, **options)
    from gramlet._models.transformers_models import load_pretrained

    return load_pretrained(backbone, folder, tables, options)


def kept_tables(
    source: Checkpoint, replaced: Collection[str], placement: str = "ram", threads: int | None = None
) -> dict[str, "Table"]:
    """Those that an attached checkpoint reads from its own pack, when others are `replaced`."""
    names = [name for name in attached_tables(source) if name not in replaced]
    return {name: attached_pack(source, threads)[name].to(placement) for name in names}


def load_tokenizer(source: Checkpoint) -> Any:
    """The transformers tokenizer of any checkpoint that `load_model` takes."""
    from gramlet._text.tokenizer import pretrained_tokenizer

    return pretrained_tokenizer(_base_of(source) if is_adapter(source) else source)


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
    backbone: Backbone,
    folder: Path,
    tables: Mapping[str, "Table"],
    dtype: Any = None,
    device_map: Any = None,
    **others: Any,
) -> Any:
    import torch

    from gramlet._decoder.checkpoint import load_decoder

    source = backbone.checkpoint
    if others:
        raise GramletError(f"{source} is gramlet's own decoder, which does not take {', '.join(others)}")
    try:
        device = torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError) as error:
        raise GramletError(f"{source} runs on one device, and device_map is {device_map!r}") from error
    return load_decoder(folder, tables, _only_weights(backbone)).to(device, dtype)


def _load_adapter(
    backbone: Backbone, tables: Mapping[str, "Table"], base: Any, options: Mapping[str, Any]
) -> Any:
    from gramlet._adapters.storage import load_adapter

    source = backbone.checkpoint
    if base is None:
        base = load_with_tables(_base_of(source), {}, **options)
    elif options:
        raise GramletError(
            f"{' and '.join(options)} would say how to load the base model, and `base` is loaded already"
        )
    return load_adapter(base, source, _only_weights(backbone), tables)


def _base_of(adapter: Checkpoint) -> Checkpoint:
    from gramlet._adapters.storage import read_base

    name = read_base(adapter).name
    advice = "load the base model yourself, and pass it to load_model as `base`"
    if not name:
        raise GramletError(f"{adapter} does not say where its base model is: {advice}")
    try:
        base = open_model(name)
    except GramletError as error:
        raise GramletError(f"cannot open the base model of {adapter} ({error}): {advice}") from error
    if is_adapter(base):
        raise GramletError(f"the base model of {adapter} is {base}, which is itself an adapter")
    return base


def _only_weights(backbone: Backbone) -> Path:
    """gramlet's own checkpoints have one file of weights, which `attach` renames."""
    from gramlet._decoder.checkpoint import WEIGHTS

    if not backbone.files:
        raise GramletError(f"{backbone.checkpoint} holds tables alone, without the rest of the model")
    return backbone.local_file(WEIGHTS if WEIGHTS in backbone.files else min(backbone.files))
