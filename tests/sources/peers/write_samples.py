"""Has MLX and compressed-tensors quantise some rows, and saves their tensors beside their own decoding.

Needs `pip install mlx[cpu] compressed-tensors`. The samples here are from their versions 0.32.5 and 0.21.
"""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

ROWS = np.random.default_rng(0).normal(0, 0.02, (3, 128)).astype("f4")
HERE = Path(__file__).parent


def write_mlx():
    forms = [("affine", bits, 32) for bits in (2, 3, 4, 5, 6, 8)] + [("affine", 4, 64), ("affine", 2, 128)]
    tensors, config = {}, {}
    for mode, bits, group in (*forms, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)):
        module, settings = f"{mode}-{bits}-{group}", {"bits": bits, "group_size": group, "mode": mode}
        parts = mx.quantize(mx.array(ROWS), **settings)
        tensors |= {
            f"{module}.{leaf}": t for leaf, t in zip(("weight", "scales", "biases"), parts, strict=False)
        }
        tensors[f"decoded.{module}"] = mx.dequantize(*parts, **settings, dtype=mx.float32)
        config[module] = settings
    (HERE / "mlx").mkdir(exist_ok=True)
    mx.save_safetensors(HERE / "mlx/model.safetensors", tensors)
    (HERE / "mlx/config.json").write_text(json.dumps({"quantization": config}) + "\n")


def write_compressed_tensors():
    def scheme(**settings):
        return QuantizationScheme(targets=["Embedding"], weights=QuantizationArgs(**settings))

    tensors, rows = {}, torch.from_numpy(ROWS)
    for module, format, how in (
        ("int8", "int-quantized", scheme(num_bits=8, strategy="channel")),
        ("int8-zero", "int-quantized", scheme(num_bits=8, strategy="channel", symmetric=False)),
        ("fp8", "float-quantized", scheme(num_bits=8, type="float", strategy="channel")),
        *((f"int{b}", "pack-quantized", scheme(num_bits=b, strategy="group", group_size=32)) for b in (3, 4)),
        ("nvfp4", "nvfp4-pack-quantized", preset_name_to_scheme("NVFP4A16", ["Embedding"])),
        ("mxfp4", "mxfp4-pack-quantized", preset_name_to_scheme("MXFP4A16", ["Embedding"])),
    ):
        state, groups = {"weight": rows}, rows.reshape(len(rows), -1, how.weights.group_size or rows.shape[1])
        if module == "nvfp4":
            state["weight_global_scale"] = generate_gparam(rows.min(), rows.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), how.weights, state.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(format)
        stored = compressor.compress(state, how)
        tensors |= {f"{module}.{leaf}": tensor.contiguous().clone() for leaf, tensor in stored.items()}
        tensors[f"decoded.{module}"] = compressor.decompress(stored, how)["weight"]
    save_file(tensors, HERE / "compressed-tensors.safetensors")


if __name__ == "__main__":
    write_mlx()
    write_compressed_tensors()
