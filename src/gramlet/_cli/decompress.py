"""`gramlet decompress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import Overwrite, PackPath, Revision, Threads


def decompress(
    pack: PackPath,
    out: Annotated[Path, Argument(help="A .safetensors file, or a folder for one file per table.")],
    level: Annotated[
        int | None, Option(help="How many of a ladder's levels to read.  [default: all]")
    ] = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a pack's tables with the source's own names, types and scales."""
    with meter("decompressing") as progress:
        gramlet.decompress(
            pack, out, level=level, threads=threads, revision=revision, overwrite=overwrite, progress=progress
        )
    print(f"Wrote {out}.")
