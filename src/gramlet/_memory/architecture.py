"""A decoder's shape in one vocabulary for all families, and its config.json in each family's own."""

from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from gramlet._checkpoints import deepseek
from gramlet._checkpoints.xgram.config import XGramConfig, spelled_out
from gramlet._errors import GramletError
from gramlet._memory.token_map import build_token_map, vocabulary_size

MODEL_TYPE = "gramlet"
FORMAT_VERSION = 1
FAMILIES = ("none", "engram", "qwen", "longcat", "xgram")
QWEN_SHARDS = 4


def check_family(memory: object) -> None:
    if memory not in FAMILIES:
        raise GramletError(f"unknown memory family {memory!r}: choose from {', '.join(FAMILIES)}")


@dataclass(frozen=True)
class Architecture:
    """Where a field is None, it follows the family's released model."""

    hidden_size: int = 256
    layers: int = 4
    attention_heads: int = 4
    key_value_heads: int | None = None  # by default, one for each attention head; half as many for X-GRAM
    context: int = 256  # tokens per training sequence
    streams: int | None = None  # residual streams: 4, but 1 for LongCat and X-GRAM
    memory_layers: tuple[int, ...] | None = (
        None  # blocks, from 0: two for Engram, one for Qwen, all for X-GRAM
    )
    max_order: int | None = None  # longest n-gram: 4, but 3 for Qwen
    heads_per_order: int = 2
    rows_per_head: int = 20_000
    row_width: int | None = None  # 256, but 160 for Qwen
    xgram: XGramConfig | None = None

    def config(self, memory: str, tokenizer: Tokenizer, eos: int) -> dict[str, Any]:
        """The contents of config.json."""
        check_family(memory)
        if self.xgram and memory != "xgram":
            raise GramletError(f"the settings describe an X-GRAM, but the memory is {memory!r}: choose xgram")
        streams = self.streams or (1 if memory in ("longcat", "xgram") else 4)
        config = {
            "model_type": MODEL_TYPE,
            "format_version": FORMAT_VERSION,
            "architectures": ["GramletForCausalLM"],
            "memory": memory,
            "vocab_size": vocabulary_size(tokenizer),
            "eos_token_id": eos,
            "hidden_size": self.hidden_size,
            "intermediate_size": 3 * self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.attention_heads,
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-6,
            "hc_count" if memory == "qwen" else "hc_mult": streams,
        }
        if memory == "xgram":
            return config | self._xgram_keys()
        if self.key_value_heads:
            config["num_key_value_heads"] = self.key_value_heads
        if memory == "engram":
            return config | self._engram_keys(tokenizer, eos)
        if memory == "qwen":
            return config | self._qwen_keys()
        if memory == "longcat":
            return config | self._longcat_keys(vocabulary_size(tokenizer))
        return config

    def _engram_keys(self, tokenizer: Tokenizer, eos: int) -> dict[str, Any]:
        layer_ids = sorted(set(self.memory_layers or (self._early_layer, self.layers // 2)))
        keys = {
            "engram_layer_ids": layer_ids,
            "engram_max_ngram_size": self.max_order or 4,
            "engram_n_heads": self.heads_per_order,
            "engram_vocab_size": self.rows_per_head,
            "engram_head_dim": self.row_width or 256,
            "engram_pad_token_id": eos,
            "engram_compressed_vocab_size": int(build_token_map(tokenizer).max()) + 1,
        }
        rows = [sum(deepseek.layer_hash(keys, layer_id).head_sizes) for layer_id in layer_ids]
        return keys | {"engram_num_embeddings": rows}

    def _qwen_keys(self) -> dict[str, Any]:
        order = self.max_order or 3
        return {
            "ple_layer_ids": sorted({layer + 1 for layer in self.memory_layers or (self._early_layer,)}),
            "ple_embed_dim": (order - 1) * self.heads_per_order * (self.row_width or 160),
            "ple_conv_kernel_size": 4,
            "ngram_size": order,
            "heads_per_ngram": self.heads_per_order,
            "ngram_vocab_size_base": self.rows_per_head,
            "make_ngram_vocab_size_divisible_by": 128,
            "split_ngram_parts": QWEN_SHARDS,
        }

    def _longcat_keys(self, vocab_size: int) -> dict[str, Any]:
        if self.memory_layers:
            raise GramletError("LongCat's memory joins the token embedding, so it takes no memory_layers")
        return {
            "emb_neighbor_num": self.max_order or 4,
            "emb_split_num": self.heads_per_order,
            # Half a row more, so that int(ratio * vocab_size) is rows_per_head however the product rounds.
            "ngram_vocab_size_ratio": (self.rows_per_head + 0.5) / vocab_size,
            "ngram_row_width": self.row_width or 256,
        }

    def _xgram_keys(self) -> dict[str, Any]:
        xgram = self.xgram or XGramConfig()
        if self.memory_layers:
            if xgram.layers is not None:
                raise GramletError("memory_layers and xgram.layers say the same thing: give one of them")
            xgram = replace(xgram, layers=self.memory_layers)
        # With half as many, two value views are as wide as the model, which is what "1x" stands for.
        halved = self.attention_heads if self.attention_heads % 2 else self.attention_heads // 2
        return {
            "num_key_value_heads": self.key_value_heads or halved,
            "xgram": spelled_out(xgram, self.layers),
        }

    @property
    def _early_layer(self) -> int:
        """The released models have a memory in block 1. A shallow model needs the blocks after it."""
        return 1 if self.layers >= 4 else 0
