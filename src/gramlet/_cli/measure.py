"""eval and calibrate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gramlet
from gramlet._cli.display import meter, print_table
from gramlet._cli.packs import Revision
from gramlet._evaluation.summary import WORKLOADS, diagnostic_grids, grids

Model = Annotated[str, Argument(help="A checkpoint folder, or its Hub id.")]
MaxTokens = Annotated[int, Option(help="Read this many tokens of the text at most.")]
Context = Annotated[int | None, Option(help="Tokens in a window.  [default: 512, or the model's limit]")]
Dtype = Annotated[str | None, Option(help="Of the backbone, such as float32.  [default: the checkpoint's]")]
Device = Annotated[str | None, Option(help="A device, or transformers' device_map.  [default: cpu]")]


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


def calibrate(
    checkpoint: Model,
    text: Annotated[list[Path], Option(help="Plain text or JSONL, like what will be served. Repeatable.")],
    pack: Annotated[
        str | None, Argument(help="A ladder's folder. An attached checkpoint needs none.")
    ] = None,
    bits_read: Annotated[float, Option(help="The budget to show thresholds for. All are stored.")] = 1.5,
    max_tokens: MaxTokens = 131_072,
    context: Context = None,
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
    trust_pack: Annotated[bool, Option("--trust-pack", help="Although the rows cannot be compared.")] = False,
) -> None:
    """Turn sample text into a ladder's thresholds."""
    with meter("calibrating", "tokens") as progress:
        result = gramlet.calibrate(
            checkpoint,
            pack,
            text=text,
            bits_read=bits_read,
            max_tokens=max_tokens,
            context=context,
            dtype=dtype,
            device_map=device,
            revision=revision,
            trust_pack=trust_pack,
            progress=progress,
        )
    print(f"At {bits_read:g} bits read, a lookup reads a level if its score is above:")
    levels = range(2, 2 + len(result["thresholds"]["damage"]))
    rows = ([policy, *(f"{cut:.4g}" for cut in cuts)] for policy, cuts in result["thresholds"].items())
    print_table(["policy", *(f"level {level}" for level in levels)], rows)
    print(f"Wrote {result['path']} from {result['tokens']:,} tokens.")
