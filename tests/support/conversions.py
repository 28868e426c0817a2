"""Small models as their releases and conversions store them. One seed gives one model, in every form."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import quantisers as q
from layouts import BF16, E4M3, QWEN_PRIMES, save, save_checkpoint

RELEASE, MLX = "model.language_model.", "language_model.model."
SCALE = 2.0**-12
QWEN_MULTIPLIERS = [40323955908725927, 35454616657218691, 55314113489879455]  # transformers', for 128 tokens


@dataclass
class Model:
    config: dict
    backbone: dict
    tables: dict = field(default_factory=dict)  # the tensors that hold them
    truth: dict = field(default_factory=dict)  # the rows of each
    side_file: str | None = None  # which the index leaves out
    metadata: dict | None = None

    def add(self, module, rows, store):
        stored, values = store(rows)
        self.tables |= {f"{module}.{leaf}": tensor for leaf, tensor in stored.items()}
        return values

    def save(self, folder):
        files = {"model-00001-of-00002.safetensors": self.backbone}
        if self.tables and not self.side_file:
            files["model-00002-of-00002.safetensors"] = dict(sorted(self.tables.items()))
        save_checkpoint(folder, self.config, files)
        if self.side_file:
            save(folder / self.side_file, self.tables, self.metadata)
        return folder


def noise(*shape, seed):
    return np.random.default_rng(seed).normal(0, 0.02, shape)


def qwen(store=q.bf16, prefix=RELEASE, shard="shard_{}", shared=None, side_file=None, seed=0):
    """Twelve shards, of which the last is short. MLX's conversions store no hash."""
    layer = f"{prefix}layers.1.ple"
    table, rows = f"{layer}.ple_embedding.ngram_embedding", noise(512, 160, seed=seed)
    text = {"ple_layer_ids": [2], "ple_embed_dim": 640, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
    text |= {"vocab_size": 128, "split_ngram_parts": 12}
    model = Model({"text_config": text}, {f"{prefix}embed_tokens.weight": np.ones((128, 32), BF16)})
    model.backbone |= {f"{layer}.{part}_proj.weight": np.ones((32, 640), BF16) for part in ("key", "value")}
    if prefix == MLX:
        model.config["quantization"] = {"bits": 6, "group_size": 64}  # of the backbone
    else:
        model.backbone |= {
            f"{layer}.ple_embedding.layer_multipliers": np.array(QWEN_MULTIPLIERS),
            f"{layer}.ple_embedding.ngram_heads_vocab_sizes": np.array(QWEN_PRIMES),
            f"{layer}.ple_embedding.ngram_heads_offsets": np.array([0, 101, 204, 311]),
        }
    shards = (
        {f"{table}.{shard.format(n)}": rows[43 * n :][:43] for n in range(12)} if shard else {"ngram": rows}
    )
    model.truth[f"{table}.weight"] = np.concatenate([model.add(*item, store) for item in shards.items()])
    model.tables |= {f"{table}.{leaf}": value for leaf, value in (shared or {}).items()}
    model.side_file = side_file
    return model


def mtplx(bits, seed=0):
    model = qwen(
        q.affine(bits) if bits else q.bf16, MLX, None, side_file="ngram-table.safetensors", seed=seed
    )
    model.config["text_config"]["ngram_sidecar"] = True
    model.metadata = {"ngram_bits": str(bits), "ngram_group_size": "32", "rows": "512", "dim": "160"}
    return model


def deepseek(store, prefix="", seed=0):
    text = {"engram_layer_ids": [1, 14], "engram_max_ngram_size": 3, "engram_n_heads": 2}
    text |= {"engram_vocab_size": 20, "engram_compressed_vocab_size": 64, "engram_head_dim": 256}
    model = Model({"text_config": text}, {f"{prefix}embed.weight": np.ones((64, 32), BF16)})
    for layer, height in (1, 23 + 29 + 31 + 37), (14, 41 + 43 + 47 + 53):
        module = f"{prefix}layers.{layer}.engram"
        model.backbone[f"{module}.wkv.weight"] = np.ones((8, 1024), BF16)
        rows = noise(height, 256, seed=(seed, layer))
        model.truth[f"{module}.embed.weight"] = model.add(f"{module}.embed", rows, store)
    return model


def longcat(store=q.bf16, seed=0, **config):
    """Lite and Next: 12 tables from 2 * 16 + 1 rows."""
    keys = {"vocab_size": 16, "ngram_vocab_size_ratio": 2, "emb_neighbor_num": 4, "emb_split_num": 4}
    model = Model(
        keys | {"hidden_size": 768} | config, {"model.embed_tokens.weight": np.ones((16, 768), BF16)}
    )
    for index in range(12):
        module, rows = (
            f"model.ngram_embeddings.embedders.{index}",
            noise(33 + 2 * index, 64, seed=(seed, index)),
        )
        model.backbone[f"model.ngram_embeddings.post_projs.{index}.weight"] = np.ones((8, 64), BF16)
        model.truth[f"{module}.weight"] = model.add(module, rows, store)
    return model


def longcat_2(store=q.bf16, padding=0, seed=0, **config):
    """16 tables from int(2.567 * 16) + 1 rows."""
    keys = {"vocab_size": 16, "oe_vocab_size_ratio": 2.567, "oe_neighbor_num": 5, "oe_split_num": 4}
    keys |= {"architectures": ["LongcatCausalLM"], "hidden_size": 1024}
    model = Model(keys | config, {"model.embed_tokens.weight": np.ones((16, 1024), BF16)})
    for index in range(16):
        module, height = f"model.oe_embed_tokens{index}", 42 + 2 * index
        model.backbone[f"model.oe_embed_proj{index}.weight"] = np.ones((8, 64), BF16)
        rows = noise(height + padding, 64, seed=(seed, index))
        model.truth[f"{module}.weight"] = model.add(module, rows, store)[:height]
    return model


def hunyuan(store=q.bf16, module="engram", prefix="model.", seed=0):
    """With layers 2 and 3, the two spellings both have a `layers.2`, and mean different tables by it."""
    sizes = {"2": [[23, 29], [31, 37]], "3": [[19, 17], [41, 43]]}
    text = {"engram_layer_ids": [2, 3], "engram_layer_head_vocab_sizes": sizes, "engram_seed": 5}
    text |= {"engram_n_head_per_ngram": 2, "engram_n_embed_per_ngram": 192, "vocab_size": 64}
    config = {"model_type": "hy_v4_flash", **text}
    if prefix != "model.":
        config = {"model_type": "hy_v4_flash_vl", "text_config": text}
    model = Model(config, {f"{prefix}embed_tokens.weight": np.ones((64, 32), BF16)})
    for layer in 2, 3:
        base = f"{prefix}layers.{layer - (module == 'engram_layer')}.{module}"
        model.backbone[f"{base}.lookup_table"] = (
            np.arange(60, dtype="i8" if module == "engram" else "i4") // 2
        )
        model.backbone[f"{base}.value_proj.weight"] = np.ones((8, 384), BF16)
        table = f"{base}.multi_head_embedding.embedding"
        model.truth[f"{table}.weight"] = model.add(table, noise(120, 96, seed=(seed, layer)), store)
    return model


def gemma(store=q.bf16, prefix="model.", seed=0):
    """As in Gemma 3n, the vocabulary is larger than the table."""
    text = {"vocab_size": 104, "vocab_size_per_layer_input": 96}
    text |= {"num_hidden_layers": 3, "hidden_size_per_layer_input": 64}
    model = Model(
        text if prefix == "model." else {"text_config": text},
        {
            f"{prefix}embed_tokens.weight": np.ones((104, 32), BF16),
            f"{prefix}per_layer_model_projection.weight": np.ones((192, 32), BF16),
        },
    )
    table = f"{prefix}embed_tokens_per_layer"
    model.truth[f"{table}.weight"] = model.add(table, noise(96, 192, seed=seed), store)
    return model


ONE_SCALE = {"weight_scale": np.array([SCALE], BF16)}
for_mlx = partial(qwen, prefix=MLX, shard="shards.{}")

# By model, its release and then the other forms. Each takes a seed.
FORMS = {
    "qwen": {
        "release": qwen,
        "fp8": partial(qwen, q.unscaled(SCALE), shared=ONE_SCALE),
        "freetoken": partial(qwen, q.unscaled(SCALE), shared=ONE_SCALE, side_file="ple-table-0.safetensors"),
        "fp8-by-row": partial(qwen, q.by_row(E4M3)),
        "int8-by-row": partial(qwen, q.by_row("i1")),
        "nvfp4": partial(qwen, q.nvfp4(SCALE), shared={"weight_scale_2": np.array(SCALE, "f4")}),
        "mlx-bf16": for_mlx,
        **{f"mlx-{bits}": partial(for_mlx, q.affine(bits)) for bits in (2, 3, 4, 5, 6, 8)},
        "mlx-mxfp8": partial(for_mlx, q.mxfp8("scales", "u4", "u1")),
        "omlx-4-of-fp8": partial(for_mlx, q.unscaled(SCALE, q.affine(4)), shared=ONE_SCALE),
        "mtplx-4": partial(mtplx, 4),
        "mtplx-bf16": partial(mtplx, 0),
    },
    "deepseek": {
        "release": partial(deepseek, q.mxfp8()),
        "weight_scale": partial(deepseek, q.mxfp8("weight_scale"), "model."),
        "u8-scales": partial(deepseek, q.mxfp8("weight_scale", scale_type="u1"), "model."),
        "int8": partial(deepseek, q.by_row("i1")),
        "quark": partial(deepseek, q.by_row(E4M3, shape=-1, scale_type="f4")),
        "mxfp4": partial(deepseek, q.mxfp4),
        "mlx-4": partial(deepseek, q.affine(4), MLX),
        "mlx-2-in-64s": partial(deepseek, q.affine(2, 64), MLX),
    },
    "longcat": {
        "release": longcat,
        "next": partial(longcat, vocab_size=35, text_vocab_size=16, model_type="longcat_next"),
        "int8": partial(longcat, q.by_row("i1", shape=-1), vocab_size=35, text_vocab_size=16),
    },
    "longcat-2": {
        "release": longcat_2,
        "2.5": partial(longcat_2, model_type="pro_v", oe_ignore_tokens="3:5"),
        "padded": partial(longcat_2, padding=6, embP=2),
        "padded-fp8": partial(longcat_2, q.by_row(E4M3), padding=6, embP=2),
        "mlx-4": partial(longcat_2, q.affine(4)),
    },
    "hunyuan": {
        "release": hunyuan,
        "fp8": partial(hunyuan, q.by_row(E4M3, "weight_scale_inv", -1)),
        "engram_layer": partial(hunyuan, module="engram_layer"),
        "vl-fp8": partial(hunyuan, q.by_row(E4M3, "weight_scale_inv", -1), "engram_layer", RELEASE),
    },
    "gemma": {
        "release": gemma,
        "multimodal": partial(gemma, prefix=RELEASE),
        **{f"int{bits}": partial(gemma, q.gemma(bits, 64), RELEASE) for bits in (2, 4, 8)},
        "mlx-4": partial(gemma, q.affine(4, 64), MLX),
    },
}
EVERY_FORM = [(model, form) for model, forms in FORMS.items() for form in forms]
