"""What the studies of GateRQ have in common."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gramlet._evaluation.statistics import Estimate, ratio


def write_documents(path: Path, documents: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def pooled(runs: list[dict[str, Any]], variant: str, key: str, workload: str = "facts") -> Estimate:
    """The mean over seeds. Seeds share their facts, so the interval is the wider of theirs and the seeds'."""
    estimates = [next(v[key] for v in run[workload]["variants"] if v["name"] == variant) for run in runs]
    over_seeds = ratio(np.array([estimate["value"] for estimate in estimates]))
    margin = float(np.mean([estimate["high"] - estimate["value"] for estimate in estimates]))
    margin = max(margin, (over_seeds["high"] or 0) - over_seeds["value"])
    return Estimate(
        value=over_seeds["value"], low=over_seeds["value"] - margin, high=over_seeds["value"] + margin
    )
