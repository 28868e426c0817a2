import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gramlet
from benchmarks.codecs.error import gaussian, packed
from benchmarks.codecs.figure import Figure
from gramlet._kernels.cpu import Encoded
from gramlet._pack import manifest, parts
from gramlet._pack.writer import PackWriter, Provenance

WARM_ROWS = 2**23
COLD_ROWS = 2**26  # 4.4 GB, so that read-ahead cannot win by caching the whole file
COLD_IDS, COLD_ROUNDS = 1536, 7


def large_pack(
    scratch: Path, rows: int, draw: Callable[[int], np.ndarray] = gaussian, **options: Any
) -> Path:
    """One block of real records, repeated: lookups cost the same, and encoding takes a second."""
    packed(draw(parts.rows_per_block(256)), scratch, **options)
    small = manifest.read_manifest(scratch / "pack")
    (entry,) = small.tables
    tiers = [parts.read_block(scratch / "pack", entry, tier, 0) for tier in range(len(entry.tiers))]
    block = Encoded(np.hstack(tiers), 1, list(entry.errors))
    origin = replace(entry.origin, tensors=(replace(entry.origin.tensors[0], rows=rows),))
    entry = replace(entry, rows=rows, origin=origin)
    writer = PackWriter(scratch / "large", replace(small, tables=(entry,)), "", {}, {})
    with writer.resuming(overwrite=True):
        for file in entry.side_files:
            writer.write_file(file, (scratch / "pack" / file).read_bytes())
        for index in range(entry.blocks):
            writer.write_block(0, index, block, Provenance("", ""))
        writer.finish(lambda finished: None)
    return writer.out


def race(
    contenders: list[Callable[[torch.Tensor], object]], count: int, among: int = WARM_ROWS
) -> list[float]:
    """Median nanoseconds per row. Contenders take turns, each with fresh random ids."""
    times: list[list[int]] = [[] for _ in contenders]
    for _ in range(max(100, 200_000 // count)):
        for lookup, spent in zip(contenders, times, strict=True):
            ids = torch.randint(among, (count,))
            started = time.perf_counter_ns()
            lookup(ids)
            spent.append(time.perf_counter_ns() - started)
    return [statistics.median(spent) / count for spent in times]


def warm(scratch: Path) -> Iterator[Figure]:
    """random rows of 8 M to BF16 on one thread, against torch.index_select; both fill a given buffer"""
    table = gramlet.open(large_pack(scratch, WARM_ROWS), threads=1)["rows"].to("ram")
    dense = torch.empty(WARM_ROWS, 256, dtype=torch.bfloat16)
    for ids in torch.arange(WARM_ROWS).split(2**16):
        table.lookup(ids, out=dense[ids[0] : ids[-1] + 1])
    for count, target in ((49_152, 4), (1536, 2), (48, 1)):
        ours, theirs = torch.zeros(2, count, 256, dtype=torch.bfloat16)
        select = partial(torch.index_select, dense, 0, out=theirs)
        peer, own = race([select, partial(table.lookup, out=ours)], count)
        yield Figure(
            f"speed-up at {count:,} ids",
            peer / own,
            at_least=target,
            detail=f"{own:.0f} / {peer:.0f} ns a row",
        )
    # Without cache or TLB misses: what is left is the decoding.
    (alone,) = race(
        [partial(table.lookup, out=torch.zeros(1536, 256, dtype=torch.bfloat16))], 1536, among=1024
    )
    yield Figure("ns a row to decode cached records", alone)


def first_level(scratch: Path) -> Iterator[Figure]:
    """a ladder's level 1 against 2-bit CP, as in the lookup section"""
    cp = gramlet.open(large_pack(scratch, WARM_ROWS), threads=1)["rows"].to("ram")
    ladder = gramlet.open(large_pack(scratch, WARM_ROWS, ladder=2), threads=1)["rows"].to(
        "ram", deeper="disk"
    )
    for count in (49_152, 1536, 48):
        out = torch.zeros(count, 256, dtype=torch.bfloat16)
        peer, own = race([partial(cp.lookup, out=out), partial(ladder.lookup, out=out, level=1)], count)
        yield Figure(
            f"speed-up at {count:,} ids", peer / own, at_least=1, detail=f"{own:.0f} / {peer:.0f} ns a row"
        )


def cold(scratch: Path) -> Iterator[Figure]:
    """random rows of 67 M from an empty page cache, against copying the same records from a plain mmap"""
    pack, rng = large_pack(scratch, COLD_ROWS), np.random.default_rng(0)
    (file,) = pack.glob("*.part-*")
    shape = COLD_ROWS, 66

    def rate(open_reader: Callable[[], Callable[[np.ndarray], object]]) -> float:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        read, ids = open_reader(), rng.integers(COLD_ROWS, size=COLD_IDS)
        started = time.perf_counter()
        read(ids)
        return COLD_IDS / (time.perf_counter() - started)

    readers = (
        lambda: (
            np.memmap(file, mode="r", offset=file.stat().st_size - np.prod(shape), shape=shape).__getitem__
        ),
        lambda: gramlet.open(pack, threads=1)["rows"].lookup,
    )
    rounds = [[rate(reader) for reader in readers] for _ in range(COLD_ROUNDS)]
    peer, own = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(
        f"speed-up at {COLD_IDS:,} ids", own / peer, at_least=15, detail=f"{own:,.0f} / {peer:,.0f} rows/s"
    )
