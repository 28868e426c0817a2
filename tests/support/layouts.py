"""Small checkpoints in the real families' layouts, written without gramlet's help."""

import json

import ml_dtypes
import numpy as np

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
BF16 = ml_dtypes.bfloat16
NAMES = {
    np.dtype(dtype): name
    for name, dtype in {
        "F8_E4M3": E4M3, "F8_E5M2": E5M2, "F8_E8M0": E8M0, "BF16": BF16,
        "F16": "f2", "F32": "f4", "I64": "i8", "I32": "i4", "U32": "u4", "I8": "i1", "U8": "u1",
    }.items()
}  # fmt: skip
QWEN = "model.language_model.layers.1.ple.ple_embedding"
QWEN_PRIMES = [101, 103, 107, 109]


def relative_error(decoded, rows):
    decoded, rows = np.asarray(decoded, float), np.asarray(rows, float)
    return np.square(decoded - rows).sum() / np.square(rows).sum()


def every_row(table):
    return table.lookup(np.arange(table.rows))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def save(path, tensors, metadata=None):
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(t.tobytes() for t in tensors.values()))
    return path


def save_checkpoint(folder, config, files):
    folder.mkdir(parents=True, exist_ok=True)
    for file, tensors in files.items():
        save(folder / file, tensors)
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def deepseek(folder, rng):
    """Returns the true rows of each table. Heads of 101 to 137 rows, each with a mean of its own."""
    primes = {1: [101, 103, 107, 109], 14: [113, 127, 131, 137]}
    files, truth = {"model-00001-of-00003.safetensors": {"embed.weight": np.ones((64, 32), BF16)}}, {}
    for shard, (layer, sizes) in enumerate(primes.items(), 2):
        rows = rng.normal(size=(sum(sizes), 256)) + np.repeat(rng.normal(0, 2, (4, 256)), sizes, axis=0)
        scale = 2 ** np.ceil(np.log2(np.abs(rows).reshape(-1, 8, 32).max(axis=2) / 448))
        weight = (rows / scale.repeat(32, axis=1)).astype(E4M3)
        truth[f"layers.{layer}.engram.embed.weight"] = weight.astype(float) * scale.repeat(32, axis=1)
        files[f"model-{shard:05}-of-00003.safetensors"] = {
            f"layers.{layer}.engram.embed.weight": weight,
            f"layers.{layer}.engram.embed.scale": scale.astype(E8M0),
            f"layers.{layer}.engram.wkv.weight": np.ones((64, 1024), E4M3),
            f"layers.{layer}.engram.wkv.scale": np.ones((2, 32), E8M0),
        }
    text_config = {
        "engram_layer_ids": list(primes),
        "engram_num_embeddings": [sum(sizes) for sizes in primes.values()],
        "engram_max_ngram_size": 3,
        "engram_n_heads": 2,
        "engram_vocab_size": 100,
        "engram_compressed_vocab_size": 64,
    }
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    save_checkpoint(folder, {"text_config": text_config, "quantization_config": quantization}, files)
    return truth


def qwen(folder, rng, fp8=True, leave_out=None):
    """Twelve shards, shuffled over three files, with their one scale last and tiny padding rows."""
    rows = rng.normal(0, 0.01, (512, 160))
    rows[sum(QWEN_PRIMES) :] *= 1e-16
    scale = np.array([2e-4], BF16)
    stored = (rows / float(scale[0])).astype(E4M3) if fp8 else rows.astype(BF16)
    files = {f"model-{file}.safetensors": {} for file in range(3)}
    for turn, shard in enumerate(rng.permutation(12)):
        if shard != leave_out:
            name = f"{QWEN}.ngram_embedding.shard_{shard}.weight"
            files[f"model-{turn % 3}.safetensors"][name] = stored[43 * shard : 43 * shard + 43]
    files["model-2.safetensors"] |= {
        f"{QWEN}.layer_multipliers": np.array([3, 5, 7]),
        f"{QWEN}.ngram_heads_vocab_sizes": np.array(QWEN_PRIMES),
        f"{QWEN}.ngram_heads_offsets": np.array([0, 101, 204, 311]),
    } | ({f"{QWEN}.ngram_embedding.weight_scale": scale} if fp8 else {})
    text_config = {"ple_layer_ids": [2], "split_ngram_parts": 12, "make_ngram_vocab_size_divisible_by": 128}
    save_checkpoint(folder, {"text_config": text_config}, files)
    return {f"{QWEN}.ngram_embedding.weight": stored.astype(float) * (float(scale[0]) if fp8 else 1)}


def longcat(folder, rng):
    tables = {
        f"model.ngram_embeddings.embedders.{i}.weight": rng.normal(size=(2 * 16 + 2 * i + 1, 256)).astype(
            BF16
        )
        for i in range(12)
    }
    others = {"model.ngram_embeddings.post_projs.0.weight": np.ones((48, 256), BF16)}
    config = {"vocab_size": 16, "ngram_vocab_size_ratio": 2, "emb_neighbor_num": 4, "emb_split_num": 4}
    save_checkpoint(folder, config, {"model.safetensors": dict(sorted(tables.items())) | others})
    return {name: table.astype(float) for name, table in tables.items()}
