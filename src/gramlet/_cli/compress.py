"""`gramlet compress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import describe_kernels, meter
from gramlet._cli.inspect import inspect
from gramlet._cli.options import Overwrite, Revision, Source, Tensors, Threads
from gramlet._kernels.cpu import thread_count


def compress(
    source: Source,
    out: Annotated[Path, Argument(help="The folder for the pack.")],
    bits: Annotated[int | None, Option(help="Bits per value, 1 to 4.  [default: 2]")] = None,
    ladder: Annotated[int | None, Option(help="Instead of --bits: 1 to 4 levels of one bit each.")] = None,
    signs: Annotated[bool, Option("--signs", help="Use plain sign codes as a ladder's levels.")] = False,
    effort: Annotated[str, Option(help="fast, default or best: more time for less error.")] = "default",
    tensor: Tensors = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Compress a checkpoint's n-gram tables into a pack. Run it again to resume."""
    with meter(f"compressing ({gramlet.isa()})", resumes=True) as progress:
        pack = gramlet.compress(
            source,
            out,
            bits=bits,
            ladder=ladder,
            signs=signs,
            effort=effort,
            tensor=tensor,
            threads=threads,
            revision=revision,
            overwrite=overwrite,
            progress=progress,
        )
    inspect(str(pack.path))
    resumed = f", resuming after {progress.resumed_at:,} rows" if progress.resumed_at else ""
    print(
        f"Wrote {out} at {progress.rate:,.0f} rows/s with {describe_kernels(thread_count(threads))}{resumed}."
    )
