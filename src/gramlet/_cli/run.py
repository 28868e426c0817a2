"""`gramlet run`."""

from contextlib import ExitStack
from functools import cache
from typing import Annotated

from typer import Argument, Option

from gramlet._cli.display import meter
from gramlet._serving.options import Options
from gramlet._serving.run import prepare
from gramlet._util.programs import become, command_line


def run(
    command: Annotated[
        list[str],
        Argument(
            metavar="COMMAND",
            help="The program to run and its arguments, such as: llama-server -m attached/model.gguf",
        ),
    ],
    pack: Annotated[
        str | None,
        Option(
            help="The folder or Hub id of a pack to use with an ordinary GGUF. Give the GGUF with "
            "llama.cpp's -hf or -m. gramlet copies the GGUF's other weights to the Hugging Face cache."
        ),
    ] = None,
    placement: Annotated[
        str | None,
        Option(
            help="Where to keep the tables. With disk, they are memory-mapped; with ram, they are loaded.  "
            "[default: disk for llama.cpp and mlx-vlm, and ram for transformers]"
        ),
    ] = None,
    level: Annotated[int | None, Option(help="The number of ladder levels to read.  [default: all]")] = None,
    bits_read: Annotated[
        float | None,
        Option(
            help="The budget for a calibrated ladder: the mean number of bits to read per value. This "
            "replaces --level."
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="Prepare and check everything, and then print the command instead of running it.",
        ),
    ] = False,
) -> None:
    """Run a program so that it can load attached models.

    The program can be llama-server, mlx_vlm.server, transformers serve or any other Python program.
    """
    with ExitStack() as stack:
        # A download into the Hub's cache draws its own bars, so this one starts only when it is needed.
        started = cache(lambda: stack.enter_context(meter("attaching", "bytes")))
        launch = prepare(
            command, pack, Options.of(placement, level, bits_read), lambda *counts: started()(*counts)
        )
    print(command_line(*launch) if dry_run else become(*launch))
