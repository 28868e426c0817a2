"""`gramlet shrink`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._cli import options
from gramlet._cli.attach import runs_in_mlx, ways_to_use
from gramlet._cli.compress import FITTING
from gramlet._cli.display import command_line, meter, print_next, print_paragraph
from gramlet._cli.inspect import print_pack
from gramlet._shrink import sizes
from gramlet._util.files import format_bytes


def shrink(
    model: Annotated[
        str,
        Argument(
            help="A checkpoint folder, a .gguf file or a Hub id. To choose a GGUF on the Hub, write "
            "HUB_ID:QUANT."
        ),
    ],
    out: Annotated[Path, Argument(help="The folder to write the smaller model to.")],
    bits: options.Bits = None,
    max_kl: options.MaxKl = None,
    ladder: options.Ladder = None,
    signs: options.Signs = False,
    effort: options.Effort = "default",
    basis: options.Basis = None,
    for_model: options.ForModel = False,
    text: options.FittingText = None,
    text_field: options.TextField = None,
    exact_rows: options.ExactRows = None,
    tensor: options.Tensors = None,
    table_from: Annotated[
        str | None,
        Option(
            metavar="ORIGINAL", help="Take the tables from this more precise checkpoint of the same model."
        ),
    ] = None,
    trust_pack: Annotated[
        bool,
        Option(
            "--trust-pack",
            help="Accept --table-from even if the model's own table is missing or unreadable, so that "
            "gramlet cannot compare the two.",
        ),
    ] = False,
    threads: options.Threads = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a model smaller by compressing its tables.

    This does the work of `compress` and then `attach`. If the command is interrupted, run it again to resume.
    """
    arguments = dict(locals())
    with meter("shrinking", "done", first=FITTING) as progress:
        gramlet.shrink(**arguments, progress=progress)
    report, (before, after) = gramlet.inspect(out.absolute()), sizes(out.absolute())
    print_pack(report)
    print_paragraph(f"The model went from {format_bytes(before)} to {format_bytes(after)}, and is in {out}.")
    steps = ways_to_use(out)
    if not report["cost"]:
        print("The effect on the model's predictions has not been measured.")
        if not (report["notes"] or runs_in_mlx(out)):  # `eval` does not run what was converted for MLX
            words = [
                "--pack",
                out / "pack",
                "--text",
                "YOUR_TEXT",
                *(["--revision", revision] if revision else []),
            ]
            steps.append(("measure it", command_line("eval", model, *words)))
            if not Path(model).exists():
                print(f"Measuring it downloads the entire original model, which is {format_bytes(before)}.")
    print_next(*steps)
