"""Results as rows of text, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gramlet._files import format_bytes

WORKLOADS = {"text": "windows of text", "facts": "facts"}
CALIBRATED_COLUMN = 4
# heading, key, scale, format
COLUMNS = {
    "text": (
        ("KL", "kl", 1, ".3g"),
        ("top-1 agreement %", "agreement", 100, ".1f"),
        ("perplexity", "perplexity", 1, ".4g"),
        ("against original", "perplexity_ratio", 1, ".4f"),
    ),
    "facts": (
        ("KL", "kl", 1, ".3g"),
        ("recall %", "recall", 100, ".2f"),
        ("points lost", "recall_lost", 100, ".2f"),
    ),
}


class Grid(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def grids(results: Mapping[str, Any], workload: str) -> list[Grid]:
    measured, columns = results[workload], COLUMNS[workload]
    variants = measured["variants"]
    found = [
        Grid(
            f"{measured['units']:,} {WORKLOADS[workload]}, {measured['tokens']:,} tokens [95% intervals]",
            [
                "tables",
                "size",
                "bits read",
                "bytes read",
                "as calibrated",
                *(column[0] for column in columns),
            ],
            [
                _reads(v) + [interval(v[key], scale, style) for _, key, scale, style in columns]
                for v in variants
            ],
        )
    ]
    if not any(variant["calibrated_bits_read"] for variant in variants):
        for row in (found[0].headings, *found[0].rows):
            del row[CALIBRATED_COLUMN]
    if groups := list(variants[0].get("by_popularity", ())):
        rows = [
            [v["name"], *(interval(v["by_popularity"][g]["recall"], 100, ".1f") for g in groups)]
            for v in variants
        ]
        found.append(Grid("Recall % by popularity", ["tables", *groups], rows))
    correlations = [
        [table, ladder, "constant" if value is None else f"{value:.3f}"]
        for table, gates in measured["gates"].items()
        for ladder, value in gates["level_1_correlation"].items()
    ]
    if correlations:
        found.append(
            Grid(
                "The gate from level 1 against the exact one",
                ["table", "pack", "rank correlation"],
                correlations,
            )
        )
    return found


def diagnostic_grids(results: Mapping[str, Any]) -> list[Grid]:
    sites, found = results["diagnostics"], []
    if sites:
        headings = ["site", "views", "colliding keys %", "colliding lookups %", "cosine", "CKA"]
        rows = [
            [
                site["site"],
                str(site["views"]),
                *(f"{100 * site[key]:.1f}" for key in ("colliding_keys", "colliding_lookups")),
                *("" if site[key] is None else f"{site[key]:.3f}" for key in ("cosine", "cka")),
            ]
            for site in sites
        ]
        found.append(Grid("Collisions, and similarity between views", headings, rows))
    if updates := {site["site"]: site["row_updates"] for site in sites if site["row_updates"]}:
        bands = list(next(iter(updates.values())))
        rows = [
            [site, *(f"{100 * own.get(band, 0) / max(1, sum(own.values())):.1f}" for band in bands)]
            for site, own in updates.items()
        ]
        found.append(Grid("Rows by their updates in training, %", ["site", *bands], rows))
    return found


def interval(estimate: Mapping[str, Any], scale: float, style: str) -> str:
    value, low, high = (
        None if estimate[key] is None else format(scale * estimate[key], style)
        for key in ("value", "low", "high")
    )
    return f"{value}" if low is None or estimate["low"] == estimate["high"] else f"{value} [{low}, {high}]"


def _reads(variant: Mapping[str, Any]) -> list[str]:
    read = variant["bits_read"] is not None
    return [
        variant["name"] + (" (2-bit)" if variant["kind"] == "baseline" and variant["bytes"] else ""),
        format_bytes(variant["bytes"]),
        f"{variant['bits_read']:.2f}" if read else "",
        f"{variant['bytes_per_lookup']:.1f}" if read else "",
        f"{variant['calibrated_bits_read']:.2f}" if variant["calibrated_bits_read"] else "",
    ]
