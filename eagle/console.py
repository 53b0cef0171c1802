"""Text and progress on the terminal. Where output goes to a log, progress is an occasional line."""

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

LINE_SECONDS = 30


@contextmanager
def progress(title: str, shown: bool = True) -> Iterator[Callable[[float | None, str], None]]:
    """Yields `report(share done or None, details)`. The time left comes from the pace since the first report."""
    columns = (TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False))
    first: tuple[float, float] | None = None
    written = time.monotonic()
    with Progress(*columns, console=console, disable=not (shown and console.is_terminal), refresh_per_second=2) as bar:
        task = bar.add_task("", total=1)

        def report(share: float | None, details: str) -> None:
            nonlocal first, written
            now = time.monotonic()
            if share is not None:
                share, first = min(share, 1), first or (now, share)
                details = f"{share:4.0%}  {details}"
                if share > first[1]:
                    left = round((now - first[0]) * (1 - share) / (share - first[1]))
                    details += f"  {left // 60}:{left % 60:02} left"
            bar.update(task, completed=share or 0, description=details)
            if shown and bar.disable and (now - written > LINE_SECONDS or share == 1):
                written = now
                log.info("%s %s", title, details)

        yield report
