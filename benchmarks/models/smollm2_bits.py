"""What 1 to 4 bits in its token embedding do to SmolLM2's perplexity.

    python -m benchmarks.models.smollm2_bits WIKITEXT2_RAW_TEST.txt

The embedding is also the model's output head, so each pack is scored twice: serving both, and serving the
lookups alone, as an n-gram table would.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import gramlet
from benchmarks import RESULTS
from gramlet._files import write_json
from gramlet._models.loading import load_tokenizer
from gramlet._sources.models import open_model

MODEL, TENSOR = "HuggingFaceTB/SmolLM2-135M", "model.embed_tokens.weight"
RESAMPLES = 10_000


def spread_windows(text: str, count: int, length: int) -> torch.Tensor:
    """[count, length + 1] tokens, evenly spaced from the start of the text to its end."""
    tokens = torch.tensor(load_tokenizer(open_model(MODEL))(text, verbose=False).input_ids)
    if len(tokens) < count * (length + 1):
        raise SystemExit(f"the text has {len(tokens):,} tokens, too few for {count} windows of {length}")
    starts = np.linspace(0, len(tokens) - length - 1, count).astype(int)
    return torch.stack([tokens[start : start + length + 1] for start in starts])


@torch.inference_mode()
def window_losses(
    model: torch.nn.Module, heads: dict[str, torch.nn.Module], windows: torch.Tensor
) -> dict[str, list[float]]:
    """Nats per token in each window, under each output head."""
    losses = {name: [] for name in heads}
    for window in windows:
        hidden = model.model(window[None, :-1], use_cache=False).last_hidden_state[0]
        for name, head in heads.items():
            losses[name].append(round(torch.nn.functional.cross_entropy(head(hidden), window[1:]).item(), 5))
    return losses


def summarise(losses: list[float], original: list[float]) -> dict[str, object]:
    """The interval is a bootstrap over windows, of each window's difference from the original."""
    differences = np.subtract(losses, original)
    resampled = np.random.default_rng(0).choice(differences, (RESAMPLES, len(differences))).mean(axis=1)
    return {
        "perplexity": round(np.exp(np.mean(losses)), 3),
        "ratio": round(np.exp(differences.mean()), 4),
        "ratio_95": np.exp(np.quantile(resampled, (0.025, 0.975))).round(4).tolist(),
        "window_losses": losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="predicted tokens per window")
    parser.add_argument("--results", type=Path, default=RESULTS / "smollm2_bits.json")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8")
    setup = {
        "model": MODEL,
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "windows": arguments.windows,
        "length": arguments.length,
    }
    results = {"setup": setup, "bits": {}}
    windows = spread_windows(text, arguments.windows, arguments.length)
    original = gramlet.load_model(MODEL, dtype="float32")
    losses = window_losses(original, {"original": original.lm_head}, windows)["original"]
    results["original"] = {"perplexity": round(np.exp(np.mean(losses)), 3), "window_losses": losses}
    print(json.dumps({"original": results["original"]["perplexity"]}), flush=True)

    for bits in map(str, range(1, 5)):
        with tempfile.TemporaryDirectory() as scratch:
            pack = gramlet.compress(MODEL, Path(scratch, "pack"), bits=int(bits), tensor=TENSOR)
            model = gramlet.load_model(MODEL, pack, dtype="float32")
            figures = {"bytes": gramlet.inspect(pack)["bytes"], "row_error": pack[TENSOR].error}
        heads = {"lookups_alone": original.lm_head, "lookups_and_head": model.lm_head}
        for name, losses in window_losses(model, heads, windows).items():
            figures[name] = summarise(losses, results["original"]["window_losses"])
        results["bits"][bits] = figures
        uses = {name: use for name, use in results["bits"][bits].items() if isinstance(use, dict)}
        shown = {name: [use["perplexity"], use["ratio_95"]] for name, use in uses.items()}
        print(json.dumps({"bits": int(bits), **shown}), flush=True)
    write_json(results, arguments.results)


if __name__ == "__main__":
    main()
