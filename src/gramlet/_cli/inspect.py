"""`gramlet inspect`."""

import json
from collections.abc import Iterator
from typing import Any

import gramlet
from gramlet._cli.display import explain_error, print_paragraph, print_table, shape_cells
from gramlet._cli.options import AsJson, FirstLevel, PackPath, Revision
from gramlet._files import format_bytes


def inspect(
    pack: PackPath, level: FirstLevel = None, revision: Revision = None, as_json: AsJson = False
) -> None:
    """Show what a pack holds."""
    report = gramlet.inspect(pack, level=level, revision=revision)
    if as_json:
        print(json.dumps(report, indent=1))
        return
    print_table(
        ("table", "rows", "width", "code", "bits", "effort", "size", "error"),
        (
            (
                *shape_cells(t),
                t["codec"] + " + basis" * bool(t["bases"]),
                f"{t['bits']:.3g}",
                t["effort"],
                format_bytes(t["bytes"]),
                ", ".join(f"{error:.4f}" for error in t["level_errors"]),
            )
            for t in report["tables"]
        ),
    )
    explain_error(report["tables"])
    for sentences in (line for table in report["tables"] for line in _stages(table)):
        print_paragraph(sentences)
    source = report["source"] + (f" at {report['revision']}" if report["revision"] else "")
    before, after = report["source_bytes"], report["bytes"]
    print_paragraph(
        f"From {source}: {format_bytes(before)} to {format_bytes(after)}, {before / after:.1f}x smaller."
    )
    if (first := sum(table["first_level_bytes"] for table in report["tables"])) < after:
        print(f"Level 1 alone is {format_bytes(first)}, {before / first:.1f}x smaller.")


def _stages(table: dict[str, Any]) -> Iterator[str]:
    name = table["name"]
    if table["bases"] or table["exact_rows"]:
        exact = f", and keeps {table['exact_rows']:,} rows exact" if table["exact_rows"] else ""
        yield f"{name} takes {table['stored_bits']:.2f} bits a value in all{exact}."
    if reader := table["reader"]:
        errors = ", ".join(f"{error:.3g}" for error in reader["errors"])
        yield (
            f"Its reader sees an error of {errors}, by the {reader['metric']}: there, a direction counts as "
            f"much as the model minds it. The limit for Gaussian rows is {reader['limit']:.3g}."
        )
