from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import gramlet
from benchmarks.codecs.error import error_of, gaussian
from benchmarks.codecs.figure import Figure
from benchmarks.codecs.lookup import WARM_ROWS, large_pack, race
from gramlet._pack.parts import rows_per_block

WIDTH, BAG, BAGS = 128, 32, 1024
QUANTISED = {8: "byte", 4: "4bit", 2: "2bit"}  # torch's names


def speed(scratch: Path) -> Iterator[Figure]:
    """sums of 32 random rows of 8 M x 128, 1,024 bags a call on one thread, against torch's float32 bag"""
    draw = partial(gaussian, width=WIDTH)
    table = gramlet.open(large_pack(scratch, WARM_ROWS, draw), threads=1)["rows"].to("ram")
    block = torch.from_numpy(draw(rows_per_block(WIDTH)))  # which large_pack repeats
    dense = block.repeat(WARM_ROWS // len(block), 1)
    bags: dict[str, Callable[..., torch.Tensor]] = {
        "float32": torch.nn.EmbeddingBag.from_pretrained(dense, mode="sum"),
        "CP": gramlet.EmbeddingBag(table, "sum"),
    }
    sizes = {"float32": 4 * WIDTH, "CP": WIDTH // 4 + 2}
    for bits, name in QUANTISED.items():
        records = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(dense)
        bags[f"torch {bits}-bit"] = partial(
            getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets"), records
        )
        sizes[f"torch {bits}-bit"] = records.shape[1]

    offsets, ids = torch.arange(BAGS) * BAG, torch.randint(WARM_ROWS, (BAGS * BAG,))
    exact = np.add.reduceat(dense[ids].numpy(), offsets.numpy())
    times = race([partial(bag, offsets=offsets) for bag in bags.values()], BAGS * BAG)
    for (name, bag), time in zip(bags.items(), times, strict=True):
        error = error_of(bag(ids, offsets=offsets).numpy(), exact)
        yield Figure(
            f"{name}: speed-up",
            times[0] / time,
            at_least=1.5 if name == "CP" else None,
            detail=f"{time:.0f} ns and {sizes[name]} bytes a row, error {error:.2g}",
        )
