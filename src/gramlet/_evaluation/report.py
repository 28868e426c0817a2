"""Results as one HTML page that needs nothing else: no scripts, no network."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from gramlet._evaluation.plots import figures
from gramlet._evaluation.summary import WORKLOADS, Grid, diagnostic_grids, grids

HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 3rem; border-bottom: 1px solid #ccc }
figure { margin: 1.5rem 0; overflow-x: auto }
figcaption { font-weight: 600 }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15rem .6rem; text-align: right }
th:first-child, td:first-child { text-align: left }
th { border-bottom: 1px solid #888 }
tbody tr:nth-child(even) { background: #f4f4f4 }
</style>"""
BUDGETS = (
    "Baselines have 2 bits a value. A ladder's thresholds are fitted to each workload, so that policies are "
    "compared at equal reads; “as calibrated” is what the pack's stored thresholds would read there."
)
METHOD = {
    "text": "KL is that of each variant's next-token distribution from the original's, in nats per token.",
    "facts": "A fact is recalled if greedy decoding would begin with one of its answers. Points lost "
    "are paired with the original, fact by fact, and KL is over the tokens of the first answer.",
}
DIAGNOSTICS = (
    "Of the original tables. A key is a token for X-GRAM and an n-gram otherwise; it collides if another key "
    "in this text reads one of its rows. A view is one of X-GRAM's tables at a site, or a hash head. Views "
    "that have collapsed into one have a cosine near 1, or a CKA near 1 if they differ by a rotation."
)


def render_report(results: Mapping[str, Any]) -> str:
    return "\n".join(_page(results)) + "\n"


def _page(results: Mapping[str, Any]) -> Iterator[str]:
    title = escape(f"The cost of compression: {results['checkpoint']}")
    yield f"{HEAD}\n<title>{title}</title>\n<h1>{title}</h1>"
    yield f"<p>Tables: {escape(', '.join(results['tables']) or 'none')}.</p>"
    settings = "; ".join(f"{name}: {value}" for name, value in results["settings"].items() if value)
    yield f"<p>{escape(settings)}.</p>\n<p>{BUDGETS}</p>"
    yield from (f"<p>{escape(note)}</p>" for note in results["notes"])
    for workload in (name for name in WORKLOADS if name in results):
        yield f"<h2>{workload.title()}</h2>\n<p>{METHOD[workload]} Bars are 95% intervals.</p>"
        for caption, svg in figures(results[workload]):
            yield f"<figure><figcaption>{escape(caption)}</figcaption>{svg}</figure>"
        yield from map(_table, grids(results, workload))
        for variant in results[workload]["variants"]:
            if variant["kind"] != "baseline" and variant.get("lost"):
                rows = [[fact["question"], fact["answer"]] for fact in variant["lost"]]
                yield f"<details><summary>Some facts lost by {escape(variant['name'])}</summary>"
                yield f"{_table(Grid('', ['question', 'answer'], rows))}</details>"
    if results["diagnostics"]:
        yield f"<h2>Diagnostics</h2>\n<p>{DIAGNOSTICS}</p>"
        yield from map(_table, diagnostic_grids(results))


def _table(grid: Grid) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(row(cells, "td") for cells in grid.rows)
    table = f"<table><thead>{row(grid.headings, 'th')}</thead>\n<tbody>{body}</tbody></table>"
    return f"<figure><figcaption>{escape(grid.title)}</figcaption>{table}</figure>"
