"""The commands: each is its settings and a `run`. Imports wait inside `run`, so that --help is quick."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from eagle.config import DataConfig, DecodeConfig, HeadConfig, PromptsConfig, TargetConfig, TrackerConfig, TrainConfig

if TYPE_CHECKING:
    from eagle.decoding import Engine
    from eagle.evaluation.prompts import Prompts
    from eagle.training.run import Result

log = logging.getLogger(__name__)

DEMO_WRITING = 2.75  # minutes of writing data to each of training: in so short a run, data is what a head lacks


@dataclass
class Command:
    out: str = ""
    seed: int = 0
    target: TargetConfig = field(default_factory=TargetConfig)

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise ValueError(f"seed={self.seed} must be at least 0")

    def run(self) -> None:
        raise NotImplementedError


@dataclass
class Train(Command):
    """Distil a head. Leaves head/, resumable state and logs."""

    checkpoint: str | None = None
    head: HeadConfig = field(default_factory=HeadConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)

    def run(self) -> None:
        result = self.distil()
        if result.progress.best:
            log.info("Held-out acceptance length %.2f with a chain of %d", result.progress.best, self.train.eval_depth)
        log.info("The head is in %s", result.head)

    def distil(self) -> "Result":
        from eagle.training.run import train

        return train(self.out, self.target, self.head, self.data, self.train, self.tracker, self.checkpoint, self.seed)


@dataclass
class Compare:
    plain: bool = True
    transformers: bool = False


@dataclass
class Eval(Command):
    """Decode prompts with and without a head. Leaves metrics.json and generations.jsonl."""

    checkpoint: str | None = None
    prompts: PromptsConfig = field(default_factory=PromptsConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    compare: Compare = field(default_factory=Compare)

    def run(self) -> None:
        if not (self.checkpoint or self.decode.lookup or self.decode.mode == "plain"):
            raise ValueError("eval needs a head: give checkpoint=DIR, such as the head/ that demo or train leaves")
        from eagle.decoding import Engine
        from eagle.evaluation.prompts import Prompts

        prompts = Prompts.read(self.prompts)
        self.measure(Engine.from_pretrained(self.checkpoint, self.target, self.decode), prompts)

    def measure(self, engine: "Engine", prompts: "Prompts") -> None:
        from eagle.evaluation.compare import evaluate
        from eagle.evaluation.table import show
        from eagle.ranks import Ranks

        out = self.out if Ranks().main else None
        metrics = evaluate(engine, prompts, out, self.seed, self.compare.plain, self.compare.transformers)
        if out:
            show(metrics)
            log.info("The figures are in %s", Path(out) / "metrics.json")


@dataclass
class Demo(Train, Eval):
    """The whole job on a small model: write data, train a head, decode with it."""

    def run(self) -> None:
        if self.train.minutes and not (self.data.minutes or self.data.path or self.data.mix):
            self.data.minutes = self.train.minutes * DEMO_WRITING
        from eagle.decoding import Engine
        from eagle.evaluation.prompts import Prompts
        from eagle.heads import Checkpoint
        from eagle.target import read_config
        from eagle.training.job import Job

        prompts = Prompts.read(self.prompts)
        job = Job(self.target, self.head, self.data, self.train, self.tracker, self.checkpoint, self.seed)
        job.check(read_config(job.target))
        self.announce()
        result = self.distil()
        if result.target:
            engine = Engine(result.target, Checkpoint(result.head).load(result.target), self.decode)
        else:
            engine = Engine.from_pretrained(result.head, self.target, self.decode)
        self.measure(engine, prompts)

    def announce(self) -> None:
        if (Path(self.out) / "run.json").exists():
            log.info("Reusing what is already in %s. Decoding takes about a minute.", self.out)
        elif self.train.minutes and self.data.minutes:
            log.info(
                "This takes up to about %.0f minutes: %g for the target to write data, %g to train, the rest to "
                "load and decode.",
                self.data.minutes + self.train.minutes + 1.75,
                self.data.minutes,
                self.train.minutes,
            )
        else:
            log.info("How long this takes depends on your data and limits; each phase shows its time left.")


@dataclass
class Capture(Command):
    """Store the target's answers and features, for training with data.path=OUT."""

    data: DataConfig = field(default_factory=DataConfig)
    taps: list[int] | None = None  # None: those of a default EAGLE-3 head

    def run(self) -> None:
        from eagle.data.capture import capture
        from eagle.data.mixing import check_sources
        from eagle.heads.architecture import check_taps, default_taps
        from eagle.ranks import Ranks
        from eagle.target import load_target, read_config

        check_sources(self.data)
        layers = read_config(self.target).get_text_config().num_hidden_layers
        taps = default_taps(layers) if self.taps is None else tuple(self.taps)
        if taps:
            check_taps(taps, layers)
        Ranks()  # under a launcher, this picks the process's own GPU
        store = capture(load_target(self.target), self.data, [*taps, layers], self.out, self.seed)
        log.info("%s holds %d samples of %d tokens", store.folder, len(store.train), store.train.lengths.sum())


@dataclass
class Preview(Command):
    """Print the first training samples, with the supervised text in colour."""

    data: DataConfig = field(default_factory=DataConfig)
    rows: int = 3

    def run(self) -> None:
        from eagle.data.preview import preview

        preview(self.target, self.data, self.rows, self.seed)


@dataclass
class Export(Command):
    """Write a head for format=vllm, sglang, speculators or original, with a model card."""

    checkpoint: str | None = None
    format: str = "vllm"
    metrics: str | None = None  # an evaluation's metrics.json, for the card

    def run(self) -> None:
        if not self.checkpoint:
            raise ValueError("export needs a head: give checkpoint=DIR")
        from eagle.heads.export import export

        export(self.checkpoint, self.format, self.out, self.target, self.metrics)
        log.info("Wrote %s; its README.md says how to serve it", self.out)


COMMANDS: dict[str, type[Command]] = {
    "demo": Demo,
    "train": Train,
    "eval": Eval,
    "capture": Capture,
    "preview": Preview,
    "export": Export,
}
