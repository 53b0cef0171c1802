"""This module draws the report's figures, and saves each as PNG and PDF."""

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
DASHES = ("-", "--", ":")
LEGEND_WIDTH = 44  # characters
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
    """An estimate is one result, averaged over the runs that differ only in their seed."""

    mean: float
    error: list[list[float]]  # [[down], [up]] to the ends of the 95% interval, as `errorbar` takes them
    per_seed: list[float]

    @classmethod
    def of(cls, runs: Sequence[Run], key: str) -> "Estimate | None":
        """Average the result `key` over the runs that have it. Return None if none has."""
        all_results = [run.results() for run in runs]
        measured = [results for results in all_results if results[key] is not None]
        if not measured:
            return None
        per_seed = [results[key] for results in measured]
        mean = fmean(per_seed)
        low = fmean(results.get(f"{key}_low") or results[key] for results in measured)
        high = fmean(results.get(f"{key}_high") or results[key] for results in measured)
        down = max(mean - low, 0)
        up = max(high - mean, 0)
        return cls(mean, [[down], [up]], per_seed)


def draw(runs: list[Run], out: Path, x: str | None) -> list[Path]:
    """Save the figures in `out` and return their paths. A figure for which the runs hold no data is left out."""
    paths = []
    with mpl.rc_context(STYLE):
        figures = {
            "effect": _effect_figure(runs, x),
            "frontier": _frontier_figure(runs),
            "depth": _depth_figure(runs),
            "learning": _learning_figure(runs),
            "cost_model": _cost_model_figure(runs),
        }
        for name, figure in figures.items():
            if figure is None:
                continue
            for path in (out / f"{name}.png", out / f"{name}.pdf"):
                figure.savefig(path)
                paths.append(path)
    return paths


def _effect_figure(runs: list[Run], x: str | None) -> Figure | None:
    """Plot the main results as lines along a number that varies. Without one, give each run a labelled point."""
    keys = [key for key in ("acceptance_length", "speedup") if Estimate.of(runs, key)]
    if not keys:
        if not Estimate.of(runs, "heldout_acceptance_length"):
            return None
        keys = ["heldout_acceptance_length"]

    # `along` is the setting that varies within a line. The axis shows `x`, which may be a result instead.
    along: str | None
    if x in runs[0].swept:
        along = x
    elif x == "context":
        along = "prompts.path"
    else:
        along = _choose_numeric_setting(runs)
    x = x or along
    if x and all(is_number(_value(run, x)) for run in runs):
        return _line_figure(runs, keys, x, along)
    return _dot_figure(runs, keys)


def _line_figure(runs: list[Run], keys: list[str], x: str, along: str | None) -> Figure | None:
    """Plot each result in `keys` against `x`. A line joins the runs that differ only in the setting `along`."""

    def other_settings(run: Run) -> str:
        return describe({key: value for key, value in run.swept.items() if key != along})

    lines = _group_by(runs, other_settings)
    figure = Figure((3.4 * len(keys) + 0.2, 3.1))
    panels = figure.subplots(1, len(keys), squeeze=False)[0]
    for axes, key in zip(panels, keys, strict=True):
        for number, (label, members) in enumerate(lines.items()):
            _draw_line(axes, members, x, key, label, _series_style(number))
        _format_x_axis(axes, [_value(run, x) for run in runs])
        axes.set(xlabel=TITLES.get(x, x), ylabel=TITLES[key])
        if key == "speedup":
            axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    if len(lines) > 1:
        return _with_legend(figure, "outside lower center", columns=2)
    return figure


def _draw_line(axes: Axes, runs: list[Run], x: str, y: str, label: str, style: dict[str, Any]) -> None:
    """Draw a line through the means of the result `y`, with error bars and a black dash for each seed."""
    points = []
    for repeats in _by_label(runs).values():
        estimate = Estimate.of(repeats, y)
        if estimate is None:
            continue
        position = fmean(_value(run, x) for run in repeats)
        points.append((position, estimate.mean))
        axes.errorbar(position, estimate.mean, estimate.error, color=style["color"], capsize=2.5, linewidth=0.9)
        seeds = len(estimate.per_seed)
        if seeds > 1:
            axes.plot([position] * seeds, estimate.per_seed, "k_", markersize=9, markeredgewidth=0.6)
    coordinates = zip(*sorted(points), strict=True)
    axes.plot(*coordinates, **style, label=label)


def _dot_figure(runs: list[Run], keys: list[str]) -> Figure:
    """List the runs' labels down the side, and plot each result in `keys` across."""
    groups = _by_label(runs)
    figure = Figure((2.6 + 2.4 * len(keys), 0.9 + 0.3 * len(groups)))
    panels = figure.subplots(1, len(keys), squeeze=False, sharey=True)[0]
    for axes, key in zip(panels, keys, strict=True):
        for position, (label, repeats) in enumerate(groups.items()):
            estimate = Estimate.of(repeats, key)
            if estimate is None:
                continue
            axes.errorbar(estimate.mean, position, xerr=estimate.error, capsize=2.5, linewidth=0.9, **_series_style(0))
            seeds = len(estimate.per_seed)
            if seeds > 1:
                axes.plot(estimate.per_seed, [position] * seeds, "k|", markersize=9, markeredgewidth=0.6)
            if label == "baseline":
                axes.axvline(estimate.mean, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=TITLES[key], ylim=(len(groups) - 0.4, -0.6))
        axes.set_yticks(range(len(groups)), [fill(label, 48) for label in groups])
    return figure


def _frontier_figure(runs: list[Run]) -> Figure | None:
    """Plot acceptance length against drafting time. Grey steps join the runs that no cheaper draft beats."""
    figure, points = _scatter(runs, "draft_ms", "acceptance_length")
    if figure is None:
        return None
    costs: list[float] = []
    lengths: list[float] = []
    for cost, length in sorted(points):
        if not lengths or length > lengths[-1]:
            costs.append(cost)
            lengths.append(length)
    axes = figure.axes[0]
    axes.step(costs, lengths, where="post", color="grey", linewidth=0.8, zorder=0)
    axes.set_xlim(left=0)
    return figure


def _cost_model_figure(runs: list[Run]) -> Figure | None:
    """Plot the measured speed-up against the predicted one. The band holds predictions within 10% either way."""
    figure, _ = _scatter(runs, "predicted_speedup", "speedup")
    if figure is None:
        return None
    axes = figure.axes[0]
    limits = [*axes.get_xlim(), *axes.get_ylim()]
    low = 0.9 * min(limits)
    high = 1.1 * max(limits)
    axes.fill_between([low, high], [low / 1.1, high / 1.1], [low / 0.9, high / 0.9], color="grey", alpha=0.15, lw=0)
    axes.plot([low, high], [low, high], color="grey", linewidth=0.8, zorder=0)
    axes.set(xlim=(low, high), ylim=(low, high))
    return figure


def _scatter(runs: list[Run], x: str, y: str) -> tuple[Figure | None, list[tuple[float, float]]]:
    """Plot the result `y` against the result `x`. Return the figure, or None if it is empty, and its points."""
    figure = Figure((6.8, 3.2))
    axes = figure.subplots()
    points = []
    for number, (label, repeats) in enumerate(_by_label(runs).items()):
        x_estimate = Estimate.of(repeats, x)
        y_estimate = Estimate.of(repeats, y)
        if x_estimate is None or y_estimate is None:
            continue
        style: dict[str, Any] = _series_style(number) | {"linestyle": ""}
        axes.errorbar(x_estimate.mean, y_estimate.mean, y_estimate.error, **style, label=label, elinewidth=0.8)
        points.append((x_estimate.mean, y_estimate.mean))
    axes.set(xlabel=TITLES[x], ylabel=TITLES[y])
    return _with_legend(figure), points


def _depth_figure(runs: list[Run]) -> Figure | None:
    """Plot the share of rounds that reach each depth, for the first seed of each run."""
    figure = Figure((6.8, 3.2))
    axes = figure.subplots()
    for number, (label, repeats) in enumerate(_by_label(runs).items()):
        shares = repeats[0].metrics.get("acceptance_per_depth")
        if shares:
            depths = range(1, len(shares) + 1)
            axes.plot(depths, shares, **_series_style(number), label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Depth", ylabel="Share of rounds that reach it", ylim=(0, 1))
    return _with_legend(figure)


def _learning_figure(runs: list[Run]) -> Figure | None:
    """Plot the held-out acceptance length against training tokens, and against training time."""
    figure = Figure((8.4, 3.2))
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    drawn = []
    for number, (label, repeats) in enumerate(_by_label(runs).items()):
        style = _series_style(number)
        for run in repeats:
            if not run.curve or run.curve in drawn:  # runs that differ only in decoding share a head
                continue
            drawn.append(run.curve)
            lengths = [line["heldout_acceptance_length"] for line in run.curve]
            tokens = [line["tokens"] for line in run.curve]
            minutes = [line["seconds"] / 60 for line in run.curve]
            by_tokens.plot(tokens, lengths, **style, label=label if run is repeats[0] else "")
            by_time.plot(minutes, lengths, **style)
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_tokens.set(xlabel=TITLES["training_tokens"], ylabel=TITLES["heldout_acceptance_length"])
    by_time.set(xlabel="Minutes of training")
    return _with_legend(figure)


def _value(run: Run, key: str) -> Any:
    """Return the run's swept setting of this name, or else its result, or else None."""
    if key in run.swept:
        return run.swept[key]
    return run.results().get(key)


def _choose_numeric_setting(runs: list[Run]) -> str | None:
    """Return the numeric setting with most values, of those along which every run has a neighbour."""

    def count_values(members: list[Run], key: str) -> int:
        return len({run.swept[key] for run in members})

    def makes_lines(key: str) -> bool:
        if not all(is_number(run.swept[key]) for run in runs):
            return False
        lines = _group_by(runs, lambda run: describe(run.swept | {key: None}))
        return all(count_values(members, key) > 1 for members in lines.values())

    candidates = [key for key in runs[0].swept if makes_lines(key)]
    return max(candidates, key=lambda key: count_values(runs, key), default=None)


def _by_label(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group the runs that differ only in their seed."""
    return _group_by(runs, lambda run: run.label)


def _group_by(runs: Sequence[Run], key: Callable[[Run], Hashable]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _series_style(number: int) -> dict[str, Any]:
    """Return the look of a figure's series `number`. The dashes change each time that the colours run out."""
    cycle, colour = divmod(number, len(COLOURS))
    return {
        "color": COLOURS[colour],
        "marker": MARKERS[number % len(MARKERS)],
        "linestyle": DASHES[cycle % len(DASHES)],
    }


def _format_x_axis(axes: Axes, values: list[float]) -> None:
    """Use a log scale if the values span a wide range, and put the ticks at the values if they are few."""
    lowest = min(values)
    highest = max(values)
    if lowest > 0 and highest / lowest > 8:
        axes.set_xscale("log")
        axes.minorticks_off()

    large = highest >= 1e4
    if large:
        values = [float(f"{value:.3g}") for value in values]
    candidates = sorted(set(values))
    # Measured values, such as mean contexts, may lie so close that their labels would overlap.
    ticks = [candidates[0]]
    for previous, tick in pairwise(candidates):
        if tick - previous > 0.05 * min(tick, highest - lowest):
            ticks.append(tick)
    if len(ticks) <= 8:
        axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if large else "{x:g}")


def _with_legend(figure: Figure, location: Any = "outside right upper", columns: int = 1) -> Figure | None:
    """Add a legend and make the figure tall enough for it. Return None if nothing was drawn."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if not handles:
        return None
    figure.legend(handles, [fill(label, LEGEND_WIDTH) for label in labels], loc=location, ncols=columns)
    text_lines = sum(1 + len(label) // LEGEND_WIDTH for label in labels)
    legend_height = 0.22 * text_lines / columns
    figure.set_figheight(max(figure.get_figheight(), legend_height))
    return figure
