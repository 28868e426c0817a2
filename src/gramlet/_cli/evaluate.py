"""`gramlet eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gramlet
from gramlet._cli.display import meter, print_table
from gramlet._cli.options import Context, Device, Dtype, MaxTokens, Model, Revision
from gramlet._evaluation.summary import WORKLOADS, diagnostic_grids, grids


def evaluate(
    checkpoint: Model,
    pack: Annotated[list[str] | None, Option(help="A pack to measure. Repeatable.")] = None,
    text: Annotated[list[Path] | None, Option(help="Plain text or JSONL. Repeatable.")] = None,
    facts: Annotated[Path | None, Option(help="TSV, CSV or JSONL with PopQA's columns.")] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write the results here as JSON.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    baseline: Annotated[
        list[str] | None,
        Option(help="zeroed, min-max, best-step, codebook, low-rank or none. Repeatable.  [default: all]"),
    ] = None,
    bits_read: Annotated[list[float] | None, Option(help="A budget to try ladders at. Repeatable.")] = None,
    policy: Annotated[list[str] | None, Option(help="damage, gate, frequency or random. Repeatable.")] = None,
    recompute_gate: Annotated[bool, Option("--recompute-gate", help="From the refined rows.")] = False,
    prompt: Annotated[str | None, Option(help="A template for facts, with {question} in it.")] = None,
    max_tokens: MaxTokens = 32_768,
    context: Context = None,
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
) -> None:
    """Measure what packs and baselines cost a model."""
    with meter("evaluating", "tokens") as progress:
        results = gramlet.evaluate(
            checkpoint,
            pack,
            text=text,
            facts=facts,
            baselines=baseline and [name for name in baseline if name != "none"],
            bits_read=bits_read,
            policies=policy,
            recompute_gate=recompute_gate,
            prompt=prompt,
            max_tokens=max_tokens,
            context=context,
            json_file=json_file,
            report=report,
            dtype=dtype,
            device_map=device,
            revision=revision,
            progress=progress,
        )
    print_results(results)


def print_results(results: Mapping[str, Any]) -> None:
    measured = (grid for name in WORKLOADS if name in results for grid in grids(results, name))
    for grid in (*measured, *diagnostic_grids(results)):
        print(f"\n{grid.title}")
        print_table(grid.headings, grid.rows)
    for note in results["notes"]:
        print(f"\n{note}")
