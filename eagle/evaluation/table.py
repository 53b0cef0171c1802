"""Metrics as tables for the terminal."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from rich import box
from rich.table import Table

from eagle.backends.hardware import hardware
from eagle.console import literal_console
from eagle.engine import Engine
from eagle.evaluation.cost_model import Timing
from eagle.methods import describe_head


def show(metrics: dict[str, Any]) -> None:
    """Print an evaluation's summary, and its figures by category and by context length if there are several."""
    console = literal_console()
    summary = Table(box=box.SIMPLE, show_header=False)
    for label, value in chain(_acceptance_lines(metrics), _speed_lines(metrics), _run_lines(metrics)):
        summary.add_row(label, value)
    console.print(summary)
    if len(metrics["by_category"]) > 1:
        console.print(_category_table(metrics))
    if len(metrics["by_context_length"]) > 1:
        console.print(_context_table(metrics))


def show_timing(timing: Timing, engine: Engine) -> None:
    """Print what a round costs, and the speed-up that each acceptance length would give."""
    table = Table(box=box.SIMPLE, show_header=False)
    depth = engine.fixed_depth()
    if engine.head:
        head = describe_head(engine.head)
        table.add_row("Head", f"{head['kind']}, width {head['hidden_size']}, {head['parameters']:,} parameters")
    table.add_row("Draft", f"{engine.settings.mode} of depth {depth}, batch {engine.settings.batch_size}")
    table.add_row("Plain step", f"{timing.plain_step_ms:.2f} ms, with {timing.context} tokens in each sequence")
    table.add_row("Round", f"{timing.round_ms:.2f} ms")
    table.add_row("Pays above", f"an acceptance length of {timing.break_even:.2f}")
    for length in (1.5, 2, 2.5, 3, 4, 5, 6):
        if length <= depth + 1:
            table.add_row(f"Speed-up at {length:g}", f"{timing.speedup(length):.2f}x")
    table.add_row("Hardware", hardware(engine.target.device))
    literal_console().print(table)


def _category_table(metrics: dict[str, Any]) -> Table:
    table = Table("Category", "Answers", "Acceptance length", "Tokens/s", "Speed-up", box=box.SIMPLE)
    # The sequences of a batch share their time, so there a category has no speed of its own.
    has_speeds = metrics["decode"]["batch_size"] == 1
    for name, figures in metrics["by_category"].items():
        rate = f"{figures['tokens_per_second']:.1f}" if has_speeds else "-"
        speedup = f"{figures['speedup']:.2f}" if has_speeds and figures["speedup"] else "-"
        table.add_row(name, str(figures["answers"]), _acceptance_length(figures), rate, speedup)
    return table


def _context_table(metrics: dict[str, Any]) -> Table:
    table = Table("Context", "Rounds", "Acceptance length", box=box.SIMPLE)
    for name, figures in metrics["by_context_length"].items():
        table.add_row(name, str(figures["rounds"]), f"{figures['acceptance_length']:.2f}")
    return table


def _acceptance_lines(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Acceptance length", _acceptance_length(metrics)
    if metrics["decode"]["lookup"] is not False or metrics["decode"]["drafters"]:
        head = metrics["head_tokens_per_round"]
        lookup = metrics["lookup_tokens_per_round"]
        yield "  of which", f"1 + {head:.2f} head + {lookup:.2f} lookup"
    yield "Accepted at depth 1, 2, ...", "  ".join(f"{share:.0%}" for share in metrics["acceptance_per_depth"][:8])


def _speed_lines(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The speed with the head, and how it and the output compare with each baseline's."""
    yield "Tokens/s with the head", f"{metrics['tokens_per_second']:.1f}"
    if metrics["speedup"]:
        yield "Tokens/s without it", f"{metrics['plain_tokens_per_second']:.1f}"
        speedup = f"{metrics['speedup']:.2f}x"
        if metrics["predicted_speedup"]:
            speedup += f" (the cost model predicts {metrics['predicted_speedup']:.2f}x)"
        yield "Speed-up", speedup
    if ratio := metrics["speedup_over_transformers"]:
        rate = metrics["transformers_tokens_per_second"]
        output = {True: ", same output", False: ", OTHER OUTPUT", None: ""}[metrics["matches_transformers"]]
        yield "transformers generate", f"{rate:.1f} tokens/s, so {ratio:.2f}x{output}"
    if first := metrics["first_divergence"]:
        where = f"{first['origin']}, token {first['position']}, logit margin {first['logit_margin']:.3g}"
        yield "Same as plain decoding", f"not in {metrics['divergences']} answers; first in {where}"
    elif metrics["matches_plain"]:
        yield "Same as plain decoding", "yes"


def _run_lines(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """What was decoded, with which settings, and on what."""
    total_seconds = sum(metrics["seconds"].values())
    yield "Time", ", ".join(f"{phase} {seconds / total_seconds:.0%}" for phase, seconds in metrics["seconds"].items())
    yield "Answers", f"{metrics['answers']}, with {metrics['tokens']:,} tokens; {metrics['looping_share']:.0%} loop"
    if skipped := metrics["skipped"]:
        yield "Skipped", f"{len(skipped)}; first {skipped[0]}"
    decode = metrics["decode"]
    nodes = metrics["nodes_per_round"]
    sampling = f"temperature {decode['temperature']:g}" if decode["temperature"] else "greedy"
    yield "Draft", f"{decode['mode']}, {nodes:.1f} nodes a round, batch {decode['batch_size']}, {sampling}"
    yield "Kernel", ", ".join([metrics["kernel"], metrics["dtype"], *metrics["tuning"]])
    if head := metrics["head"]:
        yield "Head", ", ".join([*head["tuning"], f"drafts {head['draft_vocab_size']:,} tokens"])
    yield "Hardware", metrics["hardware"]


def _acceptance_length(figures: dict[str, Any]) -> str:
    """The acceptance length, with its interval if it has one."""
    text = f"{figures['acceptance_length']:.2f}"
    if figures["acceptance_length_interval"]:
        low, high = figures["acceptance_length_interval"]
        text += f" (95%: {low:.2f} to {high:.2f})"
    return text
