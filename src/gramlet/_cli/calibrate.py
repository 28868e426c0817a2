"""`gramlet calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gramlet
from gramlet._cli.display import command_line, meter, print_next, print_paragraph, print_table
from gramlet._cli.options import Context, Device, Dtype, MaxTokens, Model, Revision, TextField
from gramlet._util.files import format_bytes


def calibrate(
    checkpoint: Model,
    text: Annotated[
        list[Path],
        Option(
            metavar="TEXT",
            help="A file or folder of calibration text, similar to the text that you will serve. Repeatable.",
        ),
    ],
    pack: Annotated[
        str | None, Argument(help="The folder of a ladder. Leave it out for an attached model.")
    ] = None,
    bits_read: Annotated[
        float | None,
        Option(help="Also print the thresholds for this budget. One calibration covers every budget."),
    ] = None,
    policy: Annotated[
        str,
        Option(help="The policy that you will serve with. Only frequency stores which rows the text read."),
    ] = "damage",
    text_field: TextField = None,
    max_tokens: MaxTokens = 131_072,
    context: Context = None,
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
    trust_pack: Annotated[
        bool,
        Option(
            "--trust-pack", help="Use the pack even if it cannot be checked against the checkpoint's tables."
        ),
    ] = False,
) -> None:
    """Calibrate a ladder on text, and recommend a budget."""
    arguments = {name: value for name, value in locals().items() if value is not None}
    with meter("calibrating", "tokens") as progress:
        result = gramlet.calibrate(device_map=arguments.pop("device", None), **arguments, progress=progress)
    print(f"Wrote {result['path']} from {result['tokens']:,} tokens.\n")
    print_budgets(result)
    if bits_read is not None:
        print(f"\nWith a budget of {bits_read:g} bits, a lookup reads a level if its score exceeds:")
        levels = range(2, 2 + len(result["thresholds"]["damage"]))
        rows = ([policy, *(f"{cut:.4g}" for cut in cuts)] for policy, cuts in result["thresholds"].items())
        print_table(["policy", *(f"level {level}" for level in levels)], rows)
    budget, places = bits_read or result["recommended"], ", ".join(repr(p) for p in (checkpoint, pack) if p)
    chosen = "" if policy == "damage" or budget == 1 else f", policy={policy!r}"
    steps = [("load it", f"gramlet.load_model({places}, bits_read={budget:g}{chosen})")]
    if not (pack or chosen):
        steps.append(
            (
                "serve it",
                command_line("run", "--bits-read", f"{budget:g}", "transformers", "serve", checkpoint),
            )
        )
    print_next(*steps)


def print_budgets(result: dict[str, Any]) -> None:
    rows = [
        [
            f"{own['bits_read']:g}",
            f"{own['kl']:.3g}",
            format_bytes(own["fast_bytes"]),
            "<0.1" if 0 < (reads := own["disk_reads_per_token"]) < 0.1 else f"{reads:.1f}",
        ]
        for own in result["budgets"]
    ]
    if plain := result["plain"]:
        rows.append(["a plain 2-bit pack", f"{plain['kl']:.3g}", format_bytes(plain["fast_bytes"]), "0"])
    print_table(["bits read", f"KL from {result['reference']}", "fast memory", "disk reads per token"], rows)
    chosen = next(own for own in result["budgets"] if own["bits_read"] == result["recommended"])
    if not plain:
        reason = (
            "This budget removes at least 90% of the KL of level 1. The original tables were not available "
            "for comparison."
        )
    elif chosen["kl"] <= plain["kl"]:
        share = chosen["fast_bytes"] / plain["fast_bytes"]
        reason = (
            "This is the smallest budget whose KL is as low as that of a plain 2-bit pack. It needs "
            f"{share:.0%} of the fast memory of that pack."
        )
    else:
        reason = "A plain 2-bit pack has a lower KL than any budget of this ladder, so use one if it fits."
    print_paragraph(f"\nRecommended: {result['recommended']:g} bits read. {reason}")
