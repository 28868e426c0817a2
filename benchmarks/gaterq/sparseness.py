"""GateRQ on testbeds with dense gates and with sparse ones: Engram and Qwen, three seeds each.

    python -m benchmarks.gaterq.sparseness FOLDER TEXT...

FOLDER is scratch space. What the results folder holds is not repeated, so the command resumes on any machine.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np

import gramlet
from benchmarks import RESULTS, write_rounded
from benchmarks.gaterq.shared import pooled, write_documents
from gramlet._evaluation.summary import interval
from gramlet._files import read_json
from gramlet._training import testbed

ROWS_PER_HEAD = {"engram": 3200, "qwen": 20_000}  # as full as the tables of the study of policies
GATES, SEEDS = ("sparse", "dense"), (0, 1, 2)
TEXT_TOKENS = 16_384
# Each is one call of `evaluate`. Every model gets the first before any gets the next.
STAGES: dict[str, dict[str, Any]] = {
    "budgets": {"policies": ["damage"], "bits_read": [1.25, 1.5, 2, 2.1, 3], "baselines": ["zeroed"]},
    "level-1-gates": {"policies": ["damage"], "bits_read": [2, 3], "recompute_gate": False},
    "policies": {"policies": ["gate", "frequency", "random"], "bits_read": [1.5]},
}
KEPT = ("name", "bits_read", "kl", "recall", "recall_lost")


def measure(
    folder: Path, texts: list[Path], family: str, gates: str, seed: int, stage: str
) -> dict[str, Any]:
    ladder, options = folder / "ladder", {"baselines": []} | STAGES[stage]
    shape: dict[str, Any] = {"rows_per_head": ROWS_PER_HEAD[family], "sparse_gates": gates == "sparse"}
    if not (folder / testbed.HELD_OUT).exists():
        testbed.train_testbed(folder, texts, memory=family, seed=seed, even_row_norms=True, **shape)
    if not (ladder / "manifest.json").exists():
        gramlet.compress(folder, ladder, ladder=4)
    if "frequency" in options["policies"]:  # its counts come from the training mix, with the facts' long tail
        prose, _ = testbed.split_prose(texts, testbed.CITIES * testbed.PROSE_PER_CITY)
        corpus = testbed.mixed(prose, testbed.choose_cities(testbed.CITIES)[0])
        gramlet.calibrate(folder, ladder, text=write_documents(folder / "corpus.jsonl", corpus))
    results = gramlet.evaluate(
        folder,
        ladder,
        text=folder / testbed.HELD_OUT,
        facts=folder / testbed.FACTS,
        max_tokens=TEXT_TOKENS,
        report=folder / f"{stage}.html",
        **options,
    )
    return {
        workload: {
            "gates": [[gate["mean"], gate["median"]] for gate in results[workload]["gates"].values()],
            "variants": [{key: v[key] for key in KEPT if key in v} for v in results[workload]["variants"]],
        }
        for workload in ("facts", "text")
    }


def show(label: str, runs: list[dict[str, Any]]) -> None:
    print(f"\n{label}, {len(runs)} seeds: recall {interval(pooled(runs, 'original', 'recall'), 100, '.1f')}")
    for workload in ("facts", "text"):
        mean, median = np.mean([run[workload]["gates"] for run in runs], axis=(0, 1))
        print(f"  gates on {workload}: mean {mean:.3f}, median {median:.3f}")
    for name in (variant["name"] for variant in runs[0]["facts"]["variants"][1:]):
        lost = interval(pooled(runs, name, "recall_lost"), 100, ".2f")
        facts, text = (pooled(runs, name, "kl", workload)["value"] for workload in ("facts", "text"))
        print(f"  {name:28} points lost {lost:22} KL on facts {facts:.4f}, on text {text:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="*", help="prose; without it, the results so far are shown")
    parser.add_argument("--results", type=Path, default=RESULTS / "gaterq-sparseness")
    arguments = parser.parse_args()
    for stage, seed, gates, family in itertools.product(STAGES, SEEDS, GATES, ROWS_PER_HEAD):
        name = f"{family}-{gates}-{seed}"
        if arguments.texts and not (file := arguments.results / f"{name}-{stage}.json").exists():
            write_rounded(measure(arguments.folder / name, arguments.texts, family, gates, seed, stage), file)
    for stage, family, gates in itertools.product(STAGES, ROWS_PER_HEAD, GATES):
        if files := sorted(arguments.results.glob(f"{family}-{gates}-?-{stage}.json")):
            show(f"{stage}: {family} with {gates} gates", list(map(read_json, files)))


if __name__ == "__main__":
    main()
