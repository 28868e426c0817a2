"""All that gramlet takes from transformers beyond its documented interface. Importing this checks it."""

from collections.abc import Collection, Sequence
from typing import Any

from transformers import PreTrainedModel

from gramlet._seams import Library, Seams

TRANSFORMERS = Library("transformers", "5.27.1")

_MODEL = "transformers:PreTrainedModel"
SEAMS: Seams = {
    "transformers.conversion_mapping:get_model_conversion_mapping": "model ...",
    "transformers.core_model_loading:WeightRenaming": None,
    "transformers.core_model_loading:rename_source_key": (
        "source_key weight_renamings weight_converters base_model_prefix meta_state_dict ..."
    ),
    "transformers.quantizers:AutoHfQuantizer.supports_quant_method": "quantization_config_dict ...",
    f"{_MODEL}._keys_to_ignore_on_save": None,
    f"{_MODEL}._tied_weights_keys": None,
    f"{_MODEL}.get_expanded_tied_weights_keys": "self all_submodels ...",
    f"{_MODEL}.should_save_on_this_rank": "self is_main_process ...",
}
# The parts of Qwen's PLE layer that GateRQ hooks or reads. They exist only once a layer is built.
PLE_PARTS = (
    "conv1d.weight hc_count key_proj norm_conv.weight norm_key norm_query value_proj "
    "ple_embedding.ngram_heads_offsets"
)

TRANSFORMERS.require(SEAMS)


def supports_quantization(quantization_config: Any) -> bool:
    from transformers.quantizers import AutoHfQuantizer

    return AutoHfQuantizer.supports_quant_method(quantization_config)


def tied_pairs(model: PreTrainedModel) -> list[tuple[str, str]]:
    TRANSFORMERS.require_of(model, "all_tied_weights_keys")
    return list(model.all_tied_weights_keys.items())


def leave_out_of_saves(model: Any, names: list[str]) -> None:
    """Trainer then does not list them as missing when it resumes."""
    model._keys_to_ignore_on_save = names


def saves_on_this_rank(model: PreTrainedModel, is_main_process: bool) -> bool:
    return model.should_save_on_this_rank(is_main_process)


def parameter_paths(model: PreTrainedModel, names: Sequence[str]) -> dict[str, str]:
    """Where transformers would put each tensor: GPT-2's wte.weight is transformer.wte.weight, for one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    state = model.state_dict()
    paths = {
        name: rename_source_key(name, renamings, [], model.base_model_prefix, state)[0] for name in names
    }
    return {name: name if path not in state and name in state else path for name, path in paths.items()}


def untie(model: PreTrainedModel, paths: Collection[str]) -> None:
    """Also for later calls of `tie_weights`, which lm-evaluation-harness makes."""
    parts = {name: part for name, part in model.named_modules() if isinstance(part, PreTrainedModel)}
    for name, part in parts.items():
        part._tied_weights_keys = {
            target: origin
            for target, origin in part.get_expanded_tied_weights_keys().items()
            if not any(f"{name}.{path}".lstrip(".") in paths for path in (target, origin))
        }
    for part in parts.values():
        part.all_tied_weights_keys = part.get_expanded_tied_weights_keys(all_submodels=True)
