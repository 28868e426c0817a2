"""`gramlet inspect`."""

import json

import gramlet
from gramlet._cli.display import print_source_error, print_table, shape_cells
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
                t["codec"],
                str(t["bits"]),
                t["effort"],
                format_bytes(t["bytes"]),
                ", ".join(f"{error:.4f}" for error in t["level_errors"]),
            )
            for t in report["tables"]
        ),
    )
    source = report["source"] + (f" at {report['revision']}" if report["revision"] else "")
    before, after = report["source_bytes"], report["bytes"]
    print(f"From {source}: {format_bytes(before)} to {format_bytes(after)}, {before / after:.1f}x smaller.")
    if (first := sum(table["first_level_bytes"] for table in report["tables"])) < after:
        print(f"Level 1 alone is {format_bytes(first)}, {before / first:.1f}x smaller.")
    print_source_error(report["tables"])
