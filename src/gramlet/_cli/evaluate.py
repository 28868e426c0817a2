"""`gramlet eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gramlet
from gramlet._attach.attached import is_attached_folder
from gramlet._cli.against import print_comparison
from gramlet._cli.attach import ways_to_use
from gramlet._cli.display import command_line, meter, print_next, print_paragraph, print_table
from gramlet._cli.options import Context, Device, Dtype, MaxTokens, Revision, TextField
from gramlet._evaluation.limit import LimitError
from gramlet._evaluation.summary import Grid, Results, grids, measured_workloads
from gramlet._evaluation.verdict import limit_line, overview, verdicts
from gramlet._sources.gguf.splits import ATTACHED_MODEL


def evaluate(
    checkpoint: Annotated[str, Argument(help="A checkpoint folder or a GGUF file, on disk or on the Hub.")],
    pack: Annotated[list[str] | None, Option(metavar="PACK", help="A pack to evaluate. Repeatable.")] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="TEXT", help="A file or folder of text to evaluate on. Repeatable.")
    ] = None,
    facts: Annotated[
        Path | None,
        Option(help="Facts to measure recall on: a TSV, CSV, JSON or parquet file with PopQA's columns."),
    ] = None,
    against: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Compare the checkpoint with this second model, instead of evaluating packs.",
        ),
    ] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write the results to this JSON file.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report to this file.")] = None,
    bits: Annotated[
        list[float] | None,
        Option(
            help="For a GGUF, the bits per value to try without making a pack. Repeatable.  [default: 2, "
            "if no pack is given]"
        ),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A baseline to compare with: a ggml type such as Q8_0, zeroed (a table of zeros), or "
            "none. Repeatable.  [default: Q4_0]",
        ),
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="Exit with an error if the mean KL of a pack exceeds this limit.")
    ] = None,
    bits_read: Annotated[
        list[float] | None,
        Option(metavar="BITS", help="A budget at which to evaluate each ladder. Repeatable."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The policy that chooses which lookups read more levels: damage, gate, frequency or "
            "random. Repeatable.",
        ),
    ] = None,
    recompute_gate: Annotated[
        bool, Option(help="Compute the gate again after a lookup has read more levels.")
    ] = True,
    prompt: Annotated[
        str | None, Option(help="The prompt template for facts. It must contain {question}.")
    ] = None,
    text_field: TextField = None,
    max_tokens: MaxTokens = 32_768,
    context: Context = None,
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
) -> None:
    """Measure a pack's quality, or compare two models."""
    arguments = dict(locals())
    for flag, keyword in {"baseline": "baselines", "policy": "policies", "device": "device_map"}.items():
        arguments[keyword] = arguments.pop(flag)
    arguments["baselines"] = baseline and [name for name in baseline if name != "none"]
    try:
        with meter("evaluating", "tokens") as progress:
            results = gramlet.evaluate(**arguments, progress=progress)
    except LimitError as error:
        print_results(error.results)
        raise
    (print_results if against is None else print_comparison)(results)
    pinned = ["--revision", revision] if revision else []
    if pack and not next(iter(results["judgements"].values()))["harmful"]:
        model = Path(pack[0]).parent
        attaching = "attach it", command_line("attach", checkpoint, pack[0], "attached", *pinned)
        is_attached = is_attached_folder(model) or (model / ATTACHED_MODEL).exists()
        print_next(*ways_to_use(model) if is_attached else [attaching])
    elif not pack:
        usable = {name: own for name, own in results.get("judgements", {}).items() if not own["harmful"]}
        if best := max(usable, key=lambda name: usable[name]["passed"], default=None):
            print_next(("shrink it", command_line("shrink", checkpoint, "attached", *best.split(), *pinned)))


def print_results(results: Results) -> None:
    print_verdict(results)
    for workload in measured_workloads(results):
        for grid in grids(results, workload):
            _print_grid(grid)


def print_verdict(results: Results) -> None:
    print_paragraph("\n".join(verdicts(results)))
    _print_grid(overview(results))
    for text in filter(None, (*results["notes"], limit_line(results))):
        print_paragraph(f"\n{text}")


def _print_grid(grid: Grid) -> None:
    print(f"\n{grid.title}" if grid.title else "")
    print_table(grid.headings, grid.rows)
