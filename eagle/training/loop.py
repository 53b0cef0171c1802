"""The training loop."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from eagle.console import progress as progress_bar
from eagle.decoding.seeds import derive_seed
from eagle.errors import UserError
from eagle.files import writing
from eagle.methods import PackedBatch
from eagle.methods.vocabulary import frequent_tokens
from eagle.ranks import Ranks
from eagle.training.batches import Loader, epochs
from eagle.training.best import BestHead
from eagle.training.callbacks import TrainingStep
from eagle.training.job import TrainingJob
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser
from eagle.training.schedule import learning_rate_factor, unroll_steps
from eagle.training.signals import HeldSignals
from eagle.training.state import Progress, RunFolder

log = logging.getLogger(__name__)

MOST_SKIPS = 20  # non-finite steps in a row
LOSS_MEMORY = 0.95  # of the running average


@dataclass
class Trainer:
    job: TrainingJob
    objective: Objective
    optimiser: Optimiser
    loader: Loader
    best: BestHead
    folder: RunFolder
    progress: Progress
    settings: dict[str, Any]  # as each checkpoint records them
    ranks: Ranks
    _skips_in_a_row: int = 0

    def run(self) -> None:
        """Train until a limit, a callback or a signal ends the run."""
        train = self.job.train
        progress = self.progress
        self._begin()
        steps = self._remaining_batches()
        own_indices = (indices for step in self._remaining_batches() for indices in step[self._own_batches()])
        batches = self.loader.stream(self.loader.store.train, own_indices)
        saved_at = progress.seconds
        with (
            progress_bar("Training", self.ranks.main) as report,
            HeldSignals(self.job.owns_process) as signals,
            closing(batches),
        ):
            evaluations_done = self._evaluations_due()
            while not progress.finished:
                record = self._step(next(steps), batches)
                progress.finished = progress.at_limit(train)
                if progress.finished or self._evaluations_due() > evaluations_done:
                    evaluations_done = self._evaluations_due()
                    record["heldout_acceptance_length"] = self.best.evaluate(progress)
                stop_requested, signalled = self.ranks.any([self._call_back(record), bool(signals.pending)])
                if stop_requested and "heldout_acceptance_length" not in record:
                    record["heldout_acceptance_length"] = self.best.evaluate(progress)
                self._log(record)
                report(1 if progress.finished else progress.share_done(train), self._summary())

                save_is_due = progress.seconds - saved_at >= train.save_minutes * 60
                if progress.finished or stop_requested or signalled or save_is_due:
                    self._save_checkpoint()
                    saved_at = progress.seconds
                if signalled and not progress.finished and self.ranks.any([signals.deliver()])[0]:
                    raise KeyboardInterrupt(f"Stopped and saved at step {progress.step}; the same command continues.")
                if stop_requested:
                    break
            signals.deliver()  # a launcher must hear of one that came during the last step, too
        if self.best.saved_step == 0:
            log.info("Training did not beat the head that it started from, so that one is kept")

    def _step(self, batch_indices: list[list[int]], loaded: Iterator[PackedBatch]) -> dict[str, Any]:
        """One optimiser step on these batches, of which each replica takes its share. Returns its line of the log."""
        progress = self.progress
        ranks = self.ranks
        recipe = self.objective.recipe
        split = self.loader.store.train
        start = time.monotonic()

        own = range(len(batch_indices))[self._own_batches()]
        batches = list(islice(loaded, len(own)))
        seeds = [derive_seed(self.job.seed, progress.step, number) for number in own]
        (tokens_on_all_ranks,) = ranks.total([sum(len(batch.labelled) for batch in batches)])
        self.objective.steps = unroll_steps(progress, self.job.train, recipe.unroll)
        rate = recipe.learning_rate * learning_rate_factor(progress, self.job.train)
        own_loss, moved = self.optimiser.step(batches, seeds, 1 / max(tokens_on_all_ranks, 1), rate)
        loss, seconds = ranks.total([own_loss, (time.monotonic() - start) / ranks.count])

        progress.step += 1
        progress.tokens += int(tokens_on_all_ranks) * ranks.replicas // ranks.count
        progress.epochs += sum(len(indices) for indices in batch_indices) / len(split)
        progress.seconds += seconds
        self._note_loss(loss if moved else None)
        return self._record(loss if moved else None, rate)

    def _own_batches(self) -> slice:
        """This replica's share of a step's batches."""
        return slice(self.ranks.replica, None, self.ranks.replicas)

    def _begin(self) -> None:
        if self.job.start and not self.progress.step:
            # The starting head is saved as step 0's, and stays unless training beats it.
            record = self._record(loss=None, rate=0.0)
            record["heldout_acceptance_length"] = self.best.evaluate(self.progress)
            if self.progress.acceptance is None:
                log.warning(
                    "Nothing is held out, so the trained head cannot be compared with the one that it starts from"
                )
            self._log(record)
        head = self.objective.head
        split = self.loader.store.train
        head.trained_length = max(head.trained_length or 0, int(split.lengths.max()))
        if head.arch.draft_vocab_size == head.arch.vocab_size:
            token_counts = split.token_counts(head.arch.vocab_size)
            head.frequent_tokens = frequent_tokens(self.loader.target, token_counts, head.frequent_tokens)
        if self.progress.finished:
            log.warning(
                "%s was missing, and is rebuilt from the last step, which may not be the best", self.folder.head
            )
            self.best.evaluate(self.progress)

    def _remaining_batches(self) -> Iterator[list[list[int]]]:
        """For each step that is still to come, the sample indices of its batches on all replicas."""
        train = self.job.train
        per_step = train.accumulation * self.ranks.replicas
        stream = epochs(self.loader.store.train.lengths, train.batch_tokens, self.job.seed)
        stream = islice(stream, self.progress.step * per_step, None)
        while True:
            yield list(islice(stream, per_step))

    def _evaluations_due(self) -> int:
        return int(self.progress.share_done(self.job.train) * self.job.train.evaluations)

    def _note_loss(self, loss: float | None) -> None:
        """None stands for a step that was dropped."""
        progress = self.progress
        if loss is not None:
            self._skips_in_a_row = 0
            progress.loss = loss if progress.loss is None else LOSS_MEMORY * progress.loss + (1 - LOSS_MEMORY) * loss
            return
        log.warning("Step %d had a non-finite gradient and was skipped", progress.step)
        progress.skipped += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS:
            raise UserError(f"{MOST_SKIPS} steps in a row were not finite; try a lower train.learning_rate")

    def _record(self, loss: float | None, rate: float) -> dict[str, Any]:
        progress = self.progress
        counts = {"tokens": progress.tokens, "epochs": progress.epochs, "seconds": progress.seconds}
        return {"step": progress.step, "loss": loss, "learning_rate": rate, **counts}

    def _call_back(self, record: dict[str, Any]) -> bool:
        """Returns whether a callback has asked to stop."""
        step = TrainingStep(record, self.objective.head, self.progress)
        for callback in self.job.callbacks:
            callback(step)
        return step.stop_requested

    def _save_checkpoint(self) -> None:
        self.folder.save(self.optimiser.accelerator, self.progress, self.settings, self.objective.recipe, self.ranks)

    def _log(self, record: dict[str, Any]) -> None:
        if self.ranks.main:
            with writing(self.folder.log), self.folder.log.open("a") as file:
                file.write(json.dumps(record, default=float) + "\n")  # a callback may add a tensor's value
        values = {key: value for key, value in record.items() if value is not None and key != "step"}
        self.optimiser.accelerator.log(values, step=record["step"])

    def _summary(self) -> str:
        def shown(value: float | None) -> str:
            return "-" if value is None else f"{value:.3f}"

        progress = self.progress
        return f"step {progress.step}  loss {shown(progress.loss)}  held-out acceptance {shown(progress.acceptance)}"
