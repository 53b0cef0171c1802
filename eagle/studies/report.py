"""A report compares runs in plots and in a table, which it gives for the terminal, a spreadsheet and Markdown."""

import csv
import logging
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich import box
from rich.table import Table

from eagle.console import literal_console
from eagle.errors import UserError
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
    """Compare every run under `runs`, with the setting or result `x` along the plots. Return the files written."""
    found = find_runs(Path(runs).expanduser())
    out = Path(out).expanduser()
    if x:
        known = [*found[0].swept, *found[0].results()]
        if x not in known:
            raise UserError(f"x={x} is neither swept nor a result; choose from {', '.join(known)}")

    with claim(out, REPORT), writing(out), TemporaryDirectory(".partial", ".report-", out) as scratch:
        files = _write_files(found, Path(scratch), x)
        if _contents(files) != _contents(REPORT.made(out)):
            earlier = keep_earlier(out, REPORT)
            if earlier:
                log.info("The earlier report is now in %s", earlier)
        for file in REPORT.made(Path(scratch)):
            file.replace(out / file.name)
    _print_table(found)
    return [out / file.name for file in files]


def _contents(files: list[Path]) -> dict[str, bytes]:
    """Read a report's files for comparison. A PDF holds its date, so the PNG of the same figure stands for it."""
    return {file.name: file.read_bytes() for file in files if file.suffix != ".pdf"}


def _write_files(runs: list[Run], out: Path, x: str | None) -> list[Path]:
    plots = draw(runs, out, x)
    markdown_path = out / "report.md"
    csv_path = out / "report.csv"
    _write_markdown(runs, plots, markdown_path)
    _write_csv(runs, csv_path)
    return [markdown_path, csv_path, *plots]


def _table(runs: list[Run]) -> tuple[list[str], list[list[str]]]:
    """Return the headings, and a row of text for each run. A result that no run has gets no column."""
    all_results = [run.results() for run in runs]
    headings = ["Run"]
    keys = []
    for key, (heading, _) in COLUMNS.items():
        if any(results[key] is not None for results in all_results):
            headings.append(heading)
            keys.append(key)

    seeds = {run.settings.get("seed") for run in runs}
    rows = []
    for run, results in zip(runs, all_results, strict=True):
        name = run.label
        if len(seeds) > 1:
            name += f" seed={run.settings.get('seed')}"
        cells = [_format_result(results, key) for key in keys]
        rows.append([name, *cells])
    return headings, rows


def _format_result(results: dict[str, Any], key: str) -> str:
    """Format one result, followed by its interval if it has one."""
    if results[key] is None:
        return ""
    _, template = COLUMNS[key]
    text = template.format(results[key])
    low = results.get(f"{key}_low")
    high = results.get(f"{key}_high")
    if low:
        text += f" ({template.format(low)} to {template.format(high)})"
    return text


def _print_table(runs: list[Run]) -> None:
    headings, rows = _table(runs)
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*row)
    console = literal_console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _write_markdown(runs: list[Run], plots: list[Path], path: Path) -> None:
    headings, rows = _table(runs)
    lines = [_markdown_row(headings), _markdown_row(["---"] * len(headings))]
    for row in rows:
        lines.append(_markdown_row([_escape_markdown(cell) for cell in row]))

    machines = {run.metrics["hardware"] for run in runs if "hardware" in run.metrics}
    paragraphs = ["\n".join(lines)]
    paragraphs += [f"Measured on {_escape_markdown(machine)}." for machine in sorted(machines)]
    paragraphs += [f"![{plot.stem}]({plot.name})" for plot in plots if plot.suffix == ".png"]
    path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")


def _markdown_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\|*`<>\[\]&$~]|\b_|_\b)", r"\\\1", one_line)


def _write_csv(runs: list[Run], path: Path) -> None:
    rows = [_csv_row(run) for run in runs]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0].keys())
        for row in rows:
            writer.writerow([_csv_cell(value) for value in row.values()])


def _csv_row(run: Run) -> dict[str, Any]:
    return {
        "run": run.name,
        **run.swept,
        "seed": run.settings.get("seed"),
        **run.results(),
        "commit": run.metrics.get("commit"),
        "hardware": run.metrics.get("hardware"),
    }


def _csv_cell(value: Any) -> float | str:
    if value is None:
        return ""
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # a spreadsheet would run such text as a formula
    return shown(value)
