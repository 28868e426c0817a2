import ctypes
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import matplotlib.figure
import numpy as np
import torch
from matplotlib.ticker import NullFormatter, StrMethodFormatter

import gramlet
from benchmarks import RESULTS
from benchmarks.codecs import ggml
from benchmarks.codecs.basis import seconds
from benchmarks.codecs.error import error_of, gaussian, packed
from benchmarks.codecs.figure import Figure
from engine_tests.llama.builds import base_library
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.coding import Coding
from gramlet._codecs.program import Means
from gramlet._evaluation.plots import GGML_COLOUR, PACK_COLOUR, STYLE
from gramlet._kernels import cpu
from gramlet._sources.gguf.types import BLOCK_TYPES, decode

ROWS = 8192
ROUNDS = 5
GGML_ROWS = 512  # its searched types are slow
GGML_TYPES = "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K"
PEER_COLOUR = "#555555"


class Method(NamedTuple):
    name: str
    colour: str
    bits: float  # a value, with gains and scales
    error: float
    rows: int  # that encode() takes
    encode: Callable[[], object]


def error_against_speed(scratch: Path) -> Iterator[Figure]:
    """error near 2 bits, and rows encoded a second from memory on one thread; drawn in tradeoff-ISA.svg"""
    methods = list(_methods(gaussian(ROWS), scratch))
    rounds = [[method.rows / seconds(method.encode) for method in methods] for _ in range(ROUNDS)]
    rates = list(map(statistics.median, zip(*rounds, strict=True)))
    _draw(methods, rates)
    for method, rate in zip(methods, rates, strict=True):
        yield Figure(method.name, method.error, detail=f"{rate:,.0f} rows/s, {method.bits:.2f} bits")


def _methods(rows: np.ndarray, scratch: Path) -> Iterator[Method]:
    width = rows.shape[1]
    for effort in EFFORTS:
        error = error_of(packed(rows, scratch, effort=effort, basis=False)[:], rows)
        coding = Coding(*Format(2, effort=effort).code(width), Means.zero(width))
        encode: Callable[[], object] = partial(cpu.encode, coding, rows, threads=1)
        yield Method(f"CP {effort}", PACK_COLOUR, 2 + 16 / width, error, ROWS, encode)

    index = faiss.index_factory(width, "PQ64np")
    index.train(gaussian(8 * ROWS)[ROWS:])
    error = error_of(index.sa_decode(index.sa_encode(rows)), rows)
    yield Method("faiss PQ64np", PEER_COLOUR, 2, error, ROWS, partial(index.sa_encode, rows))

    encode = partial(torch.ops.quantized.embedding_bag_2bit_prepack, torch.from_numpy(rows))
    error = error_of(torch.ops.quantized.embedding_bag_2bit_unpack(encode()).numpy(), rows)
    yield Method("torch min-max", PEER_COLOUR, 2 + 32 / width, error, ROWS, encode)

    library, few = ctypes.CDLL(str(base_library())), rows[:GGML_ROWS]
    for name in GGML_TYPES:
        quantise = partial(ggml.quantise, library, few, name, weighted=True)
        error = error_of(decode(quantise(), name), few)
        yield Method(f"ggml {name}", GGML_COLOUR, BLOCK_TYPES[name].bits, error, GGML_ROWS, quantise)


def _draw(methods: list[Method], rates: list[float]) -> None:
    with matplotlib.rc_context(STYLE):
        figure = matplotlib.figure.Figure((9, 4.5), layout="constrained", facecolor="white")
        axes = figure.subplots()
        for method, rate in zip(methods, rates, strict=True):
            axes.plot(rate, method.error, "o", color=method.colour)
            leftwards = method.colour == GGML_COLOUR or rate == max(rates)
            axes.annotate(
                f"{method.name}, {method.bits:.2f} bits" if method.colour != PACK_COLOUR else method.name,
                (rate, method.error),
                xytext=(-6 if leftwards else 6, 0),
                textcoords="offset points",
                horizontalalignment="right" if leftwards else "left",
                verticalalignment="center",
                color=method.colour,
                fontsize=8,
            )
        axes.set(
            xscale="log", yscale="log", ylabel="squared error / energy", yticks=(0.06, 0.08, 0.1, 0.2, 0.3)
        )
        axes.set(xlabel=f"rows encoded a second, on one thread with {gramlet.isa()}")
        axes.set_title(
            "Gaussian rows of width 256, which CP codes in 2.06 bits a value: lower right is better"
        )
        axes.margins(0.04, 0.08)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        figure.savefig(RESULTS / f"tradeoff-{gramlet.isa()}.svg", metadata={"Date": None})
