"""Measurements beside peers. docs/benchmarks.md says where their texts come from."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"
