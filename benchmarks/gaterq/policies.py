"""GateRQ on full testbeds of 40,000 facts: each policy and both codes, beside CP. Gates stay at level 1.

    python -m benchmarks.gaterq.policies OUT TEXT...

Trains Engram and Qwen with three seeds, and once each with even row norms. Each model's report is
OUT/NAME/report.html. Run it again after an interruption, and it goes on.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gramlet
from benchmarks import RESULTS, write_rounded
from benchmarks.gaterq.shared import pooled, write_documents
from gramlet._evaluation.summary import interval
from gramlet._gaterq.calibration import POLICIES
from gramlet._training import testbed

CITIES = 40_000
ROWS_PER_HEAD = {"engram": 8000, "qwen": 50_000}  # full enough that level 1 alone loses over 2 points
SEEDS = {"free": 3, "even": 1}
PACKS: dict[str, dict[str, Any]] = {
    "trellis": {"ladder": 4},
    "signs": {"ladder": 4, "signs": True},
    **{f"cp{bits}": {"bits": bits} for bits in (1, 2, 3)},
}
RECALL_TARGETS = {1.5: 0.01, 2.1: 0.002}
TEXT_TOKENS = 16_384


def measure(folder: Path, texts: list[Path]) -> dict[str, Any]:
    if (done := folder / "gaterq.json").exists():
        return json.loads(done.read_text())
    for name, options in PACKS.items():
        gramlet.compress(folder, folder / name, overwrite=True, **options)
    prose, held_out = testbed.split_prose(texts, CITIES * testbed.PROSE_PER_CITY)
    corpus = testbed.mixed(prose, testbed.choose_cities(CITIES)[0])

    # Thresholds from training prose, held against prose that neither training nor calibration saw.
    gramlet.calibrate(
        folder, folder / "trellis", text=write_documents(folder / "prose.jsonl", prose), max_tokens=32_768
    )
    really_read = {budget: bits_read(folder, budget, held_out) for budget in RECALL_TARGETS}
    # The frequency policy gets its counts from the training mix, where facts have their long tail.
    for name in ("trellis", "signs"):
        gramlet.calibrate(folder, folder / name, text=write_documents(folder / "corpus.jsonl", corpus))
    results = gramlet.evaluate(
        folder,
        [folder / name for name in PACKS],
        text=folder / testbed.HELD_OUT,
        facts=folder / testbed.FACTS,
        baselines=[],
        bits_read=list(RECALL_TARGETS),
        recompute_gate=False,
        max_tokens=TEXT_TOKENS,
        report=folder / "report.html",
    )
    done.write_text(json.dumps(results | {"held_out_bits_read": really_read}))
    return json.loads(done.read_text())


@torch.inference_mode()
def bits_read(folder: Path, budget: float, documents: list[str]) -> float:
    model = gramlet.load_model(folder, folder / "trellis", bits_read=budget, recompute_gate=False)
    for encoding in model.tokenizer.encode_batch(documents[:100]):
        model(torch.tensor([encoding.ids[: model.config.max_position_embeddings]]))
    return float(np.mean([table.counters()["bits_read"] for table in model.pack_tables.values()]))


def summarise(runs: list[dict[str, Any]]) -> dict[str, Any]:
    names = [variant["name"] for variant in runs[0]["facts"]["variants"]]
    return {
        "seeds": len(runs),
        "recall": pooled(runs, "original", "recall"),
        "variants": {
            name: {
                "recall_lost": pooled(runs, name, "recall_lost"),
                **{f"kl_{workload}": pooled(runs, name, "kl", workload) for workload in ("facts", "text")},
            }
            for name in names[1:]
        },
        "gate_correlation": {
            workload: [
                g["level_1_correlation"]["trellis"] for run in runs for g in run[workload]["gates"].values()
            ]
            for workload in ("facts", "text")
        },
        "gate_by_frequency": {
            table: gates["by_frequency"] for table, gates in runs[0]["text"]["gates"].items()
        },
        "held_out_bits_read": [run["held_out_bits_read"] for run in runs],
    }


def show(label: str, summary: dict[str, Any]) -> None:
    variants = summary["variants"]
    print(f"\n{label}, {summary['seeds']} seeds: recall {interval(summary['recall'], 100, '.1f')}")
    for name in ("trellis, level 1", "trellis, level 2", "cp2"):
        print(f"  points lost by {name}: {interval(variants[name]['recall_lost'], 100, '.2f')}")
    for budget, target in RECALL_TARGETS.items():
        lost = variants[f"trellis, damage at {budget}"]["recall_lost"]
        verdict = "met" if lost["high"] <= target else "MISSED" if lost["low"] > target else "undecided"
        figure = interval(lost, 100, ".2f")
        print(f"  points lost at {budget} bits: {figure}, at most {100 * target:g}: {verdict}")
    for workload in ("facts", "text"):
        kl = {name: figures[f"kl_{workload}"]["value"] for name, figures in variants.items()}
        for code in ("trellis", "signs"):
            print(
                f"  KL on {workload} at 1.5, {code}:",
                *(f"{p} {kl[f'{code}, {p} at 1.5']:.4f}" for p in POLICIES),
            )
        lower = 1 - kl["trellis, damage at 1.5"] / kl["signs, gate at 1.5"]
        print(f"  default against signs by gate: {lower:.1%} lower, at least 35%")
        print(
            "  gate correlation, at least 0.9:", *(f"{r:.3f}" for r in summary["gate_correlation"][workload])
        )
    drift = max(
        abs(read - float(budget)) for run in summary["held_out_bits_read"] for budget, read in run.items()
    )
    print(f"  bits read on held-out text are within {drift:.3f} of the budget, at most 0.05", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="prose, as plain text or JSONL")
    arguments = parser.parse_args()
    results = {}
    for norms, seeds in SEEDS.items():
        for family, rows in ROWS_PER_HEAD.items():
            runs = []
            for seed in range(seeds):
                folder = arguments.out / f"{family}-{norms}-{seed}"
                shape: dict[str, Any] = {
                    "cities": CITIES,
                    "rows_per_head": rows,
                    "even_row_norms": norms == "even",
                }
                testbed.train_testbed(folder, arguments.texts, memory=family, seed=seed, **shape)
                runs.append(measure(folder, arguments.texts))
            label = f"{family}, {norms} row norms"
            results[label] = summarise(runs)
            show(label, results[label])
    write_rounded(results, RESULTS / "gaterq.json")


if __name__ == "__main__":
    main()
