"""Writing files so that a kill at any moment leaves either the old one or the new one."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Each library reports a failed write in its own way. This makes it one OSError, which gives the free space."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        free = free_bytes(path) // 2**20
        reported = getattr(error, "strerror", None) or " ".join(str(error).split())
        cause = reported if free else "the disk is full"  # torch names only the place where it failed
        raise OSError(
            f"{path} cannot be written: {cause}; its disk has {free:,} MiB free. "
            "What was saved before is intact: make room, and run the same command again"
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path beside `path`, which takes its place when the block ends."""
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
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, values: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(value) + "\n" for value in values))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_log(path: Path) -> list[dict[str, Any]]:
    """The lines of a log that is appended to. One that is being written, or was killed, may end in half a line."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.rstrip().endswith(b"}")]


def check_version(found: Any, known: int, what: Path) -> None:
    if found != known:
        raise ValueError(f"{what} has format version {found}, and this release reads {known}: upgrade drafthead")


def changed_settings(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """The dotted keys that differ, each with both values. A key that only a later release knows is no change."""
    changes, new = [], json.loads(json.dumps(new))
    for key in old.keys() & new.keys():
        before, now = old[key], new[key]
        if isinstance(before, dict) and isinstance(now, dict) and not prefix:
            changes += changed_settings(before, now, f"{key}.")
        elif before != now:
            changes.append(f"{prefix}{key} was {before} and is now {now}")
    return sorted(changes)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path.resolve(), *path.resolve().parents) if p.exists())).free
