"""The report's figures, as inline SVG."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator

from gramlet._evaluation import ggml
from gramlet._evaluation.baselines import METHODS
from gramlet._evaluation.summary import Results
from gramlet._evaluation.verdict import loss, loss_name, plotted, standings

STYLE: Any = {
    "text.parse_math": False,  # names from users' files are text
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gramlet",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
COLOURS = {"damage": "#0072b2", "gate": "#d55e00", "frequency": "#009e73", "random": "#888888"}
PACK_COLOUR, GGML_COLOUR = "#0072b2", "#d55e00"
METHOD_STYLES = dict(
    zip(METHODS, (("v", "#999999"), ("s", "#009e73"), ("^", "#cc79a7"), ("P", "#e69f00")), strict=True)
)
LINES = ("-", "--", ":", "-.")
PANEL = 4.4, 3.3  # inches
PANELS_ACROSS = 3
RUINED = 5  # times the worst pack's perplexity: a baseline beyond would flatten the rest of a plot


def size_against_quality(results: Results) -> str | None:
    """SVG of the loss by size and, beside it, of the plainer measures. None with nothing to show."""
    if not (variants := plotted(results)):
        return None
    original = standings(results)[0]
    plainer = [key for key in ("perplexity", "recall") if key in original]
    with matplotlib.rc_context(STYLE):
        figure, (first, *others) = _panels(1 + len(plainer), width=(8, 5.5, 4)[len(plainer)], height=3.9)
        first.set(ylabel=f"{loss_name(original)} from the original", yscale="log")
        _against_size(first, variants, [loss(variant) for variant in variants], 1)
        for variant in (v for v in variants if v["whole"] or v["baseline"] in ggml.TYPES):
            place = variant["bits_per_value"], loss(variant)["value"]
            name, colour = (
                (variant["pack"], PACK_COLOUR) if variant["pack"] else (variant["name"], GGML_COLOUR)
            )
            first.annotate(name, place, (7, 2), textcoords="offset points", color=colour)
        for axes, key in zip(others, plainer, strict=True):
            scale, before = 100 if key == "recall" else 1, original[key]["value"]
            _against_size(axes, variants, [_without_interval(v[key]) for v in variants], scale)
            axes.axhline(scale * before, color="#222222", linestyle=":", linewidth=1)
            axes.set_ylabel(f"{key}{', %' * (key == 'recall')} (dotted: the original)")
            top = RUINED * max(v[key]["value"] for v in (original, *variants) if not v["baseline"])
            if key == "perplexity" and axes.get_ylim()[1] > top:
                axes.set(yscale="log", ylim=(0.9 * before, top))
        return _svg(figure, legend=first)


def _against_size(
    axes: Axes, variants: Sequence[Results], estimates: Sequence[Results], scale: float
) -> None:
    """A line for each method and each ladder."""
    series: dict[tuple[str, str | None], list[tuple[float, Results]]] = {}
    ladders = {variant["pack"] for variant in variants if variant["pack"] and not variant["whole"]}
    for variant, estimate in zip(variants, estimates, strict=True):
        method, pack, bits = variant["baseline"], variant["pack"], variant["bits_per_value"]
        kind = method if method in METHODS else "ggml" if method else "pack"
        series.setdefault((kind, pack if pack in ladders else None), []).append((bits, estimate))
    styles = METHOD_STYLES | {"ggml": ("D", GGML_COLOUR), "pack": ("o", PACK_COLOUR)}
    for (kind, ladder), points in series.items():
        marker, colour = styles[kind]
        _series(
            axes,
            [bits for bits, _ in points],
            [estimate for _, estimate in points],
            scale,
            label=f"levels of {ladder}" if ladder else kind,
            marker=marker,
            color=colour,
            markersize=7 if kind == "pack" and not ladder else 4.5,
            linewidth=0.8,
            linestyle="-" if ladder or kind in METHODS else "none",
            zorder=3 if kind == "pack" else 2,
        )
    axes.margins(0.12)
    axes.set_xlabel("bits a value")


def _without_interval(estimate: Results) -> Results:
    """For a figure whose interval is mostly the text's, which all variants share."""
    return {"value": estimate["value"], "low": None, "high": None}


def figures(measured: Results) -> Iterator[tuple[str, str]]:
    """Captions and SVG for one workload."""
    variants = measured["variants"]
    groups = list(variants[0].get("by_popularity", ()))
    quality = (
        ("recall lost, points", "recall_lost", 100)
        if "recall" in variants[0]
        else ("top-1 agreement, %", "agreement", 100)
    )
    metrics = [("KL from the original, nats", "kl", 1), quality]
    with matplotlib.rc_context(STYLE):
        if any(variant["policy"] for variant in variants):
            figure, panels = _panels(2)
            for axes, (label, key, scale) in zip(panels, metrics, strict=True):
                _against_bits(axes, variants, label, key, scale)
            yield "Quality against bits read", _svg(figure, legend=panels[0])
            for label, key, scale in metrics if len(groups) > 1 else ():
                figure, panels = _panels(len(groups))
                for axes, group in zip(panels, groups, strict=True):
                    _against_bits(axes, [v | v["by_popularity"][group] for v in variants], label, key, scale)
                    axes.set_title(f"popularity {group}")
                yield f"By popularity: {label}", _svg(figure, legend=panels[0])
        if len(groups) > 1:
            figure, (axes,) = _panels(1, width=8.8)
            for variant in (v for v in variants if v["whole"] or v["name"] == (v["baseline"] or "original")):
                _series(
                    axes,
                    range(len(groups)),
                    [variant["by_popularity"][g]["recall"] for g in groups],
                    100,
                    label=variant["name"],
                )
            axes.set_xticks(range(len(groups)), [group.replace(" to ", " to\n") for group in groups])
            axes.set(xlabel="popularity", ylabel="recall, %")
            yield "Recall by popularity", _svg(figure, legend=axes)
        if any(gates["by_frequency"] for gates in measured["gates"].values()):
            figure, (axes,) = _panels(1, width=8.8)
            for table, gates in measured["gates"].items():
                points = gates["by_frequency"]
                _series(axes, [p["count"] for p in points], [p["gate"] for p in points], 1, label=table)
            axes.set(xscale="log", xlabel="occurrences of the token's bigram, at least", ylabel="mean gate")
            yield "Gate against n-gram frequency", _svg(figure, legend=axes)


def _against_bits(axes: Axes, variants: Sequence[Results], label: str, key: str, scale: float) -> None:
    """A line for each ladder and policy, from level 1 to all levels, and a star for each CP pack."""
    for number, ladder in enumerate(dict.fromkeys(v["pack"] for v in variants if v["policy"])):
        own = [variant for variant in variants if variant["pack"] == ladder]
        first, *_, last = (variant for variant in own if variant["policy"] is None)
        for policy in dict.fromkeys(variant["policy"] for variant in own if variant["policy"]):
            line = sorted(
                [first, last, *(v for v in own if v["policy"] == policy)], key=lambda v: v["bits_read"]
            )
            style: dict[str, Any] = {
                "color": COLOURS[policy],
                "linestyle": LINES[number % len(LINES)],
                "label": f"{ladder}, {policy}",
            }
            _series(axes, [v["bits_read"] for v in line], [v[key] for v in line], scale, **style)
    if stars := [variant for variant in variants if variant["kind"] == "cp"]:
        style = {"color": "black", "marker": "*", "markersize": 10, "linestyle": "none", "label": "CP"}
        _series(axes, [v["bits_read"] for v in stars], [v[key] for v in stars], scale, **style)
    axes.set(xlabel="bits read per value", ylabel=label)
    if key == "kl" and all(variant["kl"]["value"] > 0 for variant in variants if variant["pack"]):
        axes.set_yscale("log")


def _series(
    axes: Axes, places: Sequence[float], estimates: Sequence[Results], scale: float, **style: Any
) -> None:
    values, margins = _with_margins(estimates, scale)
    style = {"marker": "o", "markersize": 3, **style}
    axes.errorbar(places, values, margins, elinewidth=0.7, **style)


def _with_margins(estimates: Sequence[Results], scale: float) -> tuple[np.ndarray, np.ndarray]:
    value, low, high = (
        scale * np.array([e[key] for e in estimates], float) for key in ("value", "low", "high")
    )
    return value, np.nan_to_num([value - low, high - value]).clip(min=0)


def _panels(count: int, width: float = PANEL[0], height: float = PANEL[1]) -> tuple[Figure, list[Axes]]:
    across, down = min(count, PANELS_ACROSS), -(-count // PANELS_ACROSS)
    figure = Figure((width * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def _svg(figure: Figure, legend: Axes | None = None) -> str:
    for axes in figure.axes:
        axes.grid(alpha=0.2)
        for axis, scale in ((axes.xaxis, axes.get_xscale()), (axes.yaxis, axes.get_yscale())):
            if scale == "log":  # its own labels are mathtext, which is turned off
                low, high = axis.get_view_interval()
                steps = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else None
                axis.set_major_locator(LogLocator(subs=steps) if steps else AutoLocator())
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
    if legend:
        # Explicit labels, because a legend leaves out those that begin with an underscore.
        lines: list[Any] = legend.containers
        figure.legend(lines, [line.get_label() for line in lines], loc="outside right upper", frameon=False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
