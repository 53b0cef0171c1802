"""The commands that make a head and hand it on."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from eagle.commands.base import Command
from eagle.config import DataConfig, HeadConfig, TrackerConfig, TrainConfig
from eagle.errors import UserError

if TYPE_CHECKING:
    from eagle.training.job import TrainingJob

log = logging.getLogger(__name__)


@dataclass
class TrainCommand(Command):
    """Distil a head. Leaves head/, resumable state and logs."""

    checkpoint: str | None = None
    head: HeadConfig = field(default_factory=HeadConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)

    def run(self) -> None:
        from eagle.target import LazyTarget
        from eagle.training.run import run_job

        job = self.job()
        result = run_job(self.out, job, LazyTarget(job.target))
        if result.progress.best:
            log.info("Held-out acceptance length %.2f with a chain of %d", result.progress.best, self.train.eval_depth)
        log.info("The head is in %s", result.head)

    def job(self) -> "TrainingJob":
        from eagle.training.job import TrainingJob

        sections = (self.target, self.head, self.data, self.train, self.tracker)
        return TrainingJob(*sections, self.checkpoint, self.seed, owns_process=True)


@dataclass
class ExportCommand(Command):
    """Write a head for format=vllm, sglang, speculators or original, with a model card."""

    checkpoint: str | None = None
    format: str = "vllm"
    metrics: str | None = None  # an evaluation's metrics.json, for the card

    def run(self) -> None:
        if not self.checkpoint:
            raise UserError("export needs a head: give checkpoint=DIR")
        from eagle.checkpoints.export import export

        export(self.checkpoint, self.format, self.out, self.target, self.metrics)
        log.info("Wrote %s; its README.md says how to serve it", self.out)
