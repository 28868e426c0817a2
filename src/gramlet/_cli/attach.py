"""`gramlet attach`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import FirstLevel, PackPath, Revision


def attach(
    checkpoint: Annotated[str, Argument(help="A checkpoint folder, or its Hub id.")],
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
    print(f"Attached. Load it with gramlet.load_model({str(out)!r})")
