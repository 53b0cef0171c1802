"""This module shows text and progress on the terminal. Where output goes to a log, progress is an occasional line."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)
literal_console = partial(Console, markup=False, highlight=False, emoji=False)  # users' text stays text
console = literal_console(stderr=True)

LINE_SECONDS = 30  # between lines of progress in a log


@contextmanager
def progress(title: str, shown: bool = True) -> Iterator[Callable[[float | None, str], None]]:
    """Show a progress bar, and yield the function `report(share, details)` that updates it.

    `share` is the part of the work that is done, or None if that is unknown. The time left is estimated from the
    pace since the first report.
    """
    columns = (TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False))
    draws_bar = shown and console.is_terminal
    first_report: tuple[float, float] | None = None  # its time and share
    last_logged = time.monotonic()
    with Progress(*columns, console=console, disable=not draws_bar, refresh_per_second=2) as bar:
        task = bar.add_task("", total=1)

        def report(share: float | None, details: str) -> None:
            nonlocal first_report, last_logged
            now = time.monotonic()
            if share is not None:
                share = min(share, 1)
                if first_report is None:
                    first_report = (now, share)
                first_time, first_share = first_report
                details = f"{share:4.0%}  {details}"
                if share > first_share:
                    seconds_left = round((now - first_time) * (1 - share) / (share - first_share))
                    minutes, seconds = divmod(seconds_left, 60)
                    details += f"  {minutes}:{seconds:02} left"
            bar.update(task, completed=share or 0, description=details)

            line_is_due = now - last_logged > LINE_SECONDS or share == 1
            if shown and not draws_bar and line_is_due:
                last_logged = now
                log.info("%s %s", title, details)

        yield report
