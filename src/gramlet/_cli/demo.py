"""gramlet demo: the product from end to end, on a real model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gramlet._cli import packs

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M", "model.embed_tokens.weight"


def demo(
    out: Annotated[Path, Option(help="The folder for everything that the demo writes.")] = Path("demo"),
) -> None:
    """Compress a real model's embedding table straight from the Hub."""
    print(f"Compressing {TENSOR} of {MODEL}, read from the Hub by byte ranges.\n")
    packs.compress(MODEL, out / "smollm2-pack", tensor=[TENSOR], overwrite=True)
