"""gramlet demo: the product from end to end, on a real model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gramlet._cli import packs
from gramlet._cli.display import meter
from gramlet._cli.measure import print_results
from gramlet._jobs.demo import CITIES, measure_demo_model, train_demo_model

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M", "model.embed_tokens.weight"


def demo(
    out: Annotated[Path, Option(help="The folder for everything that the demo writes.")] = Path("demo"),
) -> None:
    """Compress a real table from the Hub; then train a small memory model, compress it and report."""
    print(f"Compressing {TENSOR} of {MODEL}, read from the Hub by byte ranges.\n")
    packs.compress(MODEL, out / "smollm2-pack", tensor=[TENSOR], overwrite=True)

    print(f"\nTraining an Engram model on the countries of {CITIES:,} cities, then measuring it on packs.")
    with meter("training", "steps", resumes=True) as progress:
        train_demo_model(out / "model", progress)
    with meter("evaluating", "tokens") as progress:
        print_results(measure_demo_model(out / "model", out / "report.html", progress))
    print(f"\nThe report, with plots: {out / 'report.html'}")
