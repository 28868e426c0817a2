"""Lookups alone, of random rows into BF16."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.codecs.figure import Figure
from benchmarks.kernels.sizes import Sizes
from benchmarks.kernels.tables import WIDTH, Fp8Table, RandomTable
from benchmarks.kernels.timing import Timing, on_device, on_host
from gramlet._kernels import gpu

MOVED_BYTES = 66 + 2 * WIDTH  # for a row: its 2-bit record in, and BF16 out


def from_device(sizes: Sizes) -> Iterator[Figure]:
    """2-bit CP against a fused FP8 gather, both in GPU memory."""
    cp, fp8 = RandomTable(sizes.rows, "cuda"), Fp8Table(sizes.rows, "cuda")
    for tokens in sizes.tokens:
        ours, theirs, detail = _race(cp, fp8, tokens, sizes)
        yield Figure(f"device, {tokens:,} tokens: CP time / FP8", ours / theirs, at_most=1, detail=detail)

    source = torch.randint(256, (sizes.rows * 32,), dtype=torch.uint8, device=cp.device)
    target = torch.empty_like(source)
    copying = on_device(lambda ids: target.copy_(source), _batch(cp, 1, sizes)[0], sizes.rows)
    copied = 2 * len(source) / copying.microseconds / 1000  # GB/s, read and written
    moved = MOVED_BYTES * tokens * sizes.rows_per_token / ours / 1000
    detail = f"{moved:,.0f} of {copied:,.0f} GB/s"
    yield Figure(f"device, {tokens:,} tokens: share of a copy", moved / copied, at_least=0.5, detail=detail)

    centred = _time(RandomTable(sizes.rows, "cuda", runs=sizes.heads), tokens, sizes)
    yield Figure(
        "device, a mean for each head: time / none", centred.microseconds / ours, detail=str(centred)
    )
    batches, out = _batch(cp, 1, sizes)
    yield Figure("host time of an eager lookup, us", on_host(lambda ids: cp.lookup(ids, out), batches))


def from_pinned(sizes: Sizes) -> Iterator[Figure]:
    """The same two, both in pinned host memory."""
    cp, fp8 = RandomTable(sizes.rows, "pinned"), Fp8Table(sizes.rows, "pinned")
    for tokens in sizes.tokens:
        ours, theirs, detail = _race(cp, fp8, tokens, sizes)
        target = 2 if tokens == sizes.tokens[-1] else None
        yield Figure(
            f"pinned, {tokens:,} tokens: FP8 time / CP", theirs / ours, at_least=target, detail=detail
        )


def with_basis(sizes: Sizes) -> Iterator[Figure]:
    """2 bits with a basis for each head, in GPU memory, against a plain lookup and torch's product."""
    table = RandomTable(sizes.rows, "cuda", runs=sizes.heads, basis=True)
    plain, head_rows = RandomTable(sizes.rows, "cuda"), sizes.rows // sizes.heads
    matrices = torch.randn(sizes.heads, WIDTH, WIDTH, dtype=torch.bfloat16, device=table.device)
    starts = torch.arange(sizes.heads, device=table.device) * sizes.rows // sizes.heads

    for tokens in sizes.tokens:
        shape = sizes.calls, tokens * sizes.rows_per_token // sizes.heads, sizes.heads
        batches = torch.randint(head_rows, shape, device=table.device) + starts
        out = torch.empty(*shape[1:], WIDTH, dtype=torch.bfloat16, device=table.device)
        lookup = partial(table.lookup, out=out)
        time = partial(on_device, batches=batches, rows=head_rows, starts=starts)

        expected, sweep = lookup(batches[0]).clone(), {}
        for tile in sizes.tiles:
            with patch.multiple(gpu, SMALL_TILE=tile, LARGE_TILE=tile):
                torch.testing.assert_close(lookup(batches[0], out=out.zero_()), expected, atol=0, rtol=0)
                sweep[tile] = time(lookup)
        ours = time(lookup)
        theirs = time(lambda ids, out=out: plain.lookup(ids, out).transpose(0, 1) @ matrices)
        best = min(sweep, key=sweep.get)
        yield Figure(
            f"basis, {tokens:,} tokens: time / plain and a product",
            ours.microseconds / theirs.microseconds,
            at_most=1,
            detail=f"basis {ours}, plain and a BF16 product {theirs}; at Tile{tuple(best)} {sweep[best]}",
        )


def at_full_size(sizes: Sizes) -> Iterator[Figure]:
    """2-bit CP in GPU memory, with as many rows as DeepSeek's two tables."""
    cp = RandomTable(sizes.full_rows, "cuda")
    for tokens in sizes.tokens:
        timing = _time(cp, tokens, sizes)
        yield Figure(f"{cp.rows:,} rows, {tokens:,} tokens: us", timing.microseconds, detail=str(timing))


def _race(cp: RandomTable, fp8: Fp8Table, tokens: int, sizes: Sizes) -> tuple[float, float, str]:
    """CP as shipped and FP8 at its best launch. The detail also gives CP's best, for tuning."""
    cp_sweep, fp8_sweep = {}, {}
    for launch in sizes.launches:
        with patch.multiple(gpu, SMALL_BATCH=launch, LARGE_BATCH=launch):
            cp_sweep[launch] = _time(cp, tokens, sizes)
        fp8.launch = launch
        fp8_sweep[launch] = _time(fp8, tokens, sizes)
    best, fp8.launch = min(cp_sweep, key=cp_sweep.get), min(fp8_sweep, key=fp8_sweep.get)
    ours, theirs = _time(cp, tokens, sizes), _time(fp8, tokens, sizes)  # afresh: a sweep's minimum is lucky
    detail = f"CP {ours}, FP8 {theirs}; CP at Launch{tuple(best)} {cp_sweep[best]}"
    return ours.microseconds, theirs.microseconds, detail


def _time(table: RandomTable | Fp8Table, tokens: int, sizes: Sizes) -> Timing:
    batches, out = _batch(table, tokens, sizes)
    return on_device(lambda ids: table.lookup(ids, out), batches, table.rows)


def _batch(table: RandomTable | Fp8Table, tokens: int, sizes: Sizes) -> tuple[torch.Tensor, torch.Tensor]:
    batches = torch.randint(table.rows, (sizes.calls, tokens, sizes.rows_per_token), device=table.device)
    return batches, torch.empty(*batches.shape[1:], WIDTH, dtype=torch.bfloat16, device=table.device)
