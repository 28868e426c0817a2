"""`gramlet verify`."""

import gramlet
from gramlet._cli.display import meter
from gramlet._cli.options import FirstLevel, PackPath, Revision


def verify(pack: PackPath, level: FirstLevel = None, revision: Revision = None) -> None:
    """Check every byte of a pack against its checksums."""
    with meter("verifying") as progress:
        gramlet.verify(pack, level=level, revision=revision, progress=progress)
    print(f"{pack} is whole.")
