"""What each format would cost, measured on a sample of the user's own rows."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from gramlet._arguments import Location
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._codecs.program import Means
from gramlet._compress.centring import choose_means
from gramlet._compress.compress import record_bytes, source_tables
from gramlet._kernels import cpu
from gramlet._plan.fit import Size, backbone_bytes, describe_machine, fit
from gramlet._plan.ggml import ggml_types
from gramlet._plan.premise import examine
from gramlet._plan.recipe import Recipe
from gramlet._sources.gguf.types import rounding_error
from gramlet._sources.matrix import Matrix
from gramlet._sources.sampling import Sample, take_sample
from gramlet._sources.tensors import Checkpoint

FORMATS = (
    Format(1),
    *(Format(2, effort=effort) for effort in EFFORTS),
    Format(3),
    Format(4),
    *(Format(ladder=levels) for levels in (2, 3, 4)),
)
TRIAL_VALUES = 2**19  # encoded for each format, over all tables
ROWS_PER_THREAD = 64  # at least, so that every lane of every thread is timed at work


def plan(
    source: Location,
    *,
    tensor: str | Sequence[str] | None = None,
    threads: int | None = None,
    revision: str | None = None,
    gpus: int | None = None,
    gpu_memory: Size | None = None,
    host_memory: Size | None = None,
) -> dict[str, Any]:
    """Size, error and encoding time for each format, and how Gaussian the rows are, as plain data.

    Reads up to 32 MB of each table and writes nothing. The first arguments are those of `compress`.

    With `gpu_memory`, that of each of `gpus`, and `host_memory`, the key "fit" says which formats and
    placements fit that machine. A size is a number of GB, or a string such as "1.5TiB".
    """
    machine = describe_machine(gpus, gpu_memory, host_memory)
    threads, isa = cpu.thread_count(threads), cpu.isa()
    checkpoint = Checkpoint(source, revision)
    matrices = source_tables(checkpoint, tensor)
    backbone = backbone_bytes(checkpoint, matrices) if machine else 0  # may refuse, so before the sampling
    tables, trial_rows, totals = [], [], np.zeros((len(FORMATS), 4))
    for matrix in matrices:
        sample = take_sample(matrix)
        means = choose_means(matrix, sample)
        premise = examine(sample.rows, (means or Means.zero(matrix.width)).of(sample.ids))
        tables.append(
            {
                "name": matrix.name,
                "family": matrix.family,
                "rows": matrix.rows,
                "width": matrix.width,
                "source_dtype": matrix.pieces[0].tensor.dtype,
                "source_error": rounding_error(matrix.pieces[0].tensor.dtype),
                "source_bytes": matrix.stored_bytes,
                "means": len(means.starts) if means else 0,
                "zero_rows": float(1 - sample.rows.any(axis=1).mean()),
                "premise": premise and asdict(premise),
            }
        )
        count = max(TRIAL_VALUES // len(matrices) // matrix.width, ROWS_PER_THREAD * threads)
        trial_rows.append(sample.rows[:: max(1, len(sample.ids) // count)].copy())
        totals += [_trial(matrix, sample, means, count, format, threads) for format in FORMATS]
    formats = [
        {
            "flags": str(format),
            "codec": format.codec,
            "bits": format.bits or format.ladder,
            "effort": format.effort,
            "bytes": int(size),
            "first_level_bytes": int(totals[0, 0] if format.ladder else size),  # a 1-bit CP table
            "error": error / energy if energy else None,
            "seconds": seconds,
        }
        for format, (size, seconds, error, energy) in zip(FORMATS, totals.tolist(), strict=True)
    ]
    named = [matrix.name for matrix in matrices if tensor]
    recipe = Recipe(checkpoint, matrices, named, revision, machine.gpus if machine else 1)
    report: dict[str, Any] = {
        "source": checkpoint.store.location,
        "revision": checkpoint.store.revision,
        "source_bytes": sum(matrix.stored_bytes for matrix in matrices),
        "isa": isa,
        "threads": threads,
        "tables": tables,
        "formats": formats,
        "ggml_types": ggml_types(matrices, trial_rows),
        "llama_cpp": recipe.llama_cpp(),
    }
    if machine:
        report["fit"] = fit(machine, backbone, formats, report["source_bytes"], recipe)
    return report


def _trial(
    matrix: Matrix, sample: Sample, means: Means | None, count: int, format: Format, threads: int
) -> tuple[float, ...]:
    """Bytes, seconds, squared error and energy, each scaled up to the whole table."""
    picks = slice(None, None, max(1, len(sample.ids) // count))
    ids, rows = sample.ids[picks], sample.rows[picks]
    size = means.vectors.nbytes if means else 0
    means = means or Means.zero(matrix.width)
    renumbered = Means(tuple(np.searchsorted(ids, means.starts).tolist()), means.vectors)
    program, search = format.code(matrix.width)
    started = time.perf_counter()
    encoded = cpu.encode(program, search, renumbered, rows, threads=threads)
    measured = np.array([time.perf_counter() - started, encoded.squared_error, encoded.energy])
    return (size + record_bytes(matrix, format), *(measured * matrix.rows / len(rows)))
