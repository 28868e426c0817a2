"""Each takes rows, and returns the tensors that a converter would store, by leaf, and the rows they mean."""

import numpy as np
from layouts import BF16, E4M3, E8M0

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def packed(codes, bits, dtype):
    """Each row as one little-endian integer, with code j at bit j * bits."""
    numbers = (
        sum(code << bits * place for place, code in enumerate(row)) for row in codes.astype(int).tolist()
    )
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return np.frombuffer(data, dtype).reshape(len(codes), -1)


def peaks(rows, group):
    return np.abs(rows).reshape(len(rows), -1, group).max(axis=2)


def spread(scales, rows):
    return scales.astype(float).repeat(rows.shape[1] // scales.shape[1], axis=1)


def bf16(rows):
    return {"weight": rows.astype(BF16)}, rows.astype(BF16).astype(float)


def by_row(dtype, leaf="weight_scale", shape=(-1, 1), scale_type=BF16):
    def store(rows):
        scales = (peaks(rows, rows.shape[1]) / 126).astype(scale_type)
        codes = rows / spread(scales, rows)
        codes = (np.rint(codes) if dtype == "i1" else codes).astype(dtype)
        return {"weight": codes, leaf: scales.reshape(shape)}, codes.astype(float) * spread(scales, rows)

    return store


def mxfp8(leaf="scale", code_type=E4M3, scale_type=E8M0):
    def store(rows):
        scales = 2 ** np.ceil(np.log2(peaks(rows, 32) / 448))
        codes = (rows / spread(scales, rows)).astype(E4M3)
        stored = {"weight": codes.view(code_type), leaf: scales.astype(E8M0).view(scale_type)}
        return stored, codes.astype(float) * spread(scales, rows)

    return store


def unscaled(scale, store=None):
    """Rows in units of one `scale`, which lies elsewhere: as FP8, or as `store` has them."""

    def in_units(rows):
        codes = (rows / scale).astype(E4M3)
        stored, values = store(codes.astype(float)) if store else ({"weight": codes}, codes.astype(float))
        return stored, values * scale

    return in_units


def _fp4(rows, scales):
    steps = np.abs(np.abs(rows / spread(scales, rows))[..., None] - FP4).argmin(axis=2)
    return packed(steps + 8 * (rows < 0), 4, "u1"), np.sign(rows) * FP4[steps] * spread(scales, rows)


def mxfp4(rows):
    scales = 2 ** np.ceil(np.log2(peaks(rows, 32) / 6))
    codes, values = _fp4(rows, scales)
    return {"weight": codes, "scale": scales.astype(E8M0).view("u1")}, values


def nvfp4(overall):
    def store(rows):
        scales = (peaks(rows, 16) / 6 / overall).astype(E4M3)
        codes, values = _fp4(rows, scales.astype(float) * overall)
        return {"weight": codes, "weight_scale": scales}, values

    return store


def affine(bits, group=32):
    """MLX's. It counts from the end that is further from zero, so about half the scales are negative."""

    def store(rows):
        groups = rows.reshape(len(rows), -1, group)
        low, high = groups.min(axis=2), groups.max(axis=2)
        biases = np.where(high > -low, high, low).astype(BF16)
        scales = (np.where(high > -low, low - high, high - low) / (2**bits - 1)).astype(BF16)
        codes = np.rint((rows - spread(biases, rows)) / spread(scales, rows)).clip(0, 2**bits - 1)
        stored = {"weight": packed(codes, bits, "<u4"), "scales": scales, "biases": biases}
        return stored, codes * spread(scales, rows) + spread(biases, rows)

    return store


def gemma(bits, group):
    def store(rows):
        half = 2 ** (bits - 1)
        scales = (peaks(rows, group) / (half - 0.5)).astype("f4")
        codes = np.rint(rows / spread(scales, rows)).clip(-half, half - 1)
        stored = codes.astype("i1") if bits == 8 else packed(codes + half, bits, "u1")
        return {"embedding_quantized": stored, "embedding_scale": scales}, codes * spread(scales, rows)

    return store
