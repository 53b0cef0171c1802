"""Errors that callers tell apart."""

from pathlib import Path


class Refusal(ValueError):
    """A command declines to work, because it would lose a file or reuse something that does not match.

    It is raised before anything on disk has changed. The message is one line, with the cause and the way out.
    """


def not_made_here(path: Path) -> Refusal:
    return Refusal(
        f"{path.parent} already holds a {path.name} that this command did not make; move that away, or use another out"
    )
