"""The transformers class that a checkpoint names, loaded with no remote code and no random weight."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from gramlet._attach.backbone import Backbone
from gramlet._errors import GramletError
from gramlet._families.discovery import FAMILIES
from gramlet._memory.tables import Table
from gramlet._models import stock
from gramlet._models.modules import check_token_ids
from gramlet._models.swap import Swap
from gramlet._sources import tensors
from gramlet._sources.config import setting
from gramlet._transformers import supports_quantization


def _read_config(source: tensors.Checkpoint, folder: Path) -> PreTrainedConfig:
    model_type = source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        _refuse_unknown(source, f"model type {model_type!r}")
    # transformers would only warn, and then read the quantised bytes as weights.
    quantization = setting(source.config, "quantization_config")
    try:
        supported = quantization is None or supports_quantization(quantization)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise GramletError(f"transformers refuses the config.json of {source}: {error}") from error
    if not supported:
        _refuse_unknown(source, f"quantisation {quantization.get('quant_method')!r}")
    return config


def load_pretrained(
    backbone: Backbone, folder: Path, tables: Mapping[str, Table], options: Mapping[str, Any]
) -> Any:
    """Through `from_pretrained`, which takes `options`. What that would only warn of is an error here."""
    source = backbone.checkpoint
    kind: Any = _model_class(source, _read_config(source, folder))  # refused before any weight is fetched
    options = {
        "use_kernels": False,  # they are code from the Hub
        **options,
        "ignore_mismatched_sizes": True,  # refused below, by name
        "output_loading_info": True,
    }
    with stock.swapping(Swap(backbone, tables, strict=True)):
        model, report = kind.from_pretrained(folder, **options)
    _check_loaded(source, report)
    model.name_or_path = model.config.name_or_path = str(source)
    if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
        embedding.register_forward_pre_hook(check_token_ids)
    return model


def _model_class(source: tensors.Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel]:
    if config.architectures:
        found = getattr(transformers, config.architectures[0], None)
    else:
        found = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        _refuse_unknown(source, f"architecture {(config.architectures or [config.model_type])[0]!r}")
    return found


def _check_loaded(source: tensors.Checkpoint, report: Mapping[str, Any]) -> None:
    """transformers gives random values to what it could not load. Only the hash's constants are computed."""
    for name, stored, needed in sorted(report["mismatched_keys"]):
        raise GramletError(f"{source} has {name} as {list(stored)}, but config.json describes {list(needed)}")
    computed = tuple(ending for family in FAMILIES for ending in family.computed_tensors)
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith(computed)):
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise GramletError(f"{source} lacks {missing[0]}{more}, and the model would run on random values")


def _refuse_unknown(source: tensors.Checkpoint, what: str) -> NoReturn:
    served = any(f.engines and f.config_key and setting(source.config, f.config_key) for f in FAMILIES)
    advice = ". vLLM and SGLang serve it on a pack, and gramlet-vllm-calibrate calibrates it"
    raise GramletError(
        f"{source} has the {what}, which is unknown to transformers {transformers.__version__}; "
        f"gramlet runs no code from a checkpoint{advice if served else ''}"
    )
