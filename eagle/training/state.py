"""A run's folder: its settings, and checkpoints from which it continues exactly."""

import shutil
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from eagle.config import TrainConfig
from eagle.files import atomic, changed_settings, check_version, read_json, write_json
from eagle.heads import Architecture
from eagle.ranks import Ranks
from eagle.training.recipe import Recipe, resolve_recipe

VERSION = 2
LIMITS = ("max_steps", "minutes", "epochs")
FREE = ("save_minutes", "gradient_checkpointing")  # settings that change no weight


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0  # supervised ones
    epochs: float = 0.0
    seconds: float = 0.0
    skipped: int = 0  # steps with a non-finite gradient
    loss: float | None = None  # a running average
    acceptance: float | None = None  # held-out, at the latest evaluation
    best: float | None = None  # the same for the head that is saved
    finished: bool = False


class RunFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(out).expanduser()
        self.head, self.store, self.log = self.path / "head", self.path / "store", self.path / "train_log.jsonl"
        self._states = self.path / "state"

    def latest(self) -> Path | None:
        """The last complete checkpoint. `progress.json` is written last, so a half-written one has none."""
        return max((file.parent for file in self._states.glob("*/progress.json")), default=None)

    def open(self, settings: dict[str, Any]) -> Progress:
        """Where the run stands. Other settings than it began with are refused, but a finished run may grow."""
        if latest := self.latest():
            saved = self._read(latest)
            progress, before = Progress(**saved["progress"]), saved["settings"]
        elif not self.head.exists():
            return Progress()
        elif (self.path / "run.json").exists():  # killed after its first head, but before its first checkpoint
            progress, before = Progress(), read_json(self.path / "run.json")
        else:
            raise ValueError(f"{self.head} already holds a head that this run did not make; use another out")
        old, new = ({key: train["train"][key] for key in LIMITS} for train in (before, settings))
        grown = all(old[key] is None or new[key] is None or new[key] >= old[key] for key in LIMITS)
        free = (*FREE, *LIMITS) if progress.finished and grown else FREE
        before["train"] = {key: value for key, value in before["train"].items() if key not in free}
        if changes := changed_settings(before, settings):
            raise ValueError(f"{self.path} holds a run with other settings ({'; '.join(changes)}); use another out")
        progress.finished &= old == new
        return progress

    def recipe(self, train: TrainConfig, arch: Architecture) -> Recipe:
        """A run keeps the recipe that it began with, whatever a later release's defaults are."""
        if not (latest := self.latest()):
            return resolve_recipe(train, arch)
        if (saved := self._read(latest))["format_version"] > 1:
            return Recipe(**saved["recipe"])
        # Version 1 did not record it. These were its defaults.
        unroll = train.unroll or (3 if arch.kind == "eagle3" and not train.step_weights else None)
        rate = train.learning_rate or min(3e-3, 1 / arch.hidden_size)
        return resolve_recipe(replace(train, unroll=unroll, learning_rate=rate), arch)

    def _read(self, state: Path) -> dict[str, Any]:
        saved = read_json(state / "progress.json")
        if saved.get("format_version") != 1:
            check_version(saved.get("format_version"), VERSION, state)
        return saved

    def begin(self, settings: dict[str, Any], progress: Progress) -> None:
        write_json(self.path / "run.json", settings)
        if self.log.exists():  # a killed run has logged steps past its checkpoint, which are about to be taken again
            with atomic(self.log) as scratch, self.log.open() as old, scratch.open("w") as new:
                new.writelines(islice(old, progress.step))

    def save(
        self, accelerator: Accelerator, progress: Progress, settings: dict[str, Any], recipe: Recipe, ranks: Ranks
    ) -> None:
        latest = self.latest()
        folder = self._states / f"{int(latest.name) + 1 if latest else 0:06}"
        ranks.wait()
        accelerator.save_state(str(folder))
        ranks.wait()
        if ranks.main:
            record = {"format_version": VERSION, "progress": asdict(progress), "settings": settings}
            write_json(folder / "progress.json", record | {"recipe": asdict(recipe)})
            for old in self._states.iterdir():
                if old != folder and old.name.isdigit():
                    shutil.rmtree(old)
        ranks.wait()
