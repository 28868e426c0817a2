"""`gramlet run`."""

from typing import Annotated

from typer import Argument, Option

import gramlet


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="Such as: llama-server -m attached/model.gguf")
    ],
    placement: Annotated[
        str | None,
        Option(
            help="disk maps the pack, as llama.cpp does by default; ram holds it all, as transformers does."
        ),
    ] = None,
    level: Annotated[
        int | None, Option(help="How many of a ladder's levels to read.  [default: all]")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Prepare and check, then print the command line instead.")
    ] = False,
) -> None:
    """Run llama-server, transformers serve, lm_eval or any Python so that it opens models on packs."""
    print(gramlet.run(command, placement=placement, level=level, dry_run=dry_run))
