"""The commands that train and evaluate in one go, and the report on their results."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from eagle.commands.base import Command
from eagle.commands.evaluation import EvalCommand
from eagle.commands.training import TrainCommand

log = logging.getLogger(__name__)

MINUTES_TO_LOAD_AND_DECODE = 1.75


@dataclass
class DemoCommand(TrainCommand, EvalCommand):
    """The whole job on a small model: write data, train a head, decode with it."""

    writing: float = 1.0  # minutes of writing data to each of training, unless data.minutes is set

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train.minutes and not (self.data.minutes or self.data.path or self.data.mix):
            self.data = replace(self.data, minutes=self.train.minutes * self.writing)

    def run(self) -> None:
        from eagle.checkpoints import Checkpoint
        from eagle.engine import Engine
        from eagle.evaluation.prompts import Prompts
        from eagle.outputs import EVALUATION
        from eagle.ranks import join_ranks
        from eagle.target import LazyTarget
        from eagle.training.run import run_job

        prompts = Prompts.read(self.prompts)
        job = self.job()
        out = Path(self.out)
        target = LazyTarget(job.target, before_loading=self._announce)  # so that a refusal is the only line
        with join_ranks().claim(out, EVALUATION):
            head_folder = run_job(out, job, target).head
            engine = Engine(target.load(), Checkpoint(head_folder).load(target.load()), self.decode)
            self.measure(prompts, engine, head_folder, out)

    def _announce(self) -> None:
        if (Path(self.out) / "run.json").exists():
            log.info("Reusing what is already in %s. Decoding takes about a minute.", self.out)
        elif self.train.minutes and self.data.minutes:
            log.info(
                "This takes up to about %.0f minutes: %g for the target to write data, %g to train, the rest to "
                "load and decode.",
                self.data.minutes + self.train.minutes + MINUTES_TO_LOAD_AND_DECODE,
                self.data.minutes,
                self.train.minutes,
            )
        else:
            log.info("How long this takes depends on your data and limits; each phase shows its time left.")


@dataclass
class SweepCommand(TrainCommand, EvalCommand):
    """Train and evaluate each point of experiment=NAME or of key=a,b,c. They share data, and a rerun continues."""

    evaluate: bool = True  # false: only train, as under a parallel launcher, which would spoil the timings

    def run(self) -> None:
        from eagle.evaluation.prompts import Prompts
        from eagle.studies.sweep import run_point

        prompts = Prompts.read(self.prompts)
        measure = partial(self.measure, prompts) if self.evaluate else None
        run_point(Path(self.out), self.job(), prompts, self.decode, self.settings(), measure)


@dataclass
class ReportCommand(Command):
    """Tables and plots from every run under runs=DIR."""

    runs: str = "runs"
    x: str | None = None  # the setting or result along the plots; None: the swept number

    def run(self) -> None:
        from eagle.studies.report import report

        files = report(self.runs, self.out, self.x)
        log.info("The report is in %s", files[0])
