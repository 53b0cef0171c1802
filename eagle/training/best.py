"""Keeps the head with the best held-out acceptance length in the run's folder."""

import logging
import time
from dataclasses import asdict
from typing import Any

from eagle.checkpoints import save_head
from eagle.config import TrainConfig
from eagle.ranks import Ranks
from eagle.training.batches import Loader
from eagle.training.heldout import heldout_acceptance
from eagle.training.objective import Objective
from eagle.training.state import Progress, RunFolder

log = logging.getLogger(__name__)


class BestHead:
    """`started_from` is what the saved head records of the head that the run started from, if there was one."""

    def __init__(
        self,
        objective: Objective,
        loader: Loader,
        folder: RunFolder,
        train: TrainConfig,
        ranks: Ranks,
        started_from: dict[str, Any] | None,
    ) -> None:
        self.objective = objective
        self.loader = loader
        self.folder = folder
        self.train = train
        self.ranks = ranks
        self.started_from = started_from
        self.depth = min(train.eval_depth, objective.head.arch.max_depth or train.eval_depth)
        saved = folder.saved_head()
        self.saved_step: int | None = saved["recipe"]["steps"] if saved else None

    def evaluate(self, progress: Progress) -> float | None:
        """Measure held-out acceptance, and save the head if it is the best so far."""
        start = time.monotonic()
        acceptance = heldout_acceptance(self.objective, self.loader, self.depth, self.train.batch_tokens)
        progress.acceptance = acceptance
        if self._is_best(acceptance, progress):
            progress.best = acceptance
            self.saved_step = progress.step
            if self.ranks.main:
                self._save(progress)
        progress.seconds += self.ranks.mean(time.monotonic() - start)
        return acceptance

    def _is_best(self, acceptance: float | None, progress: Progress) -> bool:
        """A tie goes to the head that has trained longer, but the starting head has to be beaten."""
        if acceptance is None or progress.best is None or self.saved_step is None:
            return True
        return acceptance > progress.best or (acceptance == progress.best and 0 < self.saved_step <= progress.step)

    def _save(self, progress: Progress) -> None:
        save_head(
            self.objective.head,
            self.objective.target,
            self.folder.head,
            recipe=asdict(self.objective.recipe) | {"steps": progress.step, "tokens": progress.tokens},
            heldout={"acceptance_length": progress.best, "depth": self.depth},
            started_from=self.started_from,
        )
