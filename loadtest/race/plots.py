"""The report's pictures. They have no background, and colours that suit light and dark pages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from loadtest.figures import TIMES
from loadtest.race.results import CONTENDERS, Contender, EntrantRuns, RaceResults
from loadtest.race.tables import FIGURES, RIVALS
from loadtest.race.workloads import SUMMARIZED, SWEEP

_INK = "#7a828c"
_STYLES: dict[Contender, dict[str, Any]] = {
    "slotwise": {"label": "slotwise, defaults", "color": "#2f81f7"},
    "slotwise-ggml": {"label": "slotwise --kernels ggml", "color": "#8fb8ed"},
    "llama-server": {"label": "llama-server, best", "color": "#d9822b"},
    "openvino": {"label": "OpenVINO, best", "color": "#a371f7"},
    "ollama": {"label": "Ollama", "color": "#3fa37a"},
}
_TITLES = {
    "first": "First token, s\nmedian and p99",
    "gap": "Gap between tokens, ms\nmedian and p99",
    "prefilled": "Tokens prefilled",
    "memory": "Peak memory, MiB",
}
_SPEED = "Output tokens a second"
# The share of its place on the axis that the bars of one workload fill.
_GROUP = 0.81


def draw(results: RaceResults, folder: Path) -> None:
    raced = {run.workload for run in results.runs if run.verdict == "whole"}
    with matplotlib.rc_context():
        _set_style()
        for stem, plot, names in (("race", _race, SUMMARIZED), ("sweep", _sweep, SWEEP)):
            if shown := [name for name in names if name in raced]:
                # Without a date, equal runs give equal files.
                path = folder / f"{stem}.svg"
                plot(results, shown).savefig(path, transparent=True, metadata={"Date": None})


def _set_style() -> None:
    matplotlib.rc("svg", fonttype="none", hashsalt="race")
    matplotlib.rc("font", size=10, **{"sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]})
    matplotlib.rc("text", color=_INK)
    matplotlib.rc("axes", edgecolor=_INK, labelcolor=_INK, titlesize=10, titlelocation="left")
    matplotlib.rc("axes.spines", top=False, right=False)
    matplotlib.rc("xtick", color=_INK, labelsize=9)
    matplotlib.rc("ytick", color=_INK, labelsize=9)
    matplotlib.rc("legend", frameon=False)


def _race(results: RaceResults, names: list[str]) -> Figure:
    figure = Figure((9, 6.5), layout="constrained")
    axes = figure.subplot_mosaic([["speed"] * 4, [*_TITLES]], height_ratios=(3, 2))
    top = axes["speed"]
    for at, width, entry, style in _bars(results, names):
        speeds = [run.speed for run in entry.whole]
        top.bar(at, entry.speed, width, **style)
        top.plot([at, at], [min(speeds), max(speeds)], color=_INK)
        text = f"{entry.speed:,.0f}"
        top.annotate(text, (at, max(speeds)), (0, 3), textcoords="offset points", ha="center")
    labels = ["\n".join([name, *_ratios(results, name)]) for name in names]
    top.set_xticks(range(len(names)), labels, fontsize=10)
    top.set_title(f"{_SPEED}, and slotwise's ratios")
    top.margins(y=0.1)
    for key, title in _TITLES.items():
        panel = axes[key]
        for at, width, entry, style in _bars(results, names):
            panel.barh(at, entry.median(FIGURES[key]) or 0, width, **style)
            if (tail := FIGURES.get(f"{key} p99")) and (p99 := entry.median(tail)):
                panel.barh(at, p99, width, **style, alpha=0.35)
        panel.set_yticks(range(len(names)), names if key == "first" else [""] * len(names))
        panel.set(title=title, ylim=(len(names) - 0.5, -0.5))
        panel.locator_params(axis="x", nbins=3)
        panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    _legend(figure, top)
    return figure


def _ratios(results: RaceResults, name: str) -> Iterator[str]:
    for rival, label in RIVALS.items():
        if ratio := results.ratio(name, results.best(name, "slotwise"), rival):
            yield f"{ratio:.2f}{TIMES} {label}"


def _bars(
    results: RaceResults, names: list[str]
) -> Iterator[tuple[float, float, EntrantRuns, Any]]:
    present = [c for c in CONTENDERS if any(results.best(name, c) for name in names)]
    pitch = _GROUP / len(present)
    for group, name in enumerate(names):
        for place, contender in enumerate(present):
            if entry := results.best(name, contender):
                at = group + (place - (len(present) - 1) / 2) * pitch
                yield at, 0.9 * pitch, entry, _STYLES[contender]


def _sweep(results: RaceResults, names: list[str]) -> Figure:
    figure = Figure((9, 5.5), layout="constrained")
    axes = figure.subplot_mosaic([["speed", "first"], ["gap", "memory"]])
    for key, panel in axes.items():
        for contender, style in _STYLES.items():
            points = {SWEEP[name]: s for name in names if (s := results.best(name, contender))}
            for line, marks in ((key, ".-"), (f"{key} p99", ":")):
                if points and (line == "speed" or line in FIGURES):
                    value = FIGURES.get(line, lambda run: run.speed)
                    values = [s.median(value) or float("nan") for s in points.values()]
                    panel.plot([*points], values, marks, **style)
        title = _TITLES.get(key, _SPEED).replace("\n", ": ").replace("p99", "p99 (dotted)")
        panel.set(title=title, xlabel="Clients", xscale="log")
        panel.set_xticks([SWEEP[name] for name in names], [str(SWEEP[name]) for name in names])
        if f"{key} p99" in FIGURES:
            panel.set_yscale("log")
        else:
            panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        panel.minorticks_off()
    _legend(figure, axes["speed"])
    return figure


def _legend(figure: Figure, panel: Axes) -> None:
    handles, labels = panel.get_legend_handles_labels()
    unique = dict(zip(labels, handles, strict=True))
    figure.legend(unique.values(), unique.keys(), loc="outside upper center", ncols=len(unique))
