"""Errors that callers tell apart."""

from pathlib import Path


class UserError(ValueError):
    """A mistake in what the user gave: a setting, a file, a prompt. The message is one line that names the cause.

    The command line shows it without a traceback. Any other ValueError is a fault in the code, and keeps its own.
    """


class Refusal(UserError):
    """A command declines to work, because it would lose a file or reuse something that does not match.

    It is raised before anything on disk has changed. The message is one line, with the cause and the way out.
    """


def not_made_here(path: Path) -> Refusal:
    return Refusal(
        f"{path.parent} already holds a {path.name} that this command did not make; move that away, or use another out"
    )
