import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import gramlet
from benchmarks.codecs.error import gaussian, packed
from benchmarks.codecs.figure import Figure
from benchmarks.codecs.lookup import large_pack, race
from gramlet._kernels import cpu

ROWS, WIDTH, IDS = 65_536, 256, 1536
LOOKUP_ROWS = 2**22


def sloping(rows: int) -> np.ndarray:
    """Variances that fall a hundredfold, along random directions."""
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(WIDTH, WIDTH))).Q
    return (gaussian(rows) * np.geomspace(10, 1, WIDTH) @ rotation).astype(np.float32)


def uneven_rows(scratch: Path) -> Iterator[Figure]:
    """row error at 2 bits with no flags, on rows that are not white and Gaussian"""
    rng, shape = np.random.default_rng(0), (ROWS, WIDTH)
    for name, rows in (
        ("Student's t(3)", rng.standard_t(3, shape)),
        ("2% non-zero", rng.normal(size=shape) * (rng.random(shape) < 0.02)),
        (
            "four columns 30 times as large",
            rng.normal(size=shape) * np.where(np.arange(WIDTH) % 64 == 7, 30, 1),
        ),
        ("variances falling a hundredfold", sloping(ROWS)),
    ):
        plain = packed(rows[:4096].astype(np.float32), scratch, basis=False).error
        error = packed(rows.astype(np.float32), scratch).error
        bits = gramlet.inspect(scratch / "pack")["tables"][0]["stored_bits"]
        yield Figure(name, error, at_most=0.076, detail=f"{bits:.2f} bits in all; {plain:.3f} with no basis")


def under_a_ladder(scratch: Path) -> Iterator[Figure]:
    """a ladder's error with a basis over that without, where variances fall a hundredfold"""
    rows, errors = sloping(8192), []
    for basis in (True, False):
        packed(rows, scratch, ladder=4, basis=basis)
        errors.append(gramlet.inspect(scratch / "pack")["tables"][0]["level_errors"])
    for level, (ours, plain) in enumerate(zip(*errors, strict=True), 1):
        yield Figure(f"level {level}", ours / plain, at_most=1, detail=f"{ours:.4f} / {plain:.4f}")


def speed(scratch: Path) -> Iterator[Figure]:
    """with a basis against without, at width 256 and 2 bits, on one thread"""
    rows = sloping(8192)
    for effort in ("default", "fast"):
        codings = [
            packed(rows, scratch, basis=basis, effort=effort)._reader._coding for basis in (True, False)
        ]
        codings[0] = replace(codings[0], code=replace(codings[0].code, analysis=codings[0].code.inverse()))
        rounds = [[seconds(cpu.encode, coding, rows[:4096]) for coding in codings] for _ in range(15)]
        ratio, own = statistics.median(plain / ours for ours, plain in rounds), min(rounds)[0]
        yield Figure(f"encoding, {effort}", ratio, at_least=0.8, detail=f"{4096 / own:,.0f} rows/s")

    ours, plain = (
        gramlet.open(large_pack(scratch, LOOKUP_ROWS, sloping, basis=basis), threads=1)["rows"].to("ram")
        for basis in (True, False)
    )
    matrix, (out, between, product) = torch.randn(WIDTH, WIDTH), torch.zeros(3, IDS, WIDTH)
    own, peer = race(
        [
            lambda ids: ours.lookup(ids, out),
            lambda ids: torch.mm(plain.lookup(ids, between), matrix, out=product),
        ],
        IDS,
        among=LOOKUP_ROWS,
    )
    yield Figure(
        "lookup / plain lookup and torch.mm",
        peer / own,
        at_least=1,
        detail=f"{own:.0f} / {peer:.0f} ns a row",
    )


def seconds(work, *arguments) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started
