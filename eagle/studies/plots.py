"""The report's figures, each as PNG and PDF."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from textwrap import fill
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from eagle.studies.runs import Run, describe, is_number

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
MARKERS = "osD^v"
STYLE: Any = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 160,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
TITLES = {
    "acceptance_length": "Acceptance length",
    "heldout_acceptance_length": "Held-out acceptance length",
    "speedup": "Speed-up over plain decoding",
    "predicted_speedup": "Predicted speed-up",
    "draft_ms": "Drafting per round (ms)",
    "training_tokens": "Training tokens",
    "context": "Mean context (tokens)",
    "decode.batch_size": "Batch size",
    "decode.temperature": "Temperature",
    "head.hidden_size": "Head width",
}


class Estimate(NamedTuple):
    """A result, averaged over the runs that differ only in their seed."""

    mean: float
    error: list[list[float]]  # down and up to the ends of the 95% interval
    each: list[float]

    @classmethod
    def of(cls, runs: Sequence[Run], key: str) -> "Estimate | None":
        if not (found := [results for run in runs if (results := run.results())[key] is not None]):
            return None
        mean, low, high = (fmean(r.get(key + end) or r[key] for r in found) for end in ("", "_low", "_high"))
        return cls(mean, [[max(mean - low, 0)], [max(high - mean, 0)]], [results[key] for results in found])


def draw(runs: list[Run], out: Path, x: str | None) -> list[Path]:
    """Figures for which the runs hold nothing are left out."""
    paths = []
    with mpl.rc_context(STYLE):
        figures = {"effect": _effect(runs, x), "frontier": _frontier(runs), "depth": _depth(runs)}
        for name, figure in (figures | {"learning": _learning(runs), "cost_model": _cost_model(runs)}).items():
            if figure:
                for path in (out / f"{name}.png", out / f"{name}.pdf"):
                    figure.savefig(path)
                    paths.append(path)
    return paths


def _effect(runs: list[Run], x: str | None) -> Figure | None:
    """Lines along a swept number; failing that, a row for each run."""
    keys = [key for key in ("acceptance_length", "speedup") if Estimate.of(runs, key)] or ["heldout_acceptance_length"]
    if not Estimate.of(runs, keys[0]):
        return None
    along = x if x in runs[0].swept else "prompts.path" if x == "context" else _swept_number(runs)
    x = x or along
    values: dict[int, Any] = {id(run): (run.results() | run.swept).get(x or "") for run in runs}
    if not x or not all(map(is_number, values.values())):
        return _rows(runs, keys)
    figure = Figure((3.4 * len(keys) + 0.2, 3.1))
    series = _grouped(runs, lambda run: describe({key: value for key, value in run.swept.items() if key != along}))
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for number, (name, members) in enumerate(series.items()):
            look, line = _look(number), []
            for repeats in _grouped(members, lambda run: run.label).values():
                if found := Estimate.of(repeats, key):
                    line.append((at := fmean(values[id(run)] for run in repeats), found.mean))
                    axes.errorbar(at, found.mean, found.error, color=look["color"], capsize=2.5, linewidth=0.9)
                    if len(found.each) > 1:
                        axes.plot([at] * len(found.each), found.each, "k_", markersize=9, markeredgewidth=0.6)
            axes.plot(*zip(*sorted(line), strict=True), **look, label=name)
        _scale(axes, list(values.values()))
        axes.set(xlabel=TITLES.get(x, x), ylabel=TITLES[key])
        if key == "speedup":
            axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    return _with_legend(figure, "outside lower center", 2) if len(series) > 1 else figure


def _rows(runs: list[Run], keys: list[str]) -> Figure:
    groups = _grouped(runs, lambda run: run.label)
    figure = Figure((2.6 + 2.4 * len(keys), 0.9 + 0.3 * len(groups)))
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False, sharey=True)[0], keys, strict=True):
        for place, (label, repeats) in enumerate(groups.items()):
            if found := Estimate.of(repeats, key):
                axes.errorbar(found.mean, place, xerr=found.error, capsize=2.5, linewidth=0.9, **_look(0))
                if len(found.each) > 1:
                    axes.plot(found.each, [place] * len(found.each), "k|", markersize=9, markeredgewidth=0.6)
                if label == "baseline":
                    axes.axvline(found.mean, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=TITLES[key], ylim=(len(groups) - 0.4, -0.6))
        axes.set_yticks(range(len(groups)), [fill(label, 48) for label in groups])
    return figure


def _frontier(runs: list[Run]) -> Figure | None:
    """The grey steps join the runs that no cheaper draft beats."""
    if not (figure := _scatter(runs, "draft_ms", "acceptance_length")):
        return None
    best: list[tuple[float, float]] = []
    for cost, length in sorted(tuple(bars.lines[0].get_xydata()[0]) for bars in figure.axes[0].containers):  # type: ignore[attr-defined]
        if not best or length > best[-1][1]:
            best.append((cost, length))
    figure.axes[0].step(*zip(*best, strict=True), where="post", color="grey", linewidth=0.8, zorder=0)
    figure.axes[0].set_xlim(left=0)
    return figure


def _cost_model(runs: list[Run]) -> Figure | None:
    """The band is 10% either way."""
    if not (figure := _scatter(runs, "predicted_speedup", "speedup")):
        return None
    axes = figure.axes[0]
    low, high = 0.9 * min(axes.get_xlim() + axes.get_ylim()), 1.1 * max(axes.get_xlim() + axes.get_ylim())
    axes.fill_between([low, high], [low / 1.1, high / 1.1], [low / 0.9, high / 0.9], color="grey", alpha=0.15, lw=0)
    axes.plot([low, high], [low, high], color="grey", linewidth=0.8, zorder=0)
    axes.set(xlim=(low, high), ylim=(low, high))
    return figure


def _scatter(runs: list[Run], x: str, y: str) -> Figure | None:
    figure = Figure((6.8, 3.2))
    axes = figure.subplots()
    for number, (label, repeats) in enumerate(_grouped(runs, lambda run: run.label).items()):
        if (across := Estimate.of(repeats, x)) and (up := Estimate.of(repeats, y)):
            look: dict[str, Any] = _look(number) | {"linestyle": ""}
            axes.errorbar(across.mean, up.mean, up.error, **look, label=label, elinewidth=0.8)
    axes.set(xlabel=TITLES[x], ylabel=TITLES[y])
    return _with_legend(figure)


def _depth(runs: list[Run]) -> Figure | None:
    figure = Figure((6.8, 3.2))
    axes = figure.subplots()
    for number, (label, (run, *_)) in enumerate(_grouped(runs, lambda run: run.label).items()):
        if shares := run.metrics.get("acceptance_per_depth"):
            axes.plot(range(1, len(shares) + 1), shares, **_look(number), label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Depth", ylabel="Share of rounds that reach it", ylim=(0, 1))
    return _with_legend(figure)


def _learning(runs: list[Run]) -> Figure | None:
    figure, drawn = Figure((8.4, 3.2)), list[Any]()
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for number, (label, repeats) in enumerate(_grouped(runs, lambda run: run.label).items()):
        for run in repeats:
            if run.curve and run.curve not in drawn:  # runs that differ only in decoding share a head
                drawn.append(run.curve)
                lengths, look = [line["heldout_acceptance_length"] for line in run.curve], _look(number)
                by_tokens.plot(
                    [line["tokens"] for line in run.curve], lengths, **look, label=label * (run is repeats[0])
                )
                by_time.plot([line["seconds"] / 60 for line in run.curve], lengths, **look)
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_tokens.set(xlabel=TITLES["training_tokens"], ylabel=TITLES["heldout_acceptance_length"])
    by_time.set(xlabel="Minutes of training")
    return _with_legend(figure)


def _swept_number(runs: list[Run]) -> str | None:
    """The numeric setting with most values, of those along which every run has a neighbour."""

    def lines(key: str) -> bool:
        series = _grouped(runs, lambda run: describe(run.swept | {key: None}))
        return all(len({run.swept[key] for run in members}) > 1 for members in series.values())

    numeric = [key for key in runs[0].swept if all(is_number(run.swept[key]) for run in runs) and lines(key)]
    return max(numeric, key=lambda key: len({run.swept[key] for run in runs}), default=None)


def _grouped(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _look(number: int) -> dict[str, Any]:
    dashes = ("-", "--", ":")[number // len(COLOURS) % 3]
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)], "linestyle": dashes}


def _scale(axes: Axes, values: list[float]) -> None:
    if min(values) > 0 and max(values) / min(values) > 8:
        axes.set_xscale("log")
        axes.minorticks_off()
    large, span = max(values) >= 1e4, max(values) - min(values)
    ticks = sorted({float(f"{value:.3g}") if large else value for value in values})
    # Measured values, such as mean contexts, may lie so close that their labels would overlap.
    ticks = ticks[:1] + [tick for before, tick in pairwise(ticks) if tick - before > 0.05 * min(tick, span)]
    if len(ticks) <= 8:
        axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if large else "{x:g}")


def _with_legend(figure: Figure, place: Any = "outside right upper", columns: int = 1) -> Figure | None:
    """None if nothing was drawn."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if not handles:
        return None
    figure.legend(handles, [fill(label, 44) for label in labels], loc=place, ncols=columns)
    figure.set_figheight(max(figure.get_figheight(), 0.22 * sum(1 + len(label) // 44 for label in labels) / columns))
    return figure
