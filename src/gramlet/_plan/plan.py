"""What each format would cost, measured on a sample of the user's own rows."""

import shlex
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gramlet._attach.mlx import is_for_mlx, mlx_fault
from gramlet._codecs.catalogue import EFFORTS, Format
from gramlet._compress.choice import Chooser
from gramlet._compress.compress import open_source, source_tables
from gramlet._compress.drafts import draft_table
from gramlet._compress.sensitivity.request import ReaderRequest
from gramlet._compress.sensitivity.weights import has_readers
from gramlet._families.tokens import is_head, is_token_table
from gramlet._kernels import cpu
from gramlet._pack.manifest import TableEntry
from gramlet._plan.engines import EngineRecipe
from gramlet._plan.fit import backbone_bytes, fit
from gramlet._plan.ggml import ggml_types
from gramlet._plan.llama import LlamaRecipe, llama_cpp_serves
from gramlet._plan.machine import Size, describe_machine
from gramlet._plan.mlx import MlxRecipe
from gramlet._sources.matrix import Matrix
from gramlet._sources.rounding import rounding_error, worst_type
from gramlet._sources.sampling import Sample, take_sample
from gramlet._sources.tensors import Checkpoint
from gramlet._text.texts import TextSource, open_texts
from gramlet._util.arguments import Location
from gramlet._util.programs import shell

FORMATS = (
    Format(1),
    *(Format(2, effort=effort) for effort in EFFORTS),
    Format(3),
    Format(4),
    *(Format(ladder=levels) for levels in (2, 3, 4)),
)
READER_FORMATS = (Format(2.5), Format(2, basis=False))  # the last shows what the basis gains
TRIAL_VALUES = 2**19  # encoded for each format, over all tables
ROWS_PER_THREAD = 512  # at least, so that every lane of every thread is timed at work
SLOW_STEP = 4  # the effort "best" is tried on one in this many rows


def plan(
    source: Location | Any,
    *,
    for_model: bool = False,
    text: TextSource | None = None,
    text_field: str | None = None,
    exact_rows: int | None = None,
    tensor: str | Sequence[str] | None = None,
    threads: int | None = None,
    revision: str | None = None,
    gpus: int | None = None,
    gpu_memory: Size | None = None,
    host_memory: Size | None = None,
    unified_memory: bool | None = None,
) -> dict[str, Any]:
    """Estimate the size, error and encoding time of each format, and return them as a dictionary.

    This reads a sample of each table and writes nothing. If you describe a machine, the key "fit" says which
    formats and placements fit it, and what each costs in download, disk and time. With `for_model` or `text`,
    each format also gets an error that is weighted by how the model uses the rows.

    A memory size is a number of GB, or a string such as "1.5TiB". The arguments that are not listed here are
    the same as for `compress`.

    Args:
        gpus: The number of GPUs that will serve the model. The default is 1 if you pass `gpu_memory`.
        gpu_memory: The memory of each GPU. With unified memory, it only limits what a GPU may use.
        host_memory: The machine's RAM. It is required for "fit".
        unified_memory: Whether each GPU shares the host's memory. The default is True on a Mac, a GB10 or a
            Strix Halo, if the sizes that you pass match this machine.
    """
    machine = describe_machine(gpus, gpu_memory, host_memory, unified_memory)
    request = ReaderRequest(for_model, open_texts(text, text_field), exact_rows)
    threads, isa = cpu.thread_count(threads), cpu.isa()
    checkpoint = open_source(source, tensor, revision)
    matrices = source_tables(checkpoint, tensor)
    backbone = backbone_bytes(checkpoint, matrices) if machine else 0  # it may raise, so it comes first
    wanted = FORMATS + READER_FORMATS if request.flags() else FORMATS
    tables, trial_rows, trials = [], [], []
    run = request.run(checkpoint, matrices) if request.needs_run else None
    for matrix in matrices:
        sample = take_sample(matrix)
        chooser = Chooser(matrix, sample, request.reader(checkpoint, matrix, run), threads)
        means = chooser.means
        dtype = worst_type(piece.tensor.dtype for piece in matrix.pieces)
        tables.append(
            {
                "name": matrix.name,
                "family": matrix.family,
                "rows": matrix.rows,
                "width": matrix.width,
                "source_dtype": dtype,
                "source_error": rounding_error(dtype),
                "source_bytes": matrix.stored_bytes,
                "means": len(means.starts) if means else 0,
                "zero_rows": float(1 - sample.rows.any(axis=1).mean()),
                "tied": is_head(checkpoint, matrix),
                "slices": matrix.slices,
            }
        )
        count = max(TRIAL_VALUES // len(matrices) // matrix.width, ROWS_PER_THREAD * threads)
        trial_rows.append(sample.rows[:: max(1, len(sample.ids) // count)].copy())
        trials.append(_trials(matrix, sample, chooser, count, wanted, threads))
    formats = [
        _summed(format, own, request) for format, own in zip(wanted, zip(*trials, strict=True), strict=True)
    ]
    named = [matrix.name for matrix in matrices if tensor]
    in_mlx = not mlx_fault(matrix.name for matrix in matrices) and is_for_mlx(checkpoint)
    in_llama_cpp = not (named or in_mlx) and llama_cpp_serves(checkpoint, matrices)
    llama = LlamaRecipe(checkpoint, matrices, revision) if in_llama_cpp else None
    for_gguf = llama if checkpoint.gguf else None
    report: dict[str, Any] = {
        "source": checkpoint.store.location,
        "revision": checkpoint.store.revision,
        "source_bytes": sum(matrix.stored_bytes for matrix in matrices),
        "isa": isa,
        "threads": threads,
        "tables": tables,
        "formats": formats,
        "advice": _advice(checkpoint, matrices, request, named, revision),
        "ggml_types": ggml_types(matrices, trial_rows),
        "llama_cpp": llama.steps() if llama else [],
        "llama_cpp_build": for_gguf.build() if for_gguf else None,
    }
    if machine:
        for_mlx = MlxRecipe(checkpoint, matrices, revision) if in_mlx else None
        recipe = for_gguf or for_mlx or EngineRecipe(checkpoint, matrices, revision, named, machine.gpus)
        report["fit"] = fit(machine, backbone, formats, report["source_bytes"], recipe)
    return report


class _Estimate(NamedTuple):
    """The estimate for one table in one format. Seconds, error and energy are scaled up from the sample."""

    entry: TableEntry
    seconds: float
    squared_error: float
    energy: float
    reader_error: float | None


def _trials(
    matrix: Matrix, sample: Sample, chooser: Chooser, count: int, wanted: Sequence[Format], threads: int
) -> list[_Estimate]:
    """The effort "best" is slow, so it gets fewer rows, and its error is taken relative to the default's."""
    found = {f: _trial(matrix, sample, chooser, count, f, threads) for f in wanted if f.effort != "best"}
    fewer = chooser.with_fewer_rows(SLOW_STEP)
    for slow in (format for format in wanted if format.effort == "best"):
        default = replace(slow, effort="default")
        best, same_rows = (
            _trial(matrix, sample, fewer, count // SLOW_STEP, f, threads) for f in (slow, default)
        )
        full = found[default]
        found[slow] = best._replace(
            energy=full.energy,
            squared_error=full.squared_error * _ratio(best.squared_error, same_rows.squared_error),
            reader_error=full.reader_error
            and full.reader_error * _ratio(best.reader_error, same_rows.reader_error),
        )
    return [found[format] for format in wanted]


def _ratio(error: float | None, other: float | None) -> float:
    return error / other if error and other else 1.0


def _trial(
    matrix: Matrix, sample: Sample, chooser: Chooser, count: int, format: Format, threads: int
) -> _Estimate:
    picks = slice(None, None, max(1, len(sample.ids) // count))
    ids, rows = sample.ids[picks], sample.rows[picks]
    choice = chooser.choose(format)
    coding, started = choice.coding.of_rows(ids), time.perf_counter()
    encoded = cpu.encode(coding, rows, threads=threads)
    measured = np.array([time.perf_counter() - started, encoded.squared_error, encoded.energy])
    seconds, squared_error, energy = (measured * matrix.rows / len(rows)).tolist()
    seen = choice.reading.errors if choice.reading else chooser.reader_errors(choice.coding)
    entry = draft_table(0, matrix, Sample(ids, rows.copy()), format, choice).entry
    return _Estimate(entry, seconds, squared_error, energy, seen[-1] if seen else None)


def _summed(format: Format, trials: Sequence[_Estimate], request: ReaderRequest) -> dict[str, Any]:
    energy = sum(trial.energy for trial in trials)
    seen = [trial.reader_error for trial in trials if trial.reader_error is not None]
    # Without a basis, only exact rows need the text.
    flags = request.flags() if format.basis is not False or request.exact_rows else []
    return {
        "flags": shlex.join([*str(format).split(), *flags]),
        "codec": format.codec,
        "bits": format.bits or format.ladder,
        "effort": format.effort,
        "basis": any(trial.entry.basis for trial in trials),
        "bytes": sum(trial.entry.packed_bytes for trial in trials),
        "first_level_bytes": sum(trial.entry.first_level().packed_bytes for trial in trials),
        "error": sum(trial.squared_error for trial in trials) / energy if energy else None,
        "reader_error": statistics.fmean(seen) if seen else None,
        "seconds": sum(trial.seconds for trial in trials),
    }


def _advice(
    checkpoint: Checkpoint,
    matrices: list[Matrix],
    request: ReaderRequest,
    named: list[str],
    revision: str | None,
) -> list[str]:
    """What a user should know before choosing by the error, and the command to run."""
    command = [
        "gramlet",
        "compress",
        str(checkpoint),
        "pack",
        *(word for name in named for word in ("--tensor", name)),
    ]
    command += ["--revision", revision] if revision else []
    if any(is_token_table(checkpoint, matrix) for matrix in matrices):
        advice = (
            "The error of a token embedding or output head says little about its effect on the "
            "model.\nThis command measures the effect, and chooses the bits"
        )
    elif request.flags():
        advice = "Compare the formats by their weighted error. Start with this command"
    elif all(has_readers(checkpoint, matrix) for matrix in matrices):
        advice, command = (
            "Fitting a table to its model often does less harm at the same size. Compare both with `eval`",
            [*command, "--for-model"],
        )
    else:
        return []
    return [f"{advice}:\n  {shell().join([*command, *request.flags()])}"]
