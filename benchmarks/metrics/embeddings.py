"""Pretrained token embeddings, coded for their models, beside baselines of the same size and ggml's Q4_0.

    python -m benchmarks.metrics.embeddings FITTING.txt SCORING.txt [MODEL ...]

Each model's results are written as it ends.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import gramlet
from benchmarks import RESULTS, write_rounded
from gramlet._evaluation.summary import interval

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "model.embed_tokens.weight"),
    "gpt2": ("openai-community/gpt2", "wte.weight"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"),
}
PEERS = ["min-max", "best-step", "codebook", "low-rank"]
BITS, MORE_BITS = 2.1, (2.35, 4.25)  # of the code. SmolLM2 is measured at all three
EXACT_ROWS, CONTEXT = 256, 256
KEPT = "name", "bits_per_value", "kl", "kl_tail", "perplexity", "cosine", "token_cosine", "against"


def measure(name: str, fitting: Path, scoring: Path, tokens: int, scratch: Path) -> dict[str, Any]:
    model, tensor = MODELS[name]

    def fitted(bits: float) -> gramlet.Pack:
        out = scratch / f"bits-{bits}"
        return gramlet.compress(model, out, tensor=tensor, bits=bits, text=fitting, exact_rows=EXACT_ROWS)

    def scored(packs: list[gramlet.Pack], baselines: list[str]) -> list[dict[str, Any]]:
        options = {"max_tokens": tokens, "context": CONTEXT, "dtype": "float32"}
        results = gramlet.evaluate(model, packs, text=scoring, baselines=baselines, **options)
        return [{key: v[key] for key in KEPT if key in v} for v in results["text"]["variants"]]

    pack = fitted(BITS)
    if name != "smollm2":
        return {"model": model, "tokens": tokens, "variants": scored([pack], [*PEERS, "Q4_0"])}
    plain = gramlet.compress(model, scratch / "plain", tensor=tensor, basis=False)
    return {
        "model": model,
        "tokens": tokens,
        "variants": scored([plain, pack, *map(fitted, MORE_BITS)], ["Q4_0"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fitting", type=Path)
    parser.add_argument("scoring", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="|".join(MODELS))
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            results = measure(name, arguments.fitting, arguments.scoring, arguments.tokens, Path(scratch))
        for variant in results["variants"]:
            figure = variant.get("kl") or variant["cosine"]
            print(
                f"{name:<9}{variant['name']:<24}{variant['bits_per_value']:6.2f} bits",
                interval(figure, 1, ".4g"),
                flush=True,
            )
        write_rounded(results, RESULTS / f"embedding-{name}.json")


if __name__ == "__main__":
    main()
