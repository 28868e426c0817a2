"""transformers' own classes and loader, with tables swapped in while the model is still without memory."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from gramlet._errors import GramletError
from gramlet._families.discovery import FAMILIES
from gramlet._memory.tables import Table, TableEmbedding, check_shape
from gramlet._models.modules import TableHead, check_reads_table, check_token_ids, serve_embedding
from gramlet._sources import tensors
from gramlet._sources.config import setting
from gramlet._transformers import parameter_paths, supports_quantization, tied_pairs, untie


def read_config(source: tensors.Checkpoint, folder: Path) -> PreTrainedConfig:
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
    _model_class(source, config)
    return config


def load_pretrained(
    source: tensors.Checkpoint,
    config: PreTrainedConfig,
    folder: Path,
    files: Mapping[Path, Sequence[tensors.Tensor]],
    tables: Mapping[str, Table],
    dtype: Any,
    device_map: Any,
) -> PreTrainedModel:
    """The model that `config` describes, from the backbone in `files` and the `tables`."""
    stock, weights = _model_class(source, config), _map_weights(files)
    served: dict[str, nn.Module] = {}

    def build(model: PreTrainedModel, *arguments: Any, **options: Any) -> None:
        stock.__init__(model, *arguments, **options)  # on the meta device
        model.__class__ = stock
        served.update(_serve_tables(model, tables, weights))

    # transformers reads a class's module to choose its attention, and distrusts modules other than its own.
    builder: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    model, report = builder.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        generation_config=_generation_config(folder),
        dtype=dtype,
        device_map=device_map,
        use_kernels=False,  # they are code from the Hub
        ignore_mismatched_sizes=True,  # refused below, by name
        output_loading_info=True,
    )
    _check_loaded(source, report)
    for name, module in served.items():
        check_reads_table(module, name)
    model.name_or_path = model.config.name_or_path = str(source)
    if isinstance(embedding := model.get_input_embeddings(), nn.Embedding | TableEmbedding):
        embedding.register_forward_pre_hook(check_token_ids)
    if tables:
        model.save_pretrained = _refuse_saving
    return model


def _model_class(source: tensors.Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel]:
    if config.architectures:
        found = getattr(transformers, config.architectures[0], None)
    else:
        found = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        _refuse_unknown(source, f"architecture {(config.architectures or [config.model_type])[0]!r}")
    return found


def _map_weights(files: Mapping[Path, Sequence[tensors.Tensor]]) -> dict[str, Tensor]:
    """Views of the mapped files: nothing is read until transformers places it."""
    weights: dict[str, Tensor] = {}
    for path, stored in files.items():
        with safe_open(path, framework="pt") as file:
            weights |= {tensor.name: file.get_tensor(tensor.name) for tensor in stored}
    return weights


def _generation_config(folder: Path) -> transformers.GenerationConfig | None:
    if (folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(folder)
    return None


def _serve_tables(
    model: PreTrainedModel, tables: Mapping[str, Table], stored: Collection[str]
) -> dict[str, nn.Module]:
    """Replace each table's module, and those tied to it that have no stored weight of their own."""
    paths = parameter_paths(model, [*tables, *stored])
    served = {paths[name]: (name, table) for name, table in tables.items()}
    own_weight = set(paths.values())
    for pair in tied_pairs(model):
        for path, twin in (pair, pair[::-1]):
            if twin in served and path not in own_weight:
                served[path] = served[twin]
    untie(model, served)
    return {path: _serve(model, path, name, table) for path, (name, table) in served.items()}


def _serve(model: PreTrainedModel, path: str, name: str, table: Table) -> nn.Module:
    owner, _, parameter = path.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False)).get(owner)
    if module is None:
        raise GramletError(f"cannot serve {name}: {type(model).__name__} has no module {owner}")
    if parameter == "weight" and isinstance(module, nn.Embedding):
        shape, replacement = module.weight.shape, serve_embedding(module, table)
    elif parameter == "weight" and type(module) is nn.Linear and module is model.get_output_embeddings():
        shape, replacement = module.weight.shape, TableHead(table, module.bias)
    else:
        raise GramletError(
            f"cannot serve {name}: only embeddings and the output head can read a table, and {path} belongs "
            f"to a {type(module).__name__}. `gramlet decompress` writes it as an ordinary tensor"
        )
    check_shape(name, table, shape)
    model.set_submodule(owner, replacement)
    return replacement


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


def _refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    raise GramletError(
        "this model holds no copy of its tables, and once saved it would load with random rows: "
        "`gramlet attach` writes a checkpoint that runs on a pack"
    )
