"""This module finds the runs under a folder, and labels each by the settings that tell it from the others."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eagle.errors import UserError
from eagle.files import read_json, read_log
from eagle.outputs import original_folder

log = logging.getLogger(__name__)

# Settings that start with one of these never tell runs apart.
UNIMPORTANT = ("out", "tracker.", "compare.", "evaluate", "train.save_minutes", "data.store", "data.contents")
IDENTITIES = ("identity", "start")  # what a run records beside its settings


@dataclass
class Run:
    """A run is one evaluation or one training of a head, as read from its folder."""

    name: str
    settings: dict[str, Any]  # by dotted key
    metrics: dict[str, Any]  # empty for a run that has only trained
    curve: list[dict[str, Any]]  # the training log's lines with a held-out acceptance length
    swept: dict[str, Any] = field(default_factory=dict)  # the settings in which the runs differ, but for the seed
    label: str = ""

    def results(self) -> dict[str, Any]:
        """Return the figures that a report compares. One that the run did not measure is None."""
        metrics = self.metrics
        head = metrics.get("head") or {}
        timing = metrics.get("timing") or {}
        length_interval = metrics.get("acceptance_length_interval") or [None, None]
        speedup_interval = metrics.get("speedup_interval") or [None, None]
        last_line = self.curve[-1] if self.curve else {}
        heldout_lengths = [line["heldout_acceptance_length"] for line in self.curve]
        return {
            "parameters": head.get("parameters"),
            "training_tokens": last_line.get("tokens"),
            "training_minutes": last_line["seconds"] / 60 if last_line else None,
            "heldout_acceptance_length": max(heldout_lengths, default=None),
            "acceptance_length": metrics.get("acceptance_length"),
            "acceptance_length_low": length_interval[0],
            "acceptance_length_high": length_interval[1],
            "context": timing.get("context"),
            "draft_ms": metrics.get("draft_ms"),
            "tokens_per_second": metrics.get("tokens_per_second"),
            "speedup": metrics.get("speedup"),
            "speedup_low": speedup_interval[0],
            "speedup_high": speedup_interval[1],
            "predicted_speedup": metrics.get("predicted_speedup"),
            "prediction_error": _relative_error(metrics.get("predicted_speedup"), metrics.get("speedup")),
            "looping_share": metrics.get("looping_share"),
        }


def _relative_error(predicted: float | None, measured: float | None) -> float | None:
    """Return the error of a prediction. If either figure is None or zero, return that figure instead."""
    if not predicted:
        return predicted
    if not measured:
        return measured
    return predicted / measured - 1


def find_runs(folder: Path) -> list[Run]:
    """Return each evaluation under `folder`, and each training run that no evaluation stands for.

    Of a folder's evaluations with the same settings, only the newest counts. A damaged run is named in a warning
    and left out. The runs come labelled, in order of their swept settings and then their seed.
    """
    if not folder.is_dir():
        raise UserError(f"runs={folder} is not a folder")
    runs = _read_runs(folder)
    for path in sorted(folder.rglob("error.txt")):
        log.warning("%s is a point that failed", path.parent)
    if not runs:
        raise UserError(f"runs={folder} holds no metrics.json or training run")
    _label_runs(runs)
    return sorted(runs, key=_run_order)


def _read_runs(folder: Path) -> list[Run]:
    evaluations = sorted(folder.rglob("metrics.json"), key=_evaluation_order)
    trainings = sorted(folder.rglob("run.json"))
    covered: set[Path] = set()  # the training folders of the runs read so far
    newest: dict[tuple[Path, str], Run] = {}
    for path in [*evaluations, *trainings]:
        try:
            if path.name == "run.json" and path.parent.resolve() in covered:
                continue
            run, training_folder = _read_run(path, name=os.path.relpath(path.parent, folder))
            run.results()  # a damaged run must fail here, where it can still be left out
            newest[original_folder(path.parent), json.dumps(run.settings)] = run
            covered.add(training_folder.resolve())
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            cause = error if isinstance(error, ValueError) else f"it is not as drafthead writes it ({error!r})"
            log.warning("Leaving out %s: %s", path.parent, cause)
    return list(newest.values())


def _evaluation_order(path: Path) -> tuple[Path, float]:
    """Return a key that sorts a folder's earlier evaluations by their number, before its present one."""
    folder = original_folder(path.parent)
    if folder == path.parent:
        return folder, math.inf
    _, _, number = path.parent.name.rpartition("-")
    return folder, int(number)


def _read_run(path: Path, name: str) -> tuple[Run, Path]:
    """Read a metrics.json or a run.json. Return the run, and the folder where its head was trained."""
    recorded = read_json(path)
    # An empty file of either kind takes the first branch, where it fails for lack of settings.
    if path.name == "metrics.json" or not recorded:
        metrics = recorded
        config = metrics.get("config") or {key: metrics[key] for key in ("head", "decode", "prompts", "seed")}
    else:
        metrics = {}
        config = recorded

    training_folder = original_folder(path.parent) / (metrics.get("training") or ".")
    training_log = read_log(training_folder / "train_log.jsonl")
    curve = [line for line in training_log if line.get("heldout_acceptance_length")]

    settings = _dotted_settings(config)
    if metrics.get("head"):
        for key in ("kind", "hidden_size"):
            settings[f"head.{key}"] = metrics["head"][key]
    return Run(name, settings, metrics, curve), training_folder


def _dotted_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for section, values in config.items():
        if section in IDENTITIES:
            continue
        if isinstance(values, dict):
            settings |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            settings[section] = values
    return settings


def _label_runs(runs: list[Run]) -> None:
    """Fill in each run's `swept` and `label`."""
    commonest = _commonest_values(runs)
    # A head's kind or width says more than its path, so the path is kept only if the runs look alike without it.
    if _count_distinct(runs, commonest.keys() - {"checkpoint"}) == _count_distinct(runs, commonest):
        commonest.pop("checkpoint", None)
    for run in runs:
        run.swept = {key: run.settings.get(key) for key in commonest}

    # Where settings change one at a time, a run is named by how it differs from the common one.
    has_baseline = len(commonest) > 2 and any(run.swept == commonest for run in runs)
    for key in commonest:
        if key == "checkpoint" or key.endswith(".path"):
            _shorten_paths(runs, commonest, key)
    for run in runs:
        if has_baseline:
            changed = {key: value for key, value in run.swept.items() if value != commonest[key]}
            run.label = describe(changed) or "baseline"
        else:
            run.label = describe(run.swept) or run.name


def _commonest_values(runs: list[Run]) -> dict[str, Any]:
    """Return the commonest value of each setting in which the runs differ, the seed apart."""
    counts: dict[str, Counter[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            if key != "seed" and not key.startswith(UNIMPORTANT):
                counts.setdefault(key, Counter())
                counts[key][json.dumps(value)] += 1  # as JSON, because a list cannot be hashed

    commonest = {}
    for key, values in counts.items():
        if len(values) > 1:
            encoded, _ = values.most_common(1)[0]
            commonest[key] = json.loads(encoded)
    return commonest


def _count_distinct(runs: list[Run], keys: Iterable[str]) -> int:
    """Count the combinations of these settings that occur among the runs."""
    combinations = set()
    for run in runs:
        values = [run.settings.get(key) for key in keys]
        combinations.add(json.dumps(values))
    return len(combinations)


def _shorten_paths(runs: list[Run], commonest: dict[str, Any], key: str) -> None:
    """Make the swept setting `key` relative to the folder that all its paths share, in the runs and in `commonest`."""
    paths = [os.path.abspath(run.swept[key]) for run in runs if run.swept[key]]  # noqa: PTH100
    shared_folder = os.path.commonpath([str(Path(path).parent) for path in paths])
    for settings in (commonest, *(run.swept for run in runs)):
        if settings[key]:
            settings[key] = os.path.relpath(settings[key], shared_folder)


def describe(settings: dict[str, Any]) -> str:
    """Format settings as `name=value` pairs, with only the last part of each dotted key."""
    pairs = []
    for key, value in settings.items():
        _, _, name = key.rpartition(".")
        pairs.append(f"{name}={shown(value)}")
    return " ".join(pairs)


def shown(value: Any) -> str:
    """Format a value as it is typed on the command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def is_number(value: Any) -> bool:
    """Return whether a value is an int or a float. A bool does not count."""
    return type(value) in (int, float)


def _run_order(run: Run) -> list[tuple]:
    values = [*run.swept.values(), run.settings.get("seed")]
    return [_value_order(value) for value in values]


def _value_order(value: Any) -> tuple:
    """Return a key that sorts None first, then numbers by size, then everything else as text."""
    if value is None:
        return (0, "")
    if is_number(value):
        return (1, value)
    return (2, shown(value))
