"""Tiny transformers checkpoints with random weights, and the stock models that they are compared with."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 128
TOKENS = torch.tensor([[5, 6, 7, 1, 9, 10, 33, 90], [100, 3, 3, 64, 127, 0, 12, 8]])
QWEN_TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": 1,
    "layer_types": ["linear_attention", "indexed_attention"],
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
    "num_experts": 2, "num_experts_per_tok": 1,
    "hc_count": 2, "hc_lowrank": 4,
    "ple_layer_ids": [1], "ple_embed_dim": 640, "heads_per_ngram": 2, "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}  # fmt: skip
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION = {"text_config": QWEN_TEXT, "vision_config": VISION}
DENSE = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
GPT2 = {
    "vocab_size": VOCABULARY,
    "n_embd": 32,
    "n_layer": 1,
    "n_head": 2,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
EMBEDDING = "model.embed_tokens.weight"

# kind -> class, its settings, and the tensor to compress where no table is recognised
KINDS = {
    "qwen_exp": ("Qwen4ExpForCausalLM", QWEN_TEXT, None),
    "qwen_moe": ("Qwen4MoeForCausalLM", QWEN_TEXT, None),
    "qwen_exp_vision": ("Qwen4ExpForConditionalGeneration", QWEN_VISION, None),
    "qwen_moe_vision": ("Qwen4MoeForConditionalGeneration", QWEN_VISION, None),
    "llama_tied": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": True}, EMBEDDING),
    "llama_untied": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": False}, EMBEDDING),
    "llama_head": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": False}, "lm_head.weight"),
    "phi_biased_head": ("PhiForCausalLM", DENSE | {"tie_word_embeddings": True}, EMBEDDING),
    "gemma_scaled": ("Gemma3ForCausalLM", DENSE | {"head_dim": 16}, EMBEDDING),
    "gpt2": ("GPT2LMHeadModel", GPT2, "transformer.wte.weight"),
}  # fmt: skip


def save_model(folder, kind, seed=0, shard_size="1GB", **settings):
    """Every weight is random: Qwen's convolution and norms start at zero, and would hide their paths."""
    name, defaults, _ = KINDS[kind]
    stock = getattr(transformers, name, None) or pytest.skip(f"this transformers has no {name}")
    model = stock(stock.config_class(**json.loads(json.dumps(defaults | settings))))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load_stock(folder, **options):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, use_kernels=False, **options)


def stock_on_decoded_rows(folder, pack, **options):
    model = load_stock(folder, **options)
    for name, table in pack.items():
        model.get_parameter(name).data.copy_(torch.from_numpy(table.lookup(np.arange(table.rows))))
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-5, rtol=0)


def rewrite(source, target, change=lambda tensors: tensors, file_of=None, config=None):
    """A copy of a one-file checkpoint with other tensors, files or settings."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = change(load_file(source / "model.safetensors"))
    files = {name: file_of(name) if file_of else "model.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file(
            {n: t.clone() for n, t in tensors.items() if files[n] == file}, target / file, {"format": "pt"}
        )
    if file_of:
        (target / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    edit_config(target, **(config or {}))
    return target


def table_apart(name):
    return "table.safetensors" if ".ngram_embedding." in name else "rest.safetensors"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
