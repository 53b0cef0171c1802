"""The kinds of result that commands write, and how the files of each are recognised.

Each kind writes a record first, such as a store's manifest, and that record vouches for the files beside it.
Ownership therefore rests on what a folder holds now. It survives copying, and a user's file that takes the name of a
deleted result is not mistaken for it.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIGURES = ("effect", "frontier", "depth", "learning", "cost_model")
STORE_FILES = ("store.json", "heldout.jsonl", "heldout.safetensors", "shard-*.safetensors", "rejects.txt")
RUN_FILES = ("run.json", "train_log.jsonl", "head")
EXPORT_FILES = ("README.md", "model.safetensors", "config.json")
MOST_RECORD_BYTES = 2**24  # a larger file is no record of ours, and is not read to find that out


@dataclass(frozen=True)
class Kind:
    patterns: tuple[str, ...]  # what it may write into a folder
    made: Callable[[Path], list[Path]]  # what it has written there, with the record first

    def in_the_way(self, folder: Path) -> list[Path]:
        """What has one of this kind's names, but is someone else's."""
        made = self.made(folder)
        return [path for path in _matching(folder, self.patterns) if path not in made]


def checkpoints(run: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    records = sorted(run.glob(f"state/{'[0-9]' * 6}/progress.json"))
    return [record.parent for record in records if _has_keys(record, "format_version", "progress", "settings")]


def _store(folder: Path) -> list[Path]:
    if not _has_keys(folder / "store.json", "format_version", "settings", "shards"):
        return []
    return _matching(folder, STORE_FILES)


def _run(folder: Path) -> list[Path]:
    settings, config = folder / "run.json", folder / "head" / "config.json"
    states = checkpoints(folder)
    has_settings = _has_keys(settings, "target", "head", "data", "train", "processes")
    if not (has_settings or states):
        return []
    foreign = set() if has_settings else {settings}
    if config.exists() and not _has_keys(config, "drafthead"):
        foreign.add(config.parent)
    files = _matching(folder, (*RUN_FILES, "wandb"))
    return [path for path in files if path not in foreign] + states


def _evaluation(folder: Path) -> list[Path]:
    """Each of the two files speaks for itself, so a kill between them leaves nothing unknown."""
    metrics, generations = folder / "metrics.json", folder / "generations.jsonl"
    made = []
    if _has_keys(metrics, "acceptance_length", "acceptance_per_depth", "decode"):
        made.append(metrics)
    if {"origin", "token_ids", "divergence"} <= _first_line(generations).keys():
        made.append(generations)
    return made


def _report(folder: Path) -> list[Path]:
    table, page = folder / "report.csv", folder / "report.md"
    text = _start(page)
    made = []
    if b",heldout_acceptance_length,acceptance_length," in _start(table).partition(b"\n")[0]:
        made.append(table)
    if made and text.startswith(b"| Run |"):
        made.append(page)
        made += _matching(folder, _figure_files(name for name in FIGURES if f"({name}.png)".encode() in text))
    return made


def _export(folder: Path) -> list[Path]:
    is_card = b"\ntags: [speculative-decoding, " in _start(folder / "README.md")
    return _matching(folder, EXPORT_FILES) if is_card else []


def _failure(folder: Path) -> list[Path]:
    """A sweep's point that failed leaves its settings, then the traceback."""
    error = folder / "error.txt"
    return [error] if {"target", "train", "decode"} <= _first_line(error).keys() else []


def _figure_files(names: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


STORE = Kind(STORE_FILES, _store)
RUN = Kind(RUN_FILES, _run)
WANDB = Kind(("wandb",), _run)
EVALUATION = Kind(("metrics.json", "generations.jsonl"), _evaluation)
REPORT = Kind(("report.csv", "report.md", *_figure_files(FIGURES)), _report)
EXPORT = Kind(EXPORT_FILES, _export)
FAILURE = Kind(("error.txt",), _failure)


def files_made_in(folder: Path) -> list[Path]:
    """The files and folders that any command has written into this folder."""
    return [path for kind in (STORE, RUN, EVALUATION, REPORT, EXPORT, FAILURE) for path in kind.made(folder)]


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _has_keys(path: Path, *keys: str) -> bool:
    return set(keys) <= _as_object(_start(path)).keys()


def _first_line(path: Path) -> dict[str, Any]:
    return _as_object(_start(path).partition(b"\n")[0])


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(MOST_RECORD_BYTES)


def _as_object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
