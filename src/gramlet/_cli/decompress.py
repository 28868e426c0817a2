"""`gramlet decompress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import Overwrite, Revision, Threads
from gramlet._sources.gguf.splits import is_gguf


def decompress(
    pack: Annotated[str, Argument(help="The folder or Hub id of a pack or an attached model.")],
    out: Annotated[Path, Argument(help="The folder, .safetensors file or .gguf file to write.")],
    level: Annotated[int | None, Option(help="The number of ladder levels to read.  [default: all]")] = None,
    dtype: Annotated[
        str | None,
        Option(
            help="The type to write the tables in, such as BF16.  [default: the original type, or Q8_0 in "
            "a GGUF]"
        ),
    ] = None,
    threads: Threads = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a pack back to ordinary tensors.

    An attached model becomes an ordinary model. If the command is interrupted, run it again to resume.
    """
    arguments = dict(locals())
    with meter("decompressing", "bytes" if is_gguf(out) else "rows") as progress:
        gramlet.decompress(**arguments, progress=progress)
    print(f"Wrote {out}. Reading it does not need gramlet. Its quality is that of the pack.")
