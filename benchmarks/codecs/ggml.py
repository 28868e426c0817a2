import ctypes
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.codecs.error import error_of, gaussian, packed
from benchmarks.codecs.figure import Figure
from engine_tests.llama.builds import base_library
from gramlet._sources.gguf.types import BLOCK_TYPES, decode


def against_ggml(scratch: Path) -> Iterator[Figure]:
    """ggml's own quantisers on 2,048 Gaussian rows of width 256, against the best pack that is no larger"""
    rows, ggml = gaussian(2048), ctypes.CDLL(str(base_library()))
    ours = {}  # bits a value, with the gain -> error
    for bits in (1, 2, 3, 4):
        size = bits + 16 / rows.shape[1]
        ours[size] = error_of(packed(rows, scratch, bits=bits).lookup(np.arange(len(rows))), rows)
        yield Figure(f"CP, {bits}-bit", ours[size], detail=f"{size:.2f} bits")
    ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    for name, kind in BLOCK_TYPES.items():
        weighted = error_of(_round_trip(ggml, rows, name, True), rows)
        needs_weights = ggml.ggml_quantize_requires_imatrix(kind.id)
        plain = weighted if needs_weights else error_of(_round_trip(ggml, rows, name, False), rows)
        rival = ours[max(size for size in ours if size <= kind.bits)]
        detail = f"{kind.bits:.2f} bits, blocks of {kind.block}; {weighted:.3g} with flat importance weights"
        yield Figure(name, plain, detail=f"{detail}; CP {rival:.3g}")


def _round_trip(ggml: ctypes.CDLL, rows: np.ndarray, dtype: str, weighted: bool) -> np.ndarray:
    """Decoded by gramlet's reader, which this checks against ggml's encoder too."""
    return decode(quantise(ggml, rows, dtype, weighted), dtype)


def quantise(ggml: ctypes.CDLL, rows: np.ndarray, dtype: str, weighted: bool) -> np.ndarray:
    kind, (count, width) = BLOCK_TYPES[dtype], rows.shape
    blocks, weights = np.empty((count, kind.row_bytes(width)), np.uint8), np.ones(width, np.float32)
    shape = map(ctypes.c_int64, (0, count, width))
    written = ggml.ggml_quantize_chunk(
        kind.id, rows.ctypes, blocks.ctypes, *shape, weights.ctypes if weighted else None
    )
    assert written == blocks.nbytes
    return blocks
