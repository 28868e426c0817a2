"""`gramlet attach`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli.display import command_line, meter, print_next
from gramlet._cli.options import FirstLevel, PackPath, Revision
from gramlet._files import read_json
from gramlet._sources.config import DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER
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
    print(f"Attached {pack} in {out}.")
    if (model := out / ATTACHED_MODEL).exists():
        print_next(("serve it", command_line("run", "llama-server", "-m", model)))
        return
    steps = [("load it", f"gramlet.load_model({str(out)!r})")]
    if read_json(out / "config.json").get("model_type") not in (DECODER_TYPE, ENGRAM_ADAPTER, XGRAM_ADAPTER):
        steps.append(("serve it", command_line("run", "transformers", "serve", out)))
    print_next(*steps)
