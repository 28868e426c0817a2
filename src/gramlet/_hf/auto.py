"""Registers trained models and adapters with transformers' Auto classes.

This module may run while transformers is being imported, so it imports no model.
"""

from typing import Any

import transformers

from gramlet._hf import loading
from gramlet._sources.config import DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER
from gramlet._sources.models import base_name, borrows_tokenizer, open_model


class GramletConfig(transformers.PreTrainedConfig):
    model_type = DECODER_TYPE

    def __init__(self, **keys: Any) -> None:
        # Without `architectures`, `transformers serve` asks the Auto classes and not its own package.
        super().__init__(**{key: value for key, value in keys.items() if key != "architectures"})
        if isinstance(keys.get("base"), dict):
            self.eos_token_id = keys["base"].get("shape", {}).get("end_tokens")


class EngramAdapterConfig(GramletConfig):
    model_type = ENGRAM_ADAPTER


class XGramAdapterConfig(GramletConfig):
    model_type = XGRAM_ADAPTER


class ModelLoader:
    from_pretrained = staticmethod(loading.from_pretrained)


ModelLoader.__name__ = "GramletForCausalLM"  # `pipeline` warns unless it finds the model's class by name


class BaseTokenizerLoader:
    """An adapter uses its base model's tokenizer, unless the adapter contains that entire model."""

    @staticmethod
    def from_pretrained(name: Any, **options: Any) -> Any:
        download = {key: options[key] for key in loading.DOWNLOAD_OPTIONS if key in options}
        source = open_model(folder := loading.fetch(name, download))
        own = ("revision", "subfolder", "_from_auto", "_commit_hash")
        passed = {key: value for key, value in options.items() if key not in own}
        if borrows_tokenizer(source):
            return transformers.AutoTokenizer.from_pretrained(base_name(source), **passed)
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder, **passed)


CONFIGS = GramletConfig, EngramAdapterConfig, XGramAdapterConfig


def register_configs(module: Any) -> None:
    for config in CONFIGS:
        module.AutoConfig.register(config.model_type, config, exist_ok=True)


def register_models(module: Any) -> None:
    for config in CONFIGS:
        module.AutoModelForCausalLM.register(config, ModelLoader, exist_ok=True)


def register_tokenizers(module: Any) -> None:
    for config in CONFIGS[1:]:
        module.AutoTokenizer.register(config, BaseTokenizerLoader, exist_ok=True)
