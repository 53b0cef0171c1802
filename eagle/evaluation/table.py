"""Metrics as tables for the terminal."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table

from eagle.console import literal_console
from eagle.engine import Engine
from eagle.evaluation.cost_model import Timing
from eagle.evaluation.provenance import hardware
from eagle.methods import describe_head


def show(metrics: dict[str, Any]) -> None:
    console = literal_console()
    summary = Table(box=box.SIMPLE, show_header=False)
    for row in _summary(metrics):
        summary.add_row(*row)
    console.print(summary)
    if len(metrics["by_category"]) > 1:
        table = Table("Category", "Answers", "Acceptance length", "Tokens/s", "Speed-up", box=box.SIMPLE)
        for name, found in metrics["by_category"].items():
            # Rows of a batch share their time, so a category has no speed of its own.
            speeds = [
                found[key] if metrics["decode"]["batch_size"] == 1 else None for key in ("tokens_per_second", "speedup")
            ]
            table.add_row(
                name, str(found["answers"]), _length(found), _number(speeds[0], ".1f"), _number(speeds[1], ".2f")
            )
        console.print(table)
    if len(metrics["by_context_length"]) > 1:
        table = Table("Context", "Rounds", "Acceptance length", box=box.SIMPLE)
        for name, found in metrics["by_context_length"].items():
            table.add_row(name, str(found["rounds"]), f"{found['acceptance_length']:.2f}")
        console.print(table)


def show_timing(timing: Timing, engine: Engine) -> None:
    table, depth = Table(box=box.SIMPLE, show_header=False), engine.fixed_depth()
    if engine.head:
        table.add_row(
            "Head", "{kind}, width {hidden_size}, {parameters:,} parameters".format(**describe_head(engine.head))
        )
    table.add_row("Draft", f"{engine.settings.mode} of depth {depth}, batch {engine.settings.batch_size}")
    table.add_row("Plain step", f"{timing.plain_step_ms:.2f} ms, with {timing.context} tokens in each row")
    table.add_row("Round", f"{timing.round_ms:.2f} ms")
    table.add_row("Pays above", f"an acceptance length of {timing.break_even:.2f}")
    for length in (1.5, 2, 2.5, 3, 4, 5, 6):
        if length <= depth + 1:
            table.add_row(f"Speed-up at {length:g}", f"{timing.speedup(length):.2f}x")
    table.add_row("Hardware", hardware(engine.target.device))
    literal_console().print(table)


def _summary(m: dict[str, Any]) -> Iterator[tuple[str, str]]:
    decode, seconds = m["decode"], m["seconds"]
    yield "Acceptance length", _length(m)
    if decode["lookup"] or decode["drafters"]:
        yield "  of which", f"1 + {m['head_tokens_per_round']:.2f} head + {m['lookup_tokens_per_round']:.2f} lookup"
    yield "Accepted at depth 1, 2, ...", "  ".join(f"{share:.0%}" for share in m["acceptance_per_depth"][:8])
    yield "Tokens/s with the head", f"{m['tokens_per_second']:.1f}"
    if m["speedup"]:
        yield "Tokens/s without it", f"{m['plain_tokens_per_second']:.1f}"
        predicted = m["predicted_speedup"] and f" (the cost model predicts {m['predicted_speedup']:.2f}x)"
        yield "Speed-up", f"{m['speedup']:.2f}x{predicted or ''}"
    if m["speedup_over_transformers"]:
        same = {True: ", same output", False: ", OTHER OUTPUT", None: ""}[m["matches_transformers"]]
        rate, ratio = m["transformers_tokens_per_second"], m["speedup_over_transformers"]
        yield "transformers generate", f"{rate:.1f} tokens/s, so {ratio:.2f}x{same}"
    if first := m["first_divergence"]:
        where = f"{first['origin']}, token {first['position']}, logit margin {first['logit_margin']:.3g}"
        yield "Same as plain decoding", f"not in {m['divergences']} answers; first in {where}"
    elif m["matches_plain"]:
        yield "Same as plain decoding", "yes"
    yield "Time", ", ".join(f"{phase} {spent / sum(seconds.values()):.0%}" for phase, spent in seconds.items())
    yield "Answers", f"{m['answers']}, with {m['tokens']:,} tokens; {m['looping_share']:.0%} loop"
    if m["skipped"]:
        yield "Skipped", f"{len(m['skipped'])}; first {m['skipped'][0]}"
    sampling = f"temperature {decode['temperature']:g}" if decode["temperature"] else "greedy"
    yield (
        "Draft",
        f"{decode['mode']}, {m['nodes_per_round']:.1f} nodes a round, batch {decode['batch_size']}, {sampling}",
    )
    yield "Kernel", ", ".join([m["kernel"], m["dtype"], *m["tuning"]])
    yield "Hardware", m["hardware"]


def _length(found: dict[str, Any]) -> str:
    bounds = found["acceptance_length_interval"]
    return f"{found['acceptance_length']:.2f}" + (f" (95%: {bounds[0]:.2f} to {bounds[1]:.2f})" if bounds else "")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
