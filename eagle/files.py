"""This module reads and writes files. A kill at any moment of a write leaves either the old file or the new one."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from eagle.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, which each library reports in its own way, into one OSError that gives the free space."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        free_mib = free_bytes(path) // 2**20
        reported = getattr(error, "strerror", None) or " ".join(str(error).split())
        cause = reported if free_mib else "the disk is full"  # torch names only the place where it failed
        raise OSError(
            f"{path} cannot be written: {cause}; its disk has {free_mib:,} MiB free. "
            "What was saved before is intact: make room, and run the same command again"
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. The file written there replaces `path` when the block ends."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, values: Iterable[Any]) -> None:
    """Write `values` atomically, as one line of JSON each."""
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. Raise a UserError that names the file if it holds anything else."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    return value


def read_log(path: Path) -> list[dict[str, Any]]:
    """Read a log with a JSON object on each line. A missing log counts as empty.

    A log that is being appended to, or whose writer was killed, may end in half a line, which is skipped.
    """
    if not path.exists():
        return []
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.rstrip().endswith(b"}"):
            try:
                records.append(json.loads(line))
            except ValueError as error:
                raise UserError(f"line {number} of {path} is not valid JSON: {error}") from error
    return records


def check_version(found: Any, known: int, what: Path) -> None:
    """Raise UserError unless the format version `found` in `what` is the one that this release reads."""
    if found != known:
        raise UserError(f"{what} has format version {found}, and this release reads {known}: upgrade drafthead")


def changed_settings(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """Describe each dotted key that differs, with both values. A key that only a later release knows is no change."""
    new = json.loads(json.dumps(new))  # `old` was read from JSON, where a tuple becomes a list
    changes = []
    for key in old.keys() & new.keys():
        before = old[key]
        now = new[key]
        is_section = not prefix and isinstance(before, dict) and isinstance(now, dict)
        if is_section:
            changes += changed_settings(before, now, f"{key}.")
        elif before != now:
            changes.append(f"{prefix}{key} was {before} and is now {now}")
    return sorted(changes)


def free_bytes(path: Path) -> int:
    """Return the free space on the disk of `path`, which need not exist yet."""
    resolved = path.resolve()
    nearest_existing = next(candidate for candidate in (resolved, *resolved.parents) if candidate.exists())
    return shutil.disk_usage(nearest_existing).free
