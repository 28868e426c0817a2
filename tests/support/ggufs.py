"""GGUF files, written and read by the gguf package, so that gramlet's own reader has an independent check."""

from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as Kind

TABLE, SCALE = "per_layer_token_embd.weight", "per_layer_token_embd.scale"
HEADS = [101, 103, 107, 109, 113, 127, 131, 137]


class Key(NamedTuple):
    value: object
    kind: Kind
    item: Kind | None = None


class Blocks(NamedTuple):
    """A tensor of any of ggml's types, even one that the package does not know."""

    data: np.ndarray
    type_id: int
    shape: tuple[int, ...]


def quantised(rows, dtype):
    kind = gguf.GGMLQuantizationType[dtype]
    return Blocks(gguf.quantize(rows, kind), kind, rows.shape)


def dequantised(blocks):
    return gguf.dequantize(blocks.data, blocks.type_id)


def open_writer(path, keys, **options):
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for name, key in keys.items():
        if name == "general.architecture":
            continue
        if not isinstance(key, Key):
            key = Key(key, Kind.UINT32 if type(key) is int else Kind.get_type(key))
        writer.add_key_value(name, key.value, key.kind, key.item)
    return writer


def save_gguf(path, keys, tensors, per_split=0):
    """Returns the first file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = open_writer(path, keys, split_max_tensors=per_split)
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data.view(np.int8), tensor.shape, tensor.type_id)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    first = writer.format_shard_names(path)[0]
    writer.close()
    return first


def load_gguf(path):
    """Keys and tensors, as `save_gguf` takes them."""
    reader = gguf.GGUFReader(path)
    keys = {
        name: Key(field.contents(), *field.types)
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.") and field.contents() != []
    }
    if "general.architecture" in keys:
        keys["general.architecture"] = keys["general.architecture"].value
    shapes = {tensor.name: tuple(tensor.shape[::-1].tolist()) for tensor in reader.tensors}
    return keys, {t.name: Blocks(np.array(t.data), t.tensor_type, shapes[t.name]) for t in reader.tensors}


def hash_keys(architecture, layers, sizes, multipliers, width):
    order = len(multipliers) // len(layers)
    keys = {
        "embedding_length_per_layer_input": width,
        "ple.layers": Key(layers, Kind.ARRAY, Kind.UINT32),
        "ple.ngram_size": order,
        "ple.heads_per_ngram": len(sizes) // len(layers) // (order - 1),
        "ple.layer_multipliers": Key(list(multipliers), Kind.ARRAY, Kind.UINT64),
        "ple.head_vocab_sizes": Key(list(sizes), Kind.ARRAY, Kind.UINT64),
        "ple.head_offsets": Key([sum(sizes[:head]) for head in range(len(sizes))], Kind.ARRAY, Kind.UINT64),
    }
    return {"general.architecture": architecture} | {
        f"{architecture}.{name}": key for name, key in keys.items()
    }


def outline(family, rng):
    """Keys and tensors with a family's table, of a model that cannot run. They agree with `layouts`."""
    keys, shape = {
        "qwen": (hash_keys("qwen4exp", [1], HEADS[:4], [3, 5, 7], 160), (512, 160)),
        "deepseek": (hash_keys("deepseek41", [1, 14], HEADS, [3, 5, 7, 9, 11, 13], 256), (sum(HEADS), 256)),
        "gemma": (
            {
                "general.architecture": "gemma4",
                "gemma4.block_count": 3,
                "gemma4.embedding_length_per_layer_input": 32,
            },
            (300, 96),
        ),
    }[family]
    tensors = {
        "token_embd.weight": quantised(rng.standard_normal((300, 32), np.float32), "Q8_0"),
        "output_norm.weight": rng.standard_normal(7, np.float32),
        TABLE: rng.standard_normal(shape, np.float32),
        "blk.0.ffn_up.weight": rng.standard_normal((5, 32)).astype(np.float16),
    }
    return keys | {"tokenizer.ggml.tokens": ["a", "bé", ""]}, tensors
