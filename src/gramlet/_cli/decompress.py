"""`gramlet decompress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import Overwrite, Revision, Threads


def decompress(
    pack: Annotated[
        str, Argument(help="A pack's folder or Hub id; or an attached GGUF, for the whole model.")
    ],
    out: Annotated[Path, Argument(help="A .safetensors or .gguf file, or a folder for a file per table.")],
    level: Annotated[
        int | None, Option(help="How many of a ladder's levels to read.  [default: all]")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="Of the table in a GGUF, such as Q4_0 or F32.  [default: Q8_0]")
    ] = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a pack's tables with the source's own names, types and scales, or as a GGUF."""
    with meter("decompressing") as progress:
        gramlet.decompress(
            pack,
            out,
            level=level,
            dtype=dtype,
            threads=threads,
            revision=revision,
            overwrite=overwrite,
            progress=progress,
        )
    print(f"Wrote {out}.")
