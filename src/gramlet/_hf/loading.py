"""Loads a model from a folder. `load_model`, `from_pretrained` and every job end in `load`.

This module may be imported while transformers is being imported, so it imports torch only inside functions.
"""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gramlet._attach.attached import (
    INDEX,
    LEFT_OUT,
    attached_ids,
    attached_pack,
    attached_tables,
    is_attached_folder,
)
from gramlet._attach.backbone import Backbone
from gramlet._cards.credit import LEGAL_FILES
from gramlet._errors import GramletError
from gramlet._pack.buffers import require_level
from gramlet._pack.manifest import PACK_FOLDER
from gramlet._pack.pack import Pack
from gramlet._pack.placement import under_budget
from gramlet._sources.gguf.splits import ATTACHED_MODEL
from gramlet._sources.index import UNSHARDED
from gramlet._sources.models import base_name, is_adapter, needs_base, open_model
from gramlet._sources.tensors import Checkpoint
from gramlet._util.files import read_json

if TYPE_CHECKING:
    from gramlet._nn.embedding import RowSource

# gramlet's own kinds of model, by their model_type. Each is called with a `Backbone`, tables and options.
OWN_KINDS: dict[str, Callable[..., Any]] = {}
DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
SPREADING_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
# These arguments of `from_pretrained` can be ignored: the folder's own files determine them, or they only
# spread a model over devices.
IGNORED_OPTIONS = (
    "kind",
    "config",
    "trust_remote_code",
    "low_cpu_mem_usage",
    "max_memory",
    "offload_folder",
    "tqdm_class",
)

registered: dict[str, Any] = {}  # the options of gramlet.register


class PrepareBudget(Protocol):
    def __call__(self, source: Checkpoint, pack: Pack, bits_read: float) -> Callable[[Any], None]:
        """Check the budget before any weight is loaded. Return a function that applies it to the model."""


prepare_budget: PrepareBudget | None = None  # set by `_load`, because this module may not import GateRQ


def load(
    source: Checkpoint,
    tables: Mapping[str, "RowSource"],
    level: int | None = None,
    hub_id: str | None = None,
    **options: Any,
) -> Any:
    """Load the model with `tables` in place of its tables of the same names. Only shapes are checked.

    An attached model reads its other tables from its own pack.
    """
    from gramlet._hf.peft_patches import patch_peft
    from gramlet._hf.pretrained import load_pretrained
    from gramlet._hf.saving import LoadedFrom, patch_trainer, save_as_attached
    from gramlet._nn.embedding import TableEmbedding

    tables = {**tables, **other_tables(source, tables)}
    options = {name: value for name, value in options.items() if value is not None}
    _check_device(options.get("device_map"))
    if options.get("dtype", "auto") != "auto":
        options["dtype"] = _float_type(options["dtype"])
    if not (backbone := Backbone(source, tables)).files:
        raise GramletError(f"{source} holds only tables, without the rest of the model")

    own_kind = OWN_KINDS.get(str(source.config.get("model_type")))
    result = (own_kind or load_pretrained)(backbone, tables, **options)
    model = result[0] if options.get("output_loading_info") else result
    if tables:
        model.pack_tables, loaded_from = dict(tables), LoadedFrom.of(source, hub_id)
        for module in model.modules():
            if isinstance(module, TableEmbedding) and any(module.table is table for table in tables.values()):
                module.level, module.loaded_from = level, loaded_from
        if not own_kind:
            save_as_attached(model)
        patch_trainer()
        patch_peft()
    return result


def other_tables(
    source: Checkpoint, replaced: Mapping[str, object], placement: str = "ram", threads: int | None = None
) -> dict[str, "RowSource"]:
    """The tables that an attached model still reads from its own pack when some are `replaced`."""
    names = [name for name in attached_tables(source) if name not in replaced]
    return {name: attached_pack(source, threads)[name].to(placement) for name in names}


def route(original: Callable[..., Any], kind: type, name: Any = None, *arguments: Any, **options: Any) -> Any:
    """Wraps `PreTrainedModel.from_pretrained` after `register`. Other models pass through unchanged.

    A quantizer, which is the supported extension point, would not work. transformers looks for the guard's
    missing file before it calls a quantizer. A model also has only one quantizer, which a 4-bit backbone
    needs.
    """
    from gramlet._hf.pretrained import Builder

    name = options.pop("pretrained_model_name_or_path", name)
    if name is None or issubclass(kind, Builder):
        return original(kind, name, *arguments, **options)
    if options.get("gguf_file"):
        _refuse_attached_gguf(name, options)
    elif is_ours(_under_peft_adapter(name, options)[0], options):
        return from_pretrained(name, kind=kind, **{"arguments": arguments} if arguments else {}, **options)
    return original(kind, name, *arguments, **options)


def from_pretrained(name: Any, **options: Any) -> Any:
    """Load one of gramlet's folders or Hub ids. The arguments are those of transformers' function."""
    import transformers

    name, peft_adapter, peft_options = _under_peft_adapter(name, options)
    download = {key: options.pop(key) for key in DOWNLOAD_OPTIONS if key in options}
    options.pop("adapter_kwargs", None)
    options["dtype"] = options.get("dtype") or options.pop("torch_dtype", None)
    source, tables = open_model(fetch(name, download)), {}
    set_budget = None
    if attached_tables(source):
        tables = registered_tables(source, takes_budget=True)
        if bits_read := registered.get("bits_read"):
            assert prepare_budget
            set_budget = prepare_budget(source, attached_pack(source), bits_read)
    kind = options.get("kind", object)
    if is_adapter(source) and options.get("output_loading_info"):
        raise GramletError(f"{name} is an adapter, which does not support output_loading_info")
    if needs_base(source):
        common = {key: value for key, value in download.items() if key not in ("revision", "subfolder")}
        passed = {
            k: v for k, v in options.items() if k not in ("kind", "config", "_from_auto") and v is not None
        }
        base = transformers.AutoModelForCausalLM.from_pretrained(base_name(source), **common, **passed)
        options = {"base": base}
    result = load(
        source, tables, registered.get("level"), None if Path(name).is_dir() else str(name), **options
    )

    model = result[0] if options.get("output_loading_info") else result
    if set_budget:
        set_budget(model)
    if not isinstance(model, kind):
        raise GramletError(f"{name} is a {type(model).__name__}, and cannot be loaded as a {kind.__name__}")
    model.name_or_path = model.config.name_or_path = str(name)
    if peft_adapter:
        model.load_adapter(peft_adapter, adapter_kwargs=peft_options)
    return result


def registered_tables(source: Checkpoint, takes_budget: bool = False) -> dict[str, Any]:
    """The tables of an attached folder, opened with the options of `register`."""
    level, placement = registered.get("level"), registered.get("placement") or "ram"
    if (has_budget := registered.get("bits_read") is not None) and not takes_budget:
        raise GramletError(f"a budget applies to n-gram memory, and {source} has none")
    pack = attached_pack(source, level=1 if level == 1 else None)
    require_level(level, pack.manifest.tables)
    return {
        name: table.to(placement, deeper=under_budget(placement) if has_budget else None)
        for name, table in pack.items()
    }


def is_ours(name: Any, options: Mapping[str, Any]) -> bool:
    if not (config := _file(name, "config.json", options)):
        return False
    if b"ngram_pack" in config.read_bytes() or str(read_json(config).get("model_type")) in OWN_KINDS:
        return True
    return Path(name).is_dir() and is_attached_folder(config.parent)


def fetch(name: Any, download: Mapping[str, Any]) -> Path:
    """Return the model's folder. A Hub model is downloaded at one commit, with the caller's token."""
    from huggingface_hub import snapshot_download

    subfolder = Path(download.get("subfolder") or "")
    if Path(name).is_dir():
        return Path(name) / subfolder
    if not (config := _file(name, "config.json", download)):
        raise GramletError(f"{name} is neither a folder nor a model that can be reached on the Hub")
    wanted = [INDEX, LEFT_OUT, "generation_config.json", "backbone-*", f"{PACK_FOLDER}/*", "*README.md"]
    wanted += [f"{start}*" for start in LEGAL_FILES]
    wanted += [UNSHARDED, "tokenizer*"] if str(read_json(config).get("model_type")) in OWN_KINDS else []
    snapshot_download(
        str(name),
        revision=config.parents[len(subfolder.parts)].name,
        allow_patterns=[Path(glob.escape(str(subfolder)), pattern).as_posix() for pattern in wanted],
        ignore_patterns=["*.deeper-*"] if registered.get("level") == 1 else None,
        **{key: value for key, value in download.items() if key not in ("revision", "subfolder", "proxies")},
    )
    return config.parent


def _file(name: Any, file: str, options: Mapping[str, Any]) -> Path | None:
    """Return None if the file is not available. transformers then reports the cause itself."""
    from gramlet._hf.internals import cached_file

    try:
        found = cached_file(
            name, file, **{k: options[k] for k in DOWNLOAD_OPTIONS if options.get(k) is not None}
        )
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def _under_peft_adapter(name: Any, options: Mapping[str, Any]) -> tuple[Any, str | None, dict[str, Any]]:
    """Return the base model's name and, if `name` is a peft adapter, that adapter and its options."""
    from gramlet._hf.internals import maybe_load_adapters

    download: Any = {key: options[key] for key in DOWNLOAD_OPTIONS if key in options}
    adapter, base, rest = maybe_load_adapters(name, download, **(options.get("adapter_kwargs") or {}))
    return base, adapter, rest


def _refuse_attached_gguf(name: Any, options: Mapping[str, Any]) -> None:
    """transformers does not notice that a split is absent, and would give the table random rows."""
    file = Path(options["gguf_file"])
    found = file if file.is_file() else _file(name, options["gguf_file"], options)
    if found and found.name == ATTACHED_MODEL and attached_ids(Checkpoint(found)):
        raise GramletError(
            f"{found} is attached to a pack, and only llama.cpp can serve such a GGUF: see `gramlet run`. "
            "To use it in transformers, convert it with `gramlet decompress`"
        )


def _float_type(dtype: Any) -> Any:
    import torch

    from gramlet._nn.embedding import FLOAT_TYPES

    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, dict) and found not in FLOAT_TYPES:
        raise GramletError(
            f"dtype must be a floating-point type of 16 bits or more, or its name, not {dtype!r}"
        )
    return found


def one_device(device_map: Any, source: object) -> Any:
    """The device for a model that gramlet builds itself."""
    import torch

    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError) as error:
        raise GramletError(f"{source} runs on one device, but device_map is {device_map!r}") from error


def refuse_options(options: Mapping[str, Any], source: object) -> None:
    """Reject the options of `from_pretrained` that a model built by gramlet would ignore."""
    if others := [
        key for key, value in options.items() if value and key not in IGNORED_OPTIONS and key[0] != "_"
    ]:
        raise GramletError(
            f"gramlet builds the model of {source} itself, and does not take {', '.join(others)}"
        )


def _check_device(device_map: Any) -> None:
    import torch

    if isinstance(device_map, str | int | torch.device) and device_map not in SPREADING_DEVICE_MAPS:
        try:
            torch.empty(0, device=device_map)
        except (AssertionError, ImportError, RuntimeError) as error:
            raise GramletError(
                f"the device {device_map!r} cannot be used: {str(error).splitlines()[0]}"
            ) from error
