"""A run's folder: its settings, and checkpoints from which it continues exactly."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from eagle.config import TrainConfig
from eagle.errors import Refusal
from eagle.files import changed_settings, check_version, read_json, read_log, write_json, write_lines, writing
from eagle.methods import Architecture
from eagle.outputs import checkpoints
from eagle.ranks import Ranks
from eagle.target import LazyTarget
from eagle.target.identity import same_weights
from eagle.training.losses import Loss
from eagle.training.recipe import DEFAULT_EPOCHS, Recipe, resolve_recipe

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

    def share_done(self, train: TrainConfig) -> float:
        """How far the run is towards the nearest of its limits."""
        pairs = ((self.step, train.max_steps), (self.seconds / 60, train.minutes), (self.epochs, train.epochs))
        return max((done / limit for done, limit in pairs if limit), default=self.epochs / DEFAULT_EPOCHS)

    def at_limit(self, train: TrainConfig) -> bool:
        return self.share_done(train) >= 1 - 1e-9


class RunFolder:
    """The caller holds the claim on `out`."""

    def __init__(self, out: str | Path) -> None:
        self.path = Path(out).expanduser()
        self.head = self.path / "head"
        self.store = self.path / "store"
        self.log = self.path / "train_log.jsonl"
        self._states = self.path / "state"

    def latest(self) -> Path | None:
        """The last complete checkpoint."""
        return max(checkpoints(self.path), default=None)

    def saved_head(self) -> dict[str, Any] | None:
        """What the saved head records of itself, if both of its files are there."""
        if (self.head / "config.json").exists() and (self.head / "model.safetensors").exists():
            return read_json(self.head / "config.json")["drafthead"]
        return None

    def open(self, settings: dict[str, Any], target: LazyTarget, start: dict[str, str] | None) -> Progress:
        """Where the run stands. `start` is the digest of the head that it starts from.

        Other settings, another target or another starting head are refused, but a finished run may grow.
        """
        latest = self.latest()
        head = self.saved_head()
        if latest:
            saved = self._read(latest)
            progress = Progress(**saved["progress"])
            before = saved["settings"]
        elif head:
            before = read_json(self.path / "run.json")
            progress = self._progress_from_log(before)
        else:
            return Progress()

        old = _limits(before)
        new = _limits(settings)
        grown = all(old[key] is None or new[key] is None or new[key] >= old[key] for key in LIMITS)
        free = (*FREE, *LIMITS) if progress.finished and grown else FREE
        before["train"] = {key: value for key, value in before["train"].items() if key not in free}
        before["target"].setdefault("quantize", None)  # older runs are all exact
        if changes := changed_settings(before, settings):
            raise Refusal(f"{self.path} holds a run with other settings ({'; '.join(changes)}); use another out")
        target.check(before if "identity" in before else head or {}, self.path)
        if start and not same_weights(before.get("start", start), start):
            raise Refusal(f"{self.path} began from another head than {settings['checkpoint']} is now; use another out")
        if progress.finished and old != new and not latest:
            raise self._no_state("cannot be extended")
        progress.finished &= old == new

        # The head on disk counts. After a kill it can be newer than the checkpoint, and it may have been deleted.
        progress.best = head["heldout"]["acceptance_length"] if head else None
        return progress

    def recipe(self, train: TrainConfig, arch: Architecture, warm: bool, losses: Mapping[str, Loss]) -> Recipe:
        """A run keeps the recipe that it began with, whatever a later release's defaults are."""
        latest = self.latest()
        if latest is None:
            return resolve_recipe(train, arch, warm, losses)
        saved = self._read(latest)
        if saved["format_version"] > 1:
            return Recipe(**saved["recipe"])
        # Version 1 did not record it. Its default rate had no scale, and every unroll that is 2 today was 3.
        rate = train.learning_rate or min(3e-3, 1 / arch.hidden_size)
        recipe = resolve_recipe(replace(train, learning_rate=rate), arch)
        if recipe.unroll == 2 and not (train.unroll or train.step_weights):
            return resolve_recipe(replace(train, learning_rate=rate, unroll=3), arch)
        return recipe

    def begin(self, settings: dict[str, Any], progress: Progress) -> None:
        write_json(self.path / "run.json", settings)
        # A killed run has logged steps past its checkpoint, which are about to be taken again.
        taken = [line for line in read_log(self.log) if line["step"] <= progress.step] if progress.step else []
        write_lines(self.log, taken)

    def save(
        self, accelerator: Accelerator, progress: Progress, settings: dict[str, Any], recipe: Recipe, ranks: Ranks
    ) -> None:
        """A checkpoint gets its number only when it is complete, and loses it before it is deleted."""
        scratch = self._states / ".checkpoint.partial"
        if ranks.main:
            shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
        ranks.wait()
        try:
            with writing(self._states):
                accelerator.save_state(str(scratch))
            ranks.wait()
            if ranks.main:
                record = {"format_version": VERSION, "progress": asdict(progress), "settings": settings}
                write_json(scratch / "progress.json", record | {"recipe": asdict(recipe)})
                self._replace_checkpoints(scratch)
        except OSError:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        ranks.wait()

    def _replace_checkpoints(self, scratch: Path) -> None:
        older = checkpoints(self.path)
        folders = (self._states / f"{number:06}" for number in count(int(older[-1].name) + 1 if older else 0))
        scratch.rename(next(folder for folder in folders if not folder.exists()))
        for folder in older:
            shutil.rmtree(folder.rename(scratch))

    def _progress_from_log(self, settings: dict[str, Any]) -> Progress:
        """Of a run with a head but no checkpoint: it has finished, or was killed early and starts again."""
        if not self.log.exists():
            raise self._no_state(f"has no {self.log.name} to show whether it finished")
        if not (lines := read_log(self.log)):
            return Progress()
        last = lines[-1]
        progress = Progress(last["step"], last["tokens"], last["epochs"], last["seconds"], finished=True)
        progress.acceptance = last.get("heldout_acceptance_length")
        return progress if progress.at_limit(TrainConfig(**_limits(settings))) else Progress()

    def _no_state(self, consequence: str) -> Refusal:
        return Refusal(
            f"the run in {self.path} has lost its state/ and {consequence}; "
            f"to train its head further, give checkpoint={self.head} and another out"
        )

    def _read(self, state: Path) -> dict[str, Any]:
        saved = read_json(state / "progress.json")
        if saved.get("format_version") != 1:
            check_version(saved.get("format_version"), VERSION, state)
        return saved


def _limits(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings["train"][key] for key in LIMITS}
