"""Time on the GPU, apart from time on the host."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

REPLAYS = 15


class Timing(NamedTuple):
    microseconds: float  # the median, for one call
    spread: float  # between the quartiles, as a share of the median

    def __str__(self) -> str:
        return f"{self.microseconds:,.1f} us ±{self.spread / 2:.0%}"


def on_device(
    call: Callable[[Tensor], object], batches: Tensor, rows: int, starts: Tensor | int = 0
) -> Timing:
    """Replays one graph that makes a call for each of `batches`, as an engine would.

    Every replay reads new ids, so that records come from memory and not from a cache. They lie among `rows`
    from `starts` on, which may give each head its own.
    """
    call(batches[0])  # compiles
    if not batches.is_cuda:  # a rehearsal
        return Timing(on_host(call, batches[:1]), 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for ids in batches:
            call(ids)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + REPLAYS)]
    torch.cuda._sleep(10**7)  # cycles. The host queues every replay meanwhile, so none waits for it
    for start, stop in events:
        batches.random_(rows).add_(starts)
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(stop) / len(batches) for start, stop in events[1:]]
    low, median, high = statistics.quantiles(times)
    return Timing(median, (high - low) / median)


def on_host(call: Callable[[Tensor], object], batches: Tensor) -> float:
    """The median of the microseconds that Python spends in a call, without a graph."""
    times = []
    for ids in batches:
        started = time.perf_counter()
        call(ids)
        times.append(1e6 * (time.perf_counter() - started))
    return statistics.median(times)
