"""Size against quality, in characters."""

import math
from collections.abc import Iterator

from gramlet._evaluation.summary import Results
from gramlet._evaluation.verdict import loss, loss_name, plotted

COLUMNS, ROWS = 72, 13
MARGIN = 9  # for the labels of the vertical axis
PACK_MARK = "#"


def text_plot(results: Results) -> Iterator[str]:
    """Lines; none with fewer than two points. Marks that would coincide move to the right."""
    variants = plotted(results)
    if len(variants) < 2:
        return
    heights = [math.log10(loss(variant)["value"]) for variant in variants]
    top, span = max(heights), max(heights) - min(heights) or 1.0
    first = math.floor(variants[0]["bits_per_value"])
    bits = math.floor(variants[-1]["bits_per_value"]) + 1 - first
    marks = _marks(variants)
    lines = [""] * ROWS
    for variant, height in zip(variants, heights, strict=True):
        row = round((top - height) / span * (ROWS - 1))
        column = round((variant["bits_per_value"] - first) / bits * COLUMNS)
        lines[row] = lines[row].ljust(column) + marks[variant["baseline"]]

    yield f"{loss_name(variants[0])} against bits a value. Lower and further left is better"
    for row, line in enumerate(lines):
        label = f"{10 ** (top - span * row / (ROWS - 1)):.2g}" if row % 3 == 0 else ""
        yield f"{label:>{MARGIN - 2}} |{line}"
    yield "+".rjust(MARGIN) + "-" * (COLUMNS + 1)
    ticks = ""
    for tick in range(0, bits + 1, -(-bits // 12)):
        ticks = ticks.ljust(MARGIN + round(tick / bits * COLUMNS)) + str(first + tick)
    yield ticks
    yield "  ".join(f"{mark} {name or 'pack'}" for name, mark in marks.items())


def _marks(variants: list[Results]) -> dict[str | None, str]:
    """By baseline: the first letter of its name that is still free."""
    marks: dict[str | None, str] = {None: PACK_MARK}
    for name in dict.fromkeys(variant["baseline"] for variant in variants if variant["baseline"]):
        marks[name] = next(mark for mark in name + "xyzwvut" if mark.isalpha() and mark not in marks.values())
    return marks
