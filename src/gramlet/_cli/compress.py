"""`gramlet compress`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import command_line, describe_kernels, meter, print_next, print_paragraph
from gramlet._cli.inspect import inspect
from gramlet._cli.options import (
    ExactRows,
    FittingText,
    ForModel,
    Overwrite,
    Revision,
    Source,
    Tensors,
    TextField,
    Threads,
)
from gramlet._compress.finished import FinishedError
from gramlet._kernels.cpu import thread_count
from gramlet._sources.gguf.splits import is_gguf


def compress(
    source: Source,
    out: Annotated[Path, Argument(help="The folder for the pack.")],
    bits: Annotated[float | None, Option(help="Mean bits per value, 1 to 6.  [default: 2]")] = None,
    ladder: Annotated[int | None, Option(help="Instead of --bits: 1 to 4 levels of one bit each.")] = None,
    signs: Annotated[bool, Option("--signs", help="Use plain sign codes as a ladder's levels.")] = False,
    effort: Annotated[str, Option(help="fast, default or best: more time for less error.")] = "default",
    basis: Annotated[
        bool | None,
        Option("--basis/--no-basis", help="Code rows in fitted coordinates.  [default: where it pays]"),
    ] = None,
    for_model: ForModel = False,
    text: FittingText = None,
    text_field: TextField = None,
    exact_rows: ExactRows = None,
    tensor: Tensors = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Compress a checkpoint's n-gram tables into a pack. Run it again to resume."""
    try:
        with meter(f"compressing ({gramlet.isa()})", resumes=True, first="fitting the code") as progress:
            gramlet.compress(
                source,
                out,
                bits=bits,
                ladder=ladder,
                signs=signs,
                effort=effort,
                basis=basis,
                for_model=for_model,
                text=text,
                text_field=text_field,
                exact_rows=exact_rows,
                tensor=tensor,
                threads=threads,
                revision=revision,
                overwrite=overwrite,
                progress=progress,
            )
    except FinishedError:
        outcome = (
            f"Done already: this job wrote {out}. `gramlet verify` checks it; --overwrite does it again."
        )
    else:
        resumed = f", resuming after {progress.resumed_at:,} rows" if progress.resumed_at else ""
        kernels = describe_kernels(thread_count(threads))
        outcome = f"Wrote {out} at {progress.rate:,.0f} rows/s with {kernels}{resumed}."
    inspect(str(out.absolute()))
    print_paragraph(outcome)
    print_next(*_next_steps(source, out))


def _next_steps(source: str, out: Path) -> Iterator[tuple[str, str]]:
    yield "read rows", f"gramlet.open({str(out)!r})"
    if not is_gguf(source):
        if Path(source).exists() and not Path(source, "config.json").exists():  # no model comes with it
            return
        if all(
            table["codec"] != "cp" and table["family"] for table in gramlet.inspect(out.absolute())["tables"]
        ):
            yield "calibrate", command_line("calibrate", source, out, "--text", "sample.txt")
        yield "measure it", command_line("eval", source, "--pack", out, "--text", "held_out.txt")
    yield "serve it", command_line("attach", source, out, "attached")
