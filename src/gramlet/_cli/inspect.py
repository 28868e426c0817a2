"""`gramlet inspect`."""

import json
from collections.abc import Iterator
from typing import Any

import gramlet
from gramlet._cli.display import explain_error, print_paragraph, print_table, shape_cells
from gramlet._cli.options import AsJson, FirstLevel, PackPath, Revision
from gramlet._families.discovery import family_of
from gramlet._pack.cost import USUAL_TYPE
from gramlet._util.files import format_bytes


def inspect(
    pack: PackPath, level: FirstLevel = None, revision: Revision = None, as_json: AsJson = False
) -> None:
    """Show a pack's tables, with their sizes and errors."""
    report = gramlet.inspect(pack, level=level, revision=revision)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print_pack(report)


def print_pack(report: dict[str, Any]) -> None:
    error = "error by level" if any(len(t["level_errors"]) > 1 for t in report["tables"]) else "error"
    print_table(
        ("table", "rows", "width", "codec", "bits", "size", error, "worst row"),
        (
            (
                *shape_cells(t),
                f"{t['codec']} + basis" if t["bases"] else t["codec"],
                f"{t['bits']:.3g}",
                format_bytes(t["bytes"]),
                ", ".join(f"{error:.4f}" for error in t["level_errors"]),
                "" if t["worst_error"] is None else f"{t['worst_error']:.3f}",
            )
            for t in report["tables"]
        ),
    )
    explain_error(report["tables"])
    for sentences in (line for table in report["tables"] for line in _stages(table)):
        print_paragraph(sentences)
    if any((family := family_of(table["name"])) and family.folds for table in report["tables"]):
        print("The source may have more rows than this, because the pack merges each token's own rows.")
    _print_cost(report)
    source = report["source"] + (f" at {report['revision']}" if report["revision"] else "")
    before, after = report["source_bytes"], report["bytes"]
    print_paragraph(
        f"The tables of {source} went from {format_bytes(before)} to {format_bytes(after)}, which is "
        f"{before / after:.1f}x smaller."
    )
    if (first := sum(table["first_level_bytes"] for table in report["tables"])) < after:
        print(f"Level 1 alone takes {format_bytes(first)}. The source is {before / first:.1f}x as large.")


def _print_cost(report: dict[str, Any]) -> None:
    for note in report["notes"]:
        print_paragraph(note)
    if cost := report["cost"]:
        print()
        print_table(
            (f"{cost['measure']} on held-out text", "this pack", USUAL_TYPE),
            ((row["text"], f"{row['pack']:.3g}", f"{row[USUAL_TYPE]:.3g}") for row in cost["texts"]),
        )
        print_paragraph(f"{cost['judgement']}\n")


def _stages(table: dict[str, Any]) -> Iterator[str]:
    name = table["name"]
    if table["bases"] or table["exact_rows"]:
        exact = f", including {table['exact_rows']:,} exact rows" if table["exact_rows"] else ""
        yield f"{name} takes {table['stored_bits']:.2f} bits per value in total{exact}."
    if (reader := table["reader"]) and reader["metric"] == "weights":
        errors = ", ".join(f"{error:.3g}" for error in reader["errors"])
        yield (
            f"Measured after the projection that reads it, its error is {errors}. The theoretical minimum "
            f"for Gaussian rows is {reader['limit']:.3g}."
        )
