"""The runs as estimates over seeds. A seed's arms share a backbone and batches, so they are paired."""

import statistics
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from benchmarks.xgram.arms import ARMS, EXAMINED, SEEDS, SIZES
from gramlet._evaluation.statistics import ratio
from gramlet._evaluation.summary import interval

ByRun = dict[tuple[str, int], dict[str, Any]]


def summarise(inputs: dict[str, Any], tuning: dict[str, Any], runs: ByRun, examined: ByRun) -> dict[str, Any]:
    losses = {arm: np.array([runs[arm, seed]["loss"] for seed in SEEDS]) for arm in ARMS}
    compressed = np.array([examined["xgram", seed]["loss_at_2_bits"] for seed in SEEDS])
    return {
        **inputs,
        "torch": torch.__version__,
        "settings": asdict(SIZES[inputs["size"]].settings),
        "tuning": tuning,
        "cpu_seconds_of_runs": sum(run["cpu_seconds"] for run in runs.values()),
        "arms": {
            arm: {
                "tokens": runs[arm, 0]["tokens"],
                "table_values": runs[arm, 0]["table_values"],
                "losses": own.tolist(),
                "loss": ratio(own),
                "against_none": ratio(own - losses["none"]),
                "against_xgram": ratio(own - losses["xgram"]),
            }
            for arm, own in losses.items()
        },
        "losses_at_2_bits": compressed.tolist(),
        "gain_kept_at_2_bits": ratio(losses["none"] - compressed, losses["none"] - losses["xgram"]),
        "diagnostics": {
            arm: _pooled([site for seed in SEEDS for site in examined[arm, seed]["sites"]])
            for arm in EXAMINED
        },
    }


def _pooled(sites: list[dict[str, Any]]) -> dict[str, Any]:
    updates = Counter()
    for site in sites:
        updates.update(site["row_updates"])
    keys = ("colliding_keys", "colliding_lookups", "cosine", "cka")
    means = {key: statistics.fmean(site[key] for site in sites) for key in keys}
    return means | {"row_updates": {band: rows / updates.total() for band, rows in updates.items()}}


def as_markdown(results: dict[str, Any]) -> str:
    lines = ["| arm | table values | loss | against no memory | against X-GRAM 1x |", "|---" * 5 + "|"]
    for arm, own in results["arms"].items():
        cells = [interval(own["loss"], 1, ".3f")]
        cells += [interval(own[key], 1, "+.3f") for key in ("against_none", "against_xgram")]
        lines.append(f"| {arm} | {own['table_values'] / 1e6:.1f} M | {' | '.join(cells)} |")
    lines += ["", f"Gain kept at 2 bits, %: {interval(results['gain_kept_at_2_bits'], 100, '.1f')}", ""]
    lines += ["| arm | rows with 0 to 10 updates | with over 100 | colliding lookups | cosine | CKA |"]
    lines += ["|---" * 6 + "|"]
    for arm, own in results["diagnostics"].items():
        never, few, _, *many = own["row_updates"].values()
        shares = " | ".join(f"{share:.1%}" for share in (never + few, sum(many), own["colliding_lookups"]))
        lines.append(f"| {arm} | {shares} | {own['cosine']:.2f} | {own['cka']:.2f} |")
    return "\n".join(lines)
