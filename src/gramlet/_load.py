"""`load_model` joins a checkpoint, its pack and a budget. It imports torch only when it is called."""

from collections.abc import Callable
from typing import Any

from gramlet._attach.attached import attached_tables
from gramlet._attach.matching import matching_pack
from gramlet._errors import GramletError
from gramlet._gaterq import calibration
from gramlet._hf import loading
from gramlet._hf.loading import OWN_KINDS, load, other_tables
from gramlet._pack.pack import Pack
from gramlet._pack.placement import resolve, under_budget
from gramlet._sources.config import DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER
from gramlet._sources.models import is_adapter, open_model
from gramlet._sources.tensors import Checkpoint
from gramlet._util.arguments import Location, refuse_unused, require_extra

# `load_model` does not take these arguments of `from_pretrained`: it finds the files itself, runs no code
# from a checkpoint, and never initializes a weight at random.
UNSUPPORTED_OPTIONS = (
    "subfolder",
    "variant",
    "gguf_file",
    "state_dict",
    "trust_remote_code",
    "ignore_mismatched_sizes",
    "output_loading_info",
)
UNSUPPORTED_HUB_OPTIONS = ("token", "cache_dir", "force_download", "local_files_only", "proxies")


def _load_decoder(*arguments: Any, **options: Any) -> Any:
    from gramlet._decoder.pretrained import load_decoder

    return load_decoder(*arguments, **options)


def _load_adapter(*arguments: Any, **options: Any) -> Any:
    from gramlet._adapters.storage import load_adapter

    return load_adapter(*arguments, **options)


OWN_KINDS.update({DECODER_TYPE: _load_decoder, ENGRAM_ADAPTER: _load_adapter, XGRAM_ADAPTER: _load_adapter})


def load_model(
    checkpoint: Location,
    pack: Location | None = None,
    placement: str = "ram",
    *,
    deeper: str | None = None,
    bits_read: float | None = None,
    policy: str = "damage",
    recompute_gate: bool = True,
    dtype: Any = None,
    device_map: Any = None,
    threads: int | None = None,
    revision: str | None = None,
    trust_pack: bool = False,
    base: Any = None,
    **options: Any,
) -> Any:
    """Load a model that reads its tables from a pack.

    The original tables are neither allocated nor downloaded. The model's `pack_tables` attribute maps each
    name to its `Table`, whose counters show what was read.

    Args:
        checkpoint: A folder or a Hub id. It can be a transformers model, a model from `gramlet train`, an
            adapter, or an attached model.
        pack: The folder or Hub id of a pack. By default, an attached model uses its own pack, and any other
            model uses its original tables.
        placement: Where to keep the pack's tables. Use "ram", or "disk" to read rows when they are needed. To
            decode on a GPU, use "cuda", "cuda:N" or "pinned" (host memory).
        deeper: The placement of a ladder's levels after the first. The default is `placement`. With a budget,
            the default is "disk", or "pinned" for a GPU.
        bits_read: The budget: the mean number of levels that a lookup reads from a calibrated ladder. By
            default, all levels are read.
        policy: The rule that chooses which lookups read more levels: "damage", "gate", "frequency" or
            "random".
        recompute_gate: Whether to compute the gate again after more levels are read. False saves one
            projection, but the gate keeps the error of level 1.
        dtype, device_map: The data type and the devices of the backbone, as in transformers'
            `from_pretrained`.
        threads: The number of threads for large lookups. The default is one per core.
        revision: The branch, tag or commit of a checkpoint on the Hub.
        trust_pack: Whether to use the pack even if it cannot be checked, because the checkpoint's own rows
            are missing or unreadable. This also accepts a pack that was fitted to another backbone.
        base: For an adapter, a loaded base model to add it to. By default, the base model that the adapter
            names is loaded.
        options: Further arguments for transformers' `from_pretrained`, such as `quantization_config` or
            `offload_folder`.
    """
    require_extra()
    resolve(placement, deeper)
    calibration.check_policy(policy)
    if bits_read in (None, 1):
        refuse_unused(
            "without a bits_read above 1", policy=policy != "damage", recompute_gate=not recompute_gate
        )
    source = open_model(checkpoint, revision)
    options = {"dtype": dtype, "device_map": device_map, "base": base, **_passed_on(source, options)}
    if base is not None and not is_adapter(source):
        raise GramletError(f"`base` applies only to an adapter, and {source} is not an adapter")
    if pack is None and not attached_tables(source):
        if bits_read is not None:
            raise GramletError(f"bits_read needs a ladder pack, and {source} has no pack")
        refuse_unused(
            "without a pack",
            placement=placement != "ram",
            deeper=deeper,
            threads=threads,
            trust_pack=trust_pack,
        )
        return load(source, {}, **options)

    # A budget of one bit is level 1 alone: it needs neither thresholds nor the deeper files.
    opened = matching_pack(source, pack, threads, trust_pack, level=1 if bits_read == 1 else None)
    set_budget = (
        None if bits_read is None else _prepare_budget(source, opened, bits_read, policy, recompute_gate)
    )
    deeper = deeper or (under_budget(str(placement)) if bits_read not in (None, 1) else None)
    tables = {name: table.to(placement, deeper=deeper) for name, table in opened.items()}
    model = load(source, {**tables, **other_tables(source, tables, placement, threads)}, **options)
    if set_budget:
        set_budget(model)
    return model


def _prepare_budget(
    source: Checkpoint, pack: Pack, bits_read: float, policy: str = "damage", recompute_gate: bool = True
) -> Callable[[Any], None]:
    from gramlet._gaterq.refinement import set_budget
    from gramlet._gaterq.sites import require_sites

    errors = calibration.ladder_errors(pack)
    calibration.check_budget(bits_read, len(errors))
    if bits_read == 1:
        return lambda model: None
    stored = calibration.read_calibration(pack, calibration.calibrated_model(source, pack))
    thresholds = stored.thresholds(policy, bits_read, errors)

    def apply(model: Any) -> None:
        sites = require_sites(model, {name: model.pack_tables[name] for name in pack})
        set_budget(sites, stored, thresholds, policy, recompute_gate)

    return apply


loading.prepare_budget = _prepare_budget


def _passed_on(source: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
    for name in UNSUPPORTED_OPTIONS + (UNSUPPORTED_HUB_OPTIONS if source.store.revision else ()):
        if options.get(name):
            raise GramletError(
                f"load_model does not take {name}. To use it, attach the pack, call `gramlet.register()`, "
                "and load the model with transformers' own `from_pretrained`"
            )
    return options
