"""Measurements beside peers. docs/results.md says where their texts come from."""

import json
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def write_rounded(results: object, path: Path) -> None:
    """As one line of JSON, to five digits."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rounded) + "\n")
