"""Draw the manual's plots from the results that are committed.

python -m benchmarks.plots [FOLDER]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmarks import RESULTS
from gramlet._evaluation.plots import GGML_COLOR, PACK_COLOR, STYLE
from gramlet._util.files import read_json

IMAGES = Path(__file__).parents[1] / "docs/images"
GRAY, GREEN = "#666666", "#009e73"
ISAS = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON"}
LABEL_SIDES = {"left": ((-7, 0), "right"), "right": ((7, 0), "left"), "below": ((0, -10), "center")}
MEMORIES = {
    "none": ("no memory", GRAY),
    "engram": ("Engram", GREEN),
    "xgram": ("X-GRAM", PACK_COLOR),
    "token-table": ("plain token table", GGML_COLOR),
    "lora": ("LoRA", GGML_COLOR),
}


def size_and_quality(figure: Figure) -> None:
    figure.set_size_inches(6.4, 3.4)
    axes, results = figure.subplots(), read_json(RESULTS / "embedding-smollm2.json")
    variants = sorted(next(iter(results["texts"].values())), key=lambda variant: variant["bits_per_value"])
    series = {
        ("bits", "pack"): ("gramlet, fitted to the model", PACK_COLOR, "o-"),
        ("pack",): ("the default", PACK_COLOR, "D"),
        ("plain",): ("gramlet, with --no-basis --bits 2", GRAY, "o"),
        ("Q4_0",): ("llama.cpp's Q4_0", GGML_COLOR, "s"),
    }
    for prefixes, (label, color, marks) in series.items():
        own = [variant for variant in variants if variant["name"].startswith(prefixes)]
        bits, kl = [v["bits_per_value"] for v in own], [v["loss"]["value"] for v in own]
        axes.plot(bits, kl, marks, color=color)
        point = bits[0], kl[0] * (1.2 if marks in ("o-", "D") else 1)
        _label(axes, label, point, color, "left" if "Q4_0" in prefixes else "right")
    axes.set(
        xlabel="bits per value, with all overhead (the original has 16)", ylabel="KL from the original model"
    )
    axes.set(title="SmolLM2-135M's embedding: lower left is better", xlim=(1.9, 4.7))
    _log_y(axes, (0.003, 0.01, 0.03, 0.1, 0.3, 1))


def encoding(figure: Figure) -> None:
    measured = _codec_results("tradeoff")
    figure.set_size_inches(8, 3.4 * len(measured))
    panels = figure.subplots(len(measured), sharex=True, squeeze=False).flat
    for axes, (title, methods) in zip(panels, measured.items(), strict=True):
        for method in methods:
            rate, _, bits, _ = method["detail"].replace(",", "").split()
            point, maker = (float(rate), method["value"]), method["what"].split()[0]
            color = {"CP": PACK_COLOR, "ggml": GGML_COLOR}.get(maker, GRAY)
            axes.plot(*point, "o", color=color)
            label = method["what"] + f", {bits} bits" * (maker != "CP")
            _label(axes, label, point, color, {"CP": "below", "faiss": "right"}.get(maker, "left"))
        axes.set(ylabel="error", title=f"{title}. CP has 2.06 bits per value; lower right is better")
        axes.margins(0.04, 0.1)
        _log_y(axes, (0.06, 0.08, 0.1, 0.2, 0.3))
    axes.set(xlabel="rows of width 256 encoded per second, on one thread", xscale="log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def lookup(figure: Figure) -> None:
    figure.set_size_inches(8, 3.2)
    axes, measured = figure.subplots(), _codec_results("lookup")
    width = 0.8 / len(measured)
    for place, (isa, figures) in enumerate(measured.items()):
        own = [f for f in figures if f["what"].endswith("speed-up")]
        axes.bar(np.arange(len(own)) + width * place, [f["value"] for f in own], width, label=isa)
    labels = [f["what"].partition(":")[0].replace(", ", "\n") for f in own]
    axes.set_xticks(np.arange(len(own)) + 0.4 - width / 2, labels, fontsize=7.5)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.margins(0.02, 0.2)
    axes.set(ylabel="speedup", title="Lookups compared with torch.index_select on the uncompressed table")
    axes.legend(frameon=False, ncols=2)


def gaterq(figure: Figure) -> None:
    figure.set_size_inches(8, 5.6)
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    kinds = {"level": ("s:", "same level for all"), "damage": ("o-", "with a budget")}
    for row, family in zip(grid, ("engram", "qwen"), strict=True):
        for axes, gates in zip(row, ("sparse", "dense"), strict=True):
            runs = list(map(read_json, sorted(RESULTS.glob(f"gaterq/{family}-{gates}-?-budgets.json"))))
            for workload, color in (("facts", PACK_COLOR), ("text", GREEN)):
                for kind, (marks, how) in kinds.items():
                    mean = np.mean([_kl_by_bits_read(run[workload], kind) for run in runs], axis=0)
                    axes.plot(*mean.T, marks, color=color, label=f"{workload}, {how}", ms=4)
            axes.set_title(f"{family.title()}, {gates} gates")
            _log_y(axes, (0.0003, 0.001, 0.003, 0.01, 0.03))
    grid[0, 1].legend(frameon=False)
    figure.supxlabel("bits read")
    figure.supylabel("KL from the original model")


def growth(figure: Figure) -> None:
    figure.set_size_inches(8, 3.6)
    (curves, gaps), arms = figure.subplots(1, 2), read_json(RESULTS / "xgram-long.json")["arms"]
    for arm in [arm for arm in MEMORIES if arm in arms]:
        name, color = MEMORIES[arm]
        for seed, run in arms[arm]["runs"].items():
            millions = np.array(list(run["curve"]), float) / 1e6
            loss, plain = (np.array(list(own["curve"].values())) for own in (run, arms["none"]["runs"][seed]))
            curves.plot(millions, loss, color=color, linewidth=1, label=name if seed == "0" else None)
            gaps.plot(millions, loss - plain, color=color, linewidth=1)
    curves.set(
        xlabel="millions of tokens",
        title="Held-out loss, with one line per seed",
        ylabel="nats",
    )
    gaps.set(xlabel="millions of tokens", title="Change from the model without memory")
    curves.legend(frameon=False)


def facts(figure: Figure) -> None:
    figure.set_size_inches(6.4, 3.4)
    axes, folder = figure.subplots(), RESULTS / "facts-distilgpt2"
    base = read_json(folder / "base.json")
    for method in ("engram", "xgram", "lora"):
        name, color = MEMORIES[method]
        runs = list(map(read_json, sorted(folder.glob(f"{method}-*.json"))))
        rises = [np.mean(run["prose_losses"]) - np.mean(base["prose_losses"]) for run in runs]
        axes.plot(
            rises, [100 * run["recall"]["taught"]["value"] for run in runs], "o", color=color, label=name
        )
    axes.plot(0, 100 * base["recall"]["taught"]["value"], "x", color=GRAY, label="no training")
    axes.set_xscale("symlog", linthresh=0.01)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set(xlabel="increase in loss on prose, in nats", ylabel="facts recalled, %", ylim=(0, 105))
    axes.set_title("distilgpt2, taught 2,000 facts at several learning rates: upper left is better")
    axes.legend(loc="center left")


PLOTS: list[Callable[[Figure], None]] = [size_and_quality, encoding, lookup, gaterq, growth, facts]


def _codec_results(section: str) -> dict[str, Any]:
    """The figures of each instruction set that this section was measured on."""
    files = {title: RESULTS / f"codec-{isa}.json" for isa, title in ISAS.items()}
    results = {title: read_json(file) for title, file in files.items() if file.exists()}
    return {title: own[section] for title, own in results.items() if section in own}


def _kl_by_bits_read(workload: dict[str, Any], kind: str) -> list[tuple[float, float]]:
    return [(v["bits_read"], v["kl"]["value"]) for v in workload["variants"] if kind in v["name"]]


def _label(axes: Any, text: str, point: tuple[float, float], color: str, side: str) -> None:
    offset, alignment = LABEL_SIDES[side]
    style = {"ha": alignment, "va": "center", "color": color, "fontsize": 8.5}
    axes.annotate(text, point, offset, textcoords="offset points", **style)


def _log_y(axes: Any, ticks: tuple[float, ...]) -> None:
    axes.set_yscale("log")
    axes.yaxis.set(ticks=ticks, major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())


def draw(plot: Callable[[Figure], None], folder: Path = IMAGES) -> Path:
    path = folder / f"{plot.__name__.replace('_', '-')}.svg"
    with matplotlib.rc_context(STYLE):
        plot(figure := Figure(layout="constrained", facecolor="white"))
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=IMAGES)
    folder = parser.parse_args().folder
    print(*(draw(plot, folder) for plot in PLOTS), sep="\n")
