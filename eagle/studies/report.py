"""Runs as a table for the terminal, a spreadsheet and Markdown, and as plots."""

import csv
import logging
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich import box
from rich.table import Table

from eagle.console import literal_console
from eagle.files import writing
from eagle.outputs import REPORT, claim, keep_earlier
from eagle.studies.plots import draw
from eagle.studies.runs import Run, find_runs, shown

log = logging.getLogger(__name__)

COLUMNS = {  # a result's heading and format
    "parameters": ("Parameters", "{:,}"),
    "training_tokens": ("Training tokens", "{:,}"),
    "training_minutes": ("Minutes", "{:.1f}"),
    "heldout_acceptance_length": ("Held-out", "{:.2f}"),
    "acceptance_length": ("Acceptance length (95%)", "{:.2f}"),
    "draft_ms": ("Draft ms", "{:.2f}"),
    "tokens_per_second": ("Tokens/s", "{:.0f}"),
    "speedup": ("Speed-up (95%)", "{:.2f}"),
    "predicted_speedup": ("Predicted", "{:.2f}"),
    "looping_share": ("Loops", "{:.0%}"),
}


def report(runs: str | Path, out: str | Path, x: str | None = None) -> list[Path]:
    """Compare every run under `runs`, with the setting or result `x` along the plots. Returns the files written."""
    found, out = find_runs(Path(runs).expanduser()), Path(out).expanduser()
    if x and x not in (known := [*found[0].swept, *found[0].results()]):
        raise ValueError(f"x={x} is neither swept nor a result; choose from {', '.join(known)}")
    with claim(out, REPORT), writing(out), TemporaryDirectory(".partial", ".report-", out) as scratch:
        files = _write(found, Path(scratch), x)
        if _contents(files) != _contents(REPORT.made(out)) and (earlier := keep_earlier(out, REPORT)):
            log.info("The earlier report is now in %s", earlier)
        for file in REPORT.made(Path(scratch)):
            file.replace(out / file.name)
    _show(found)
    return [out / file.name for file in files]


def _contents(files: list[Path]) -> dict[str, bytes]:
    """A PDF holds its date, so the PNG of the same figure stands for it."""
    return {file.name: file.read_bytes() for file in files if file.suffix != ".pdf"}


def _show(runs: list[Run]) -> None:
    headings, *rows = _cells(runs)
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console = literal_console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _write(found: list[Run], out: Path, x: str | None) -> list[Path]:
    plots = draw(found, out, x)
    headings, *rows = _cells(found)
    lines = [headings, ["---"] * len(headings), *([_escape(cell) for cell in row] for row in rows)]
    machines = sorted({run.metrics["hardware"] for run in found if "hardware" in run.metrics})
    parts = ["\n".join(f"| {' | '.join(line)} |" for line in lines), *(f"Measured on {_escape(m)}." for m in machines)]
    parts += [f"![{path.stem}]({path.name})" for path in plots if path.suffix == ".png"]
    (out / "report.md").write_text("\n\n".join(parts) + "\n", "utf-8")
    _write_csv(found, out / "report.csv")
    return [out / "report.md", out / "report.csv", *plots]


def _cells(runs: list[Run]) -> list[list[str]]:
    results, seeds = [run.results() for run in runs], len({run.settings.get("seed") for run in runs}) > 1
    keys = [key for key in COLUMNS if any(found[key] is not None for found in results)]

    def cell(found: dict[str, Any], key: str) -> str:
        form, low, high = COLUMNS[key][1].format, found.get(f"{key}_low"), found.get(f"{key}_high")
        return "" if found[key] is None else form(found[key]) + (f" ({form(low)} to {form(high)})" if low else "")

    rows = [
        [run.label + f" seed={run.settings.get('seed')}" * seeds, *(cell(found, key) for key in keys)]
        for run, found in zip(runs, results, strict=True)
    ]
    return [["Run", *(COLUMNS[key][0] for key in keys)], *rows]


def _write_csv(runs: list[Run], path: Path) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return float(f"{value:.5g}")
        text = "" if value is None else shown(value)
        # A spreadsheet would run such text as a formula.
        return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text

    rows = [
        {"run": run.name, **run.swept, "seed": run.settings.get("seed"), **run.results()}
        | {key: run.metrics.get(key) for key in ("commit", "hardware")}
        for run in runs
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([list(rows[0]), *(map(cell, row.values()) for row in rows)])


def _escape(text: str) -> str:
    return re.sub(r"([\\|*`<>\[\]&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))
