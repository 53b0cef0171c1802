"""The training loop."""

import json
import logging
import time
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from eagle.config import TrainConfig
from eagle.console import progress as progress_bar
from eagle.decoding.sampling import derive_seed
from eagle.files import writing
from eagle.heads import save_head
from eagle.ranks import Ranks
from eagle.training.batches import Loader, epochs
from eagle.training.heldout import heldout_acceptance
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser
from eagle.training.signals import HeldSignals
from eagle.training.state import Progress, RunFolder

log = logging.getLogger(__name__)

MOST_SKIPS = 20  # non-finite steps in a row


def schedule(progress: Progress, train: TrainConfig) -> float:
    """The learning rate's factor: a linear rise, then a linear fall to zero at the run's end."""
    share = progress.share_done(train)
    rise = max(share, Progress(step=progress.step + 1).share_done(train), 1e-3) / max(train.warmup, 1e-9)
    return min(rise, max(0, 1 - share) / (1 - train.warmup), 1.0)


def unroll_now(progress: Progress, train: TrainConfig, unroll: int) -> int:
    """From `train.unroll_start` up, each length gets an equal share of the run."""
    start = train.unroll_start or unroll
    return min(unroll, start + int(progress.share_done(train) * (unroll - start + 1)))


@dataclass
class Trainer:
    objective: Objective
    optimiser: Optimiser
    loader: Loader
    folder: RunFolder
    train: TrainConfig
    progress: Progress
    settings: dict[str, Any]
    ranks: Ranks
    start: dict[str, Any] | None  # what the saved head records of the head that the run started from

    def run(self) -> None:
        train, progress, ranks = self.train, self.progress, self.ranks
        saved_head = self.folder.saved_head()
        self._best_step: int = saved_head["recipe"]["steps"] if saved_head else -1
        if self.start and not progress.step:
            self._measure_start()
        head, lengths = self.objective.head, self.loader.store.train.lengths
        head.trained_length = max(head.trained_length or 0, int(lengths.max()))
        if progress.finished:
            log.warning(
                "%s was missing, and is rebuilt from the last step, which may not be the best", self.folder.head
            )
            self._evaluate()

        per_step = train.accumulation * ranks.replicas
        stream = islice(epochs(lengths, train.batch_tokens, self.settings["seed"]), progress.step * per_step, None)
        saved, skips = progress.seconds, 0
        evaluated = int(progress.share_done(train) * train.evaluations)
        with progress_bar("Training", ranks.main) as report, HeldSignals() as signals:
            while not progress.finished:
                record, signalled = self._step(list(islice(stream, per_step)), signals.pending)
                skips = skips + 1 if record["loss"] is None else 0
                if skips >= MOST_SKIPS:
                    raise ValueError(f"{skips} steps in a row were not finite; try a lower train.learning_rate")
                share = progress.share_done(train)
                progress.finished = progress.at_limit(train)
                if progress.finished or int(share * train.evaluations) > evaluated:
                    evaluated = int(share * train.evaluations)
                    record["heldout_acceptance_length"] = self._evaluate()
                self._log(record)
                report(1 if progress.finished else share, self._summary())
                if progress.finished or signalled or progress.seconds - saved >= train.save_minutes * 60:
                    self.folder.save(self.optimiser.accelerator, progress, self.settings, self.objective.recipe, ranks)
                    saved = progress.seconds
                if signalled and not progress.finished and ranks.total([signals.deliver()])[0]:
                    raise KeyboardInterrupt(f"Stopped and saved at step {progress.step}; the same command continues.")
            signals.deliver()  # a launcher must hear of one that came during the last step, too
        if self._best_step == 0:
            log.info("Training did not beat the head that it started from, so that one is kept")

    def _measure_start(self) -> None:
        """The starting head is saved as step 0's, and stays unless training beats it."""
        acceptance = self._evaluate()
        if acceptance is None:
            log.warning("Nothing is held out, so the trained head cannot be compared with the one that it starts from")
        record = {"step": 0, "loss": None, "learning_rate": 0.0, "tokens": 0, "epochs": 0.0, "seconds": 0.0}
        self._log(record | {"heldout_acceptance_length": acceptance})

    def _step(self, indices: list[list[int]], requests: list[int]) -> tuple[dict[str, Any], bool]:
        """One step on these batches, of which each replica takes its share. Also says whether a signal came."""
        progress, ranks, split, start = self.progress, self.ranks, self.loader.store.train, time.monotonic()
        mine = range(ranks.replica, len(indices), ranks.replicas)
        batches = [self.loader.load(split, indices[number]) for number in mine]
        seeds = [derive_seed(self.settings["seed"], progress.step, number) for number in mine]
        (tokens,) = ranks.total([sum(len(batch.labelled) for batch in batches)])
        self.objective.steps = unroll_now(progress, self.train, self.objective.recipe.unroll)
        rate = self.objective.recipe.learning_rate * schedule(progress, self.train)
        loss, moved = self.optimiser.step(batches, seeds, 1 / max(tokens, 1), rate)
        loss, stop, seconds = ranks.total([loss, len(requests), (time.monotonic() - start) / ranks.count])

        tokens = int(tokens) * ranks.replicas // ranks.count
        progress.step += 1
        progress.tokens += tokens
        progress.epochs += sum(map(len, indices)) / len(split)
        progress.seconds += seconds
        progress.skipped += not moved
        if moved:
            progress.loss = loss if progress.loss is None else 0.95 * progress.loss + 0.05 * loss
        else:
            log.warning("Step %d had a non-finite gradient and was skipped", progress.step)
        record = {"step": progress.step, "loss": loss if moved else None, "learning_rate": rate}
        return record | {"tokens": progress.tokens, "epochs": progress.epochs, "seconds": progress.seconds}, stop > 0

    def _evaluate(self) -> float | None:
        """Measure held-out acceptance, and keep the head if it is the best so far."""
        progress, head, start = self.progress, self.objective.head, time.monotonic()
        acceptance = heldout_acceptance(self.objective, self.loader, self.train.eval_depth, self.train.batch_tokens)
        progress.acceptance = acceptance
        if self._is_best(acceptance):
            progress.best, self._best_step = acceptance, progress.step
            if self.ranks.main:
                notes = {
                    "recipe": asdict(self.objective.recipe) | {"steps": progress.step, "tokens": progress.tokens},
                    "heldout": {"acceptance_length": acceptance, "depth": self.train.eval_depth},
                    "started_from": self.start,
                }
                save_head(head, self.objective.target, self.folder.head, **notes)
        progress.seconds += self.ranks.total([(time.monotonic() - start) / self.ranks.count])[0]
        return acceptance

    def _is_best(self, acceptance: float | None) -> bool:
        """A tie goes to the head that has trained longer, but the starting head has to be beaten."""
        best = self.progress.best
        if acceptance is None or best is None:
            return True
        return acceptance > best or (acceptance == best and 0 < self._best_step <= self.progress.step)

    def _log(self, record: dict[str, Any]) -> None:
        if self.ranks.main:
            with writing(self.folder.log), self.folder.log.open("a") as file:
                file.write(json.dumps(record) + "\n")
        values = {key: value for key, value in record.items() if value is not None}
        self.optimiser.accelerator.log(values, step=values.pop("step"))

    def _summary(self) -> str:
        loss, acceptance = ("-" if x is None else f"{x:.3f}" for x in (self.progress.loss, self.progress.acceptance))
        return f"step {self.progress.step}  loss {loss}  held-out acceptance {acceptance}"
