import ctypes
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import torch

from benchmarks.codecs import ggml
from benchmarks.codecs.basis import seconds
from benchmarks.codecs.error import error_of, gaussian, packed
from benchmarks.codecs.figure import Figure
from engine_tests.llama.builds import base_library
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import Means
from gramlet._kernels import cpu
from gramlet._sources.gguf.types import BLOCK_TYPES, decode

ROWS = 8192
ROUNDS = 5
GGML_ROWS = 512  # its searched types are slow
GGML_TYPES = "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K"


class Method(NamedTuple):
    name: str
    bits: float  # a value, with gains and scales
    error: float
    rows: int  # that encode() takes
    encode: Callable[[], object]


def error_against_speed(scratch: Path) -> Iterator[Figure]:
    """error near 2 bits, and rows encoded a second from memory on one thread"""
    methods = list(_methods(gaussian(ROWS), scratch))
    rounds = [[method.rows / seconds(method.encode) for method in methods] for _ in range(ROUNDS)]
    rates = list(map(statistics.median, zip(*rounds, strict=True)))
    for method, rate in zip(methods, rates, strict=True):
        yield Figure(method.name, method.error, detail=f"{rate:,.0f} rows/s, {method.bits:.2f} bits")


def _methods(rows: np.ndarray, scratch: Path) -> Iterator[Method]:
    width = rows.shape[1]
    for effort in EFFORTS:
        error = error_of(packed(rows, scratch, effort=effort, basis=False)[:], rows)
        coding = Coding(*Format(2, effort=effort).code(width), Means.zero(width))
        encode: Callable[[], object] = partial(cpu.encode, coding, rows, threads=1)
        yield Method(f"CP {effort}", 2 + 16 / width, error, ROWS, encode)

    index = faiss.index_factory(width, "PQ64np")
    index.train(gaussian(8 * ROWS)[ROWS:])
    error = error_of(index.sa_decode(index.sa_encode(rows)), rows)
    yield Method("faiss PQ64np", 2, error, ROWS, partial(index.sa_encode, rows))

    encode = partial(torch.ops.quantized.embedding_bag_2bit_prepack, torch.from_numpy(rows))
    error = error_of(torch.ops.quantized.embedding_bag_2bit_unpack(encode()).numpy(), rows)
    yield Method("torch min-max", 2 + 32 / width, error, ROWS, encode)

    library, few = ctypes.CDLL(str(base_library())), rows[:GGML_ROWS]
    for name in GGML_TYPES:
        quantise = partial(ggml.quantise, library, few, name, weighted=True)
        error = error_of(decode(quantise(), name), few)
        yield Method(f"ggml {name}", BLOCK_TYPES[name].bits, error, GGML_ROWS, quantise)
