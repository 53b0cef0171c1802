"""The training loop."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from eagle.config import TrainConfig
from eagle.console import progress as progress_bar
from eagle.decoding.sampling import derive_seed
from eagle.heads import save_head
from eagle.ranks import Ranks
from eagle.training.batches import Loader, epochs
from eagle.training.heldout import heldout_acceptance
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser
from eagle.training.recipe import DEFAULT_EPOCHS
from eagle.training.state import Progress, RunFolder

log = logging.getLogger(__name__)

MOST_SKIPS = 20  # non-finite steps in a row


def share_done(progress: Progress, train: TrainConfig) -> float:
    """How far the run is towards the nearest of its limits."""
    pairs = ((progress.step, train.max_steps), (progress.seconds / 60, train.minutes), (progress.epochs, train.epochs))
    return max((done / limit for done, limit in pairs if limit), default=progress.epochs / DEFAULT_EPOCHS)


def schedule(progress: Progress, train: TrainConfig) -> float:
    """The learning rate's factor: a linear rise, then a linear fall to zero at the run's end."""
    share = share_done(progress, train)
    rise = max(share, share_done(Progress(step=progress.step + 1), train), 1e-3) / max(train.warmup, 1e-9)
    return min(rise, max(0, 1 - share) / (1 - train.warmup), 1.0)


def unroll_now(progress: Progress, train: TrainConfig, unroll: int) -> int:
    """From `train.unroll_start` up, each length gets an equal share of the run."""
    start = train.unroll_start or unroll
    return min(unroll, start + int(share_done(progress, train) * (unroll - start + 1)))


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

    def run(self) -> None:
        train, progress, ranks = self.train, self.progress, self.ranks
        per_step = train.accumulation * ranks.replicas
        stream = epochs(self.loader.store.train.lengths, train.batch_tokens, self.settings["seed"])
        stream = islice(stream, progress.step * per_step, None)
        saved, skips = progress.seconds, 0
        evaluated = int(share_done(progress, train) * train.evaluations)
        with progress_bar("Training", ranks.main) as report, _stop_requests() as requests:
            while not progress.finished:
                record, stop = self._step(list(islice(stream, per_step)), requests)
                skips = skips + 1 if record["loss"] is None else 0
                if skips >= MOST_SKIPS:
                    raise ValueError(f"{skips} steps in a row were not finite; try a lower train.learning_rate")
                share = share_done(progress, train)
                progress.finished = share >= 1 - 1e-9
                if progress.finished or int(share * train.evaluations) > evaluated:
                    evaluated = int(share * train.evaluations)
                    record["heldout_acceptance_length"] = self._evaluate()
                self._log(record)
                report(1 if progress.finished else share, self._summary())
                if progress.finished or stop or progress.seconds - saved >= train.save_minutes * 60:
                    self.folder.save(self.optimiser.accelerator, progress, self.settings, self.objective.recipe, ranks)
                    saved = progress.seconds
                if stop and not progress.finished:
                    raise KeyboardInterrupt(f"Stopped and saved at step {progress.step}; the same command continues.")

    def _step(self, indices: list[list[int]], requests: list[int]) -> tuple[dict[str, Any], bool]:
        """One step on these batches, of which each replica takes its share. Also says whether to stop."""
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
        if acceptance is None or acceptance >= (progress.best or 0):
            progress.best = acceptance
            if self.ranks.main:
                heldout = {"acceptance_length": acceptance, "depth": self.train.eval_depth}
                recipe = asdict(self.objective.recipe) | {"steps": progress.step, "tokens": progress.tokens}
                save_head(head, self.objective.target, self.folder.head, recipe=recipe, heldout=heldout)
        progress.seconds += self.ranks.total([(time.monotonic() - start) / self.ranks.count])[0]
        return acceptance

    def _log(self, record: dict[str, Any]) -> None:
        if self.ranks.main:
            with self.folder.log.open("a") as file:
                file.write(json.dumps(record) + "\n")
        values = {key: value for key, value in record.items() if value is not None}
        self.optimiser.accelerator.log(values, step=values.pop("step"))

    def _summary(self) -> str:
        loss, acceptance = ("-" if x is None else f"{x:.3f}" for x in (self.progress.loss, self.progress.acceptance))
        return f"step {self.progress.step}  loss {loss}  held-out acceptance {acceptance}"


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, so that the step can end and be saved. A second Ctrl-C stops at once."""
    requests: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in requests:
            raise KeyboardInterrupt
        requests.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
