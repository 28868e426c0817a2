"""What only a real GPU can show."""

import re
from pathlib import Path

import pytest
import torch

from gramlet import GramletError
from gramlet._kernels import pinned

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize("ladder", ["plain", "basis"], indirect=True)
@pytest.mark.parametrize("placement", ["cuda", "pinned"])
def test_graphs_of_one_pool_alternate_with_eager_calls(placement, ladder, device, rng):
    table, pool, captured = ladder.to(placement), torch.cuda.graph_pool_handle(), []
    for tokens in (1, 4):
        ids = torch.zeros(tokens, 2, 24, dtype=torch.int32, device=device)[:, 1]
        table.lookup(ids)  # compiles
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            captured.append((graph, ids, table.lookup(ids)))
    table.counters(reset=True)
    for graph, ids, rows in captured * 3:
        fresh, eager = torch.from_numpy(rng.integers(0, 600, (2, *ids.shape)))
        ids.copy_(fresh)
        graph.replay()
        assert torch.equal(table.lookup(eager.to(device)).cpu(), ladder.lookup(eager))
        assert torch.equal(rows.cpu(), ladder.lookup(fresh))
    assert table.counters() == ladder.counters()


def test_a_lookup_joins_the_current_stream_and_does_not_wait_for_it(ladder, device):
    table, ids = ladder.to("cuda", deeper="pinned"), torch.zeros(600, dtype=torch.long, device=device)
    rows, wanted, stream = table.lookup(ids), torch.arange(600, device=device), torch.cuda.Stream()
    torch.cuda._sleep(1)  # loading a kernel for the first time may wait
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)  # cycles: about a second
        table.lookup(ids.copy_(wanted), out=rows)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(rows.cpu(), ladder.lookup(torch.arange(600)))


def test_pinned_memory_is_not_rounded_up_to_a_power_of_two(device):
    def mapped():
        return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    pinned.allocate((1, 1), device)  # starts the driver
    size, before = 2**30 + 2**24, mapped()
    records = torch.from_numpy(pinned.allocate((size // 64, 64), device)).fill_(1)
    assert records.is_pinned()
    assert mapped() - before < 1.1 * size
    del records
    assert mapped() - before < 0.1 * size


def test_a_table_that_does_not_fit_says_so(ladder):
    with pytest.raises(GramletError, match=r"needs 11\.0 TB on cuda:0, which has .* free"):
        ladder.to("cuda")._reader._allocate(0, 2**40)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_table_on_another_gpu_than_the_current_one(ladder):
    rows = ladder.to("cuda:1", deeper="pinned").lookup(torch.arange(600, device="cuda:1"))
    assert torch.equal(rows.cpu(), ladder.lookup(torch.arange(600)))
    assert torch.cuda.current_device() == 0
