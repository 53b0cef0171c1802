"""Finds the runs under a folder, and what tells them apart."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eagle.files import read_json, read_log
from eagle.outputs import original_folder

log = logging.getLogger(__name__)

UNIMPORTANT = ("out", "tracker.", "compare.", "evaluate", "train.save_minutes", "data.store", "data.contents")
IDENTITIES = ("identity", "start")  # what a run records beside its settings


@dataclass
class Run:
    name: str
    settings: dict[str, Any]  # by dotted key
    metrics: dict[str, Any]  # empty for a run that has only trained
    curve: list[dict[str, Any]]  # the training log's lines with a held-out acceptance length
    swept: dict[str, Any] = field(default_factory=dict)  # the settings in which the runs differ, but for the seed
    label: str = ""

    def results(self) -> dict[str, Any]:
        metrics, last = self.metrics, self.curve[-1] if self.curve else {}
        length, speedup = (metrics.get(f"{key}_interval") or [None] * 2 for key in ("acceptance_length", "speedup"))
        predicted, measured = metrics.get("predicted_speedup"), metrics.get("speedup")
        return {
            "parameters": (metrics.get("head") or {}).get("parameters"),
            "training_tokens": last.get("tokens"),
            "training_minutes": last["seconds"] / 60 if last else None,
            "heldout_acceptance_length": max((line["heldout_acceptance_length"] for line in self.curve), default=None),
            "acceptance_length": metrics.get("acceptance_length"),
            "acceptance_length_low": length[0],
            "acceptance_length_high": length[1],
            "context": (metrics.get("timing") or {}).get("context"),
            "draft_ms": metrics.get("draft_ms"),
            "tokens_per_second": metrics.get("tokens_per_second"),
            "speedup": measured,
            "speedup_low": speedup[0],
            "speedup_high": speedup[1],
            "predicted_speedup": predicted,
            "prediction_error": predicted and measured and predicted / measured - 1,
            "looping_share": metrics.get("looping_share"),
        }


def find_runs(folder: Path) -> list[Run]:
    """Each evaluation, and each training run that no evaluation speaks for. A damaged one is named and left out.

    Of a folder's evaluations with the same settings, only the newest counts.
    """
    if not folder.is_dir():
        raise ValueError(f"runs={folder} is not a folder")
    evaluated = set[Path]()
    newest: dict[tuple[Path, str], Run] = {}
    for path in [*sorted(folder.rglob("metrics.json"), key=_age), *sorted(folder.rglob("run.json"))]:
        try:
            if path.name == "metrics.json" or path.parent.resolve() not in evaluated:
                run, training = _read(path, os.path.relpath(path.parent, folder))
                run.results()
                newest[original_folder(path.parent), json.dumps(run.settings)] = run
                evaluated.add(training.resolve())
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            cause = error if isinstance(error, ValueError) else f"it is not as drafthead writes it ({error!r})"
            log.warning("Leaving out %s: %s", path.parent, cause)
    for path in sorted(folder.rglob("error.txt")):
        log.warning("%s is a point that failed", path.parent)
    if not (runs := list(newest.values())):
        raise ValueError(f"runs={folder} holds no metrics.json or training run")
    _tell_apart(runs)
    return sorted(runs, key=lambda run: [_order(value) for value in (*run.swept.values(), run.settings.get("seed"))])


def _age(path: Path) -> tuple[Path, float]:
    """Sorts a folder's earlier evaluations in their order, before its present one."""
    folder = original_folder(path.parent)
    return folder, math.inf if folder == path.parent else int(path.parent.name.rpartition("-")[2])


def _read(path: Path, name: str) -> tuple[Run, Path]:
    """The run, and the folder where its head was trained."""
    found = read_json(path)
    metrics = found if path.name == "metrics.json" else {}
    if metrics or not found:
        found = metrics.get("config") or {key: metrics[key] for key in ("head", "decode", "prompts", "seed")}
    training = original_folder(path.parent) / (metrics.get("training") or ".")
    curve = [line for line in read_log(training / "train_log.jsonl") if line.get("heldout_acceptance_length")]
    settings: dict[str, Any] = {}
    for section, values in found.items():
        if section in IDENTITIES:
            continue
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            settings[section] = values
    if metrics.get("head"):
        settings |= {f"head.{key}": metrics["head"][key] for key in ("kind", "hidden_size")}
    return Run(name, settings, metrics, curve), training


def _tell_apart(runs: list[Run]) -> None:
    keys = dict.fromkeys(
        key for run in runs for key in run.settings if key != "seed" and not key.startswith(UNIMPORTANT)
    )
    counts = {key: Counter(json.dumps(run.settings[key]) for run in runs if key in run.settings) for key in keys}
    usual = {key: json.loads(found.most_common(1)[0][0]) for key, found in counts.items() if len(found) > 1}

    def distinct(keys: Iterable[str]) -> int:
        return len({json.dumps([run.settings.get(key) for key in keys]) for run in runs})

    if distinct(usual.keys() - {"checkpoint"}) == distinct(usual):  # its kind or width says more than its path
        usual.pop("checkpoint", None)
    for run in runs:
        run.swept = {key: run.settings.get(key) for key in usual}
    # Where settings change one at a time, a run is named by how it differs from the common one.
    baseline = usual if len(usual) > 2 and any(run.swept == usual for run in runs) else None
    for key in usual:
        if key == "checkpoint" or key.endswith(".path"):
            paths = [os.path.abspath(run.swept[key]) for run in runs if run.swept[key]]  # noqa: PTH100
            start = os.path.commonpath([str(Path(path).parent) for path in paths])
            for values in (usual, *(run.swept for run in runs)):
                values[key] = values[key] and os.path.relpath(values[key], start)
    for run in runs:
        named = {key: value for key, value in run.swept.items() if not baseline or value != baseline[key]}
        run.label = describe(named) or ("baseline" if baseline else run.name)


def describe(settings: dict[str, Any]) -> str:
    return " ".join(f"{key.rpartition('.')[2]}={shown(value)}" for key, value in settings.items())


def shown(value: Any) -> str:
    """As it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _order(value: Any) -> tuple:
    return (1, value) if is_number(value) else (0, "") if value is None else (2, shown(value))
