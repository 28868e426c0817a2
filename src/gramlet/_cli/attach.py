"""`gramlet attach`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import FirstLevel, PackPath, Revision
from gramlet._sources.gguf.splits import ATTACHED_MODEL


def attach(
    checkpoint: Annotated[str, Argument(help="A checkpoint folder or a .gguf file, here or on the Hub.")],
    pack: PackPath,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    level: FirstLevel = None,
    revision: Revision = None,
    trust_pack: Annotated[
        bool, Option("--trust-pack", help="Go on where the checkpoint has no rows to compare with the pack.")
    ] = False,
) -> None:
    """Make a checkpoint that runs on a pack: the backbone linked, the original tables left out."""
    with meter("attaching", "bytes") as progress:
        gramlet.attach(
            checkpoint, pack, out, level=level, revision=revision, trust_pack=trust_pack, progress=progress
        )
    if (model := out / ATTACHED_MODEL).exists():
        print(f"Attached. Serve it with: gramlet run llama-server -m {shlex.quote(str(model))}")
    else:
        print(f"Attached. Load it with gramlet.load_model({str(out)!r})")
