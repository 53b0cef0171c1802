"""The commands: each is its settings and a `run`. Imports wait inside `run`, so that --help is quick."""

import io
import logging
import os
import select
import signal
import socket
import sys
import threading
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from eagle.config import DataConfig, DecodeConfig, HeadConfig, PromptsConfig, TargetConfig, TrackerConfig, TrainConfig

if TYPE_CHECKING:
    from eagle.decoding import Engine
    from eagle.evaluation.prompts import Prompts
    from eagle.training.job import Job

log = logging.getLogger(__name__)


@dataclass
class Command:
    writes: ClassVar[bool] = True  # into `out`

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
        from eagle.target import LazyTarget
        from eagle.training.run import run_job

        job = self.job()
        result = run_job(self.out, job, LazyTarget(job.target))
        if result.progress.best:
            log.info("Held-out acceptance length %.2f with a chain of %d", result.progress.best, self.train.eval_depth)
        log.info("The head is in %s", result.head)

    def job(self) -> "Job":
        from eagle.training.job import Job

        return Job(self.target, self.head, self.data, self.train, self.tracker, self.checkpoint, self.seed)


@dataclass
class Compare:
    plain: bool = True
    transformers: bool = False


@dataclass
class Decoding(Command):
    checkpoint: str | None = None
    decode: DecodeConfig = field(default_factory=DecodeConfig)

    def check_head(self, needed: bool) -> None:
        if needed and not (self.checkpoint or self.decode.lookup or self.decode.mode == "plain"):
            name = type(self).__name__.lower()
            raise ValueError(f"{name} needs a head: give checkpoint=DIR, such as the head/ that demo or train leaves")

    def engine(self) -> "Engine":
        from eagle.decoding import Engine

        return Engine.from_pretrained(self.checkpoint, self.target, self.decode)


@dataclass
class Eval(Decoding):
    """Decode prompts with and without a head. Leaves metrics.json and generations.jsonl."""

    prompts: PromptsConfig = field(default_factory=PromptsConfig)
    compare: Compare = field(default_factory=Compare)

    def run(self) -> None:
        self.check_head(True)
        from eagle.evaluation.prompts import Prompts
        from eagle.outputs import EVALUATION
        from eagle.ranks import Ranks

        prompts, out = Prompts.read(self.prompts), Path(self.out)
        with Ranks().claim(out, EVALUATION):
            self.measure(prompts, self.engine(), Path(self.checkpoint or out).expanduser(), out)

    def measure(self, prompts: "Prompts", engine: "Engine", head: Path, out: Path) -> None:
        from eagle.evaluation.compare import evaluate
        from eagle.evaluation.table import show
        from eagle.ranks import Ranks

        run = next((folder for folder in (head, head.parent) if (folder / "train_log.jsonl").exists()), None)
        notes = {"config": self.settings(), "training": run and os.path.relpath(run.resolve(), out.resolve())}
        main, compare = Ranks().main, self.compare
        metrics = evaluate(
            engine, prompts, out if main else None, self.seed, compare.plain, compare.transformers, notes
        )
        if main:
            show(metrics)
            log.info("The figures are in %s", out / "metrics.json")

    def settings(self) -> dict[str, Any]:
        """Those that can change a result."""
        return {key: value for key, value in asdict(self).items() if key not in ("out", "tracker", "evaluate")}


@dataclass
class Demo(Train, Eval):
    """The whole job on a small model: write data, train a head, decode with it."""

    writing: float = 1.0  # minutes of writing data to each of training, unless data.minutes is set

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train.minutes and not (self.data.minutes or self.data.path or self.data.mix):
            self.data = replace(self.data, minutes=self.train.minutes * self.writing)

    def run(self) -> None:
        from eagle.decoding import Engine
        from eagle.evaluation.prompts import Prompts
        from eagle.heads import Checkpoint
        from eagle.outputs import EVALUATION
        from eagle.ranks import Ranks
        from eagle.target import LazyTarget
        from eagle.training.run import run_job

        prompts, job, out = Prompts.read(self.prompts), self.job(), Path(self.out)
        target = LazyTarget(job.target, before_loading=self.announce)  # so that a refusal is the only line
        with Ranks().claim(out, EVALUATION):
            head = run_job(out, job, target).head
            self.measure(prompts, Engine(target.load(), Checkpoint(head).load(target.load()), self.decode), head, out)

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
class Sweep(Train, Eval):
    """Train and evaluate each point of experiment=NAME or of key=a,b,c. They share data, and a rerun continues."""

    evaluate: bool = True  # false: only train, as under a parallel launcher, which would spoil the timings

    def run(self) -> None:
        from eagle.evaluation.prompts import Prompts
        from eagle.studies.sweep import run_point

        prompts = Prompts.read(self.prompts)
        measure = partial(self.measure, prompts) if self.evaluate else None
        run_point(Path(self.out), self.job(), prompts, self.decode, self.settings(), measure)


@dataclass
class Report(Command):
    """Tables and plots from every run under runs=DIR."""

    runs: str = "runs"
    x: str | None = None  # the setting or result along the plots; None: the swept number

    def run(self) -> None:
        from eagle.studies.report import report

        log.info("The report is in %s", report(self.runs, self.out, self.x)[0])


@dataclass
class Costs(Decoding):
    """Time a round of a head, even an untrained one, and say what acceptance length would pay."""

    writes: ClassVar[bool] = False

    head: HeadConfig = field(default_factory=HeadConfig)
    context: int = 256

    def run(self) -> None:
        from eagle.decoding import Engine
        from eagle.evaluation.cost_model import time_rounds
        from eagle.evaluation.table import show_timing
        from eagle.heads import derive_architecture, new_head
        from eagle.target import load_target, read_config

        if self.checkpoint:
            engine = self.engine()
        else:
            arch, target = derive_architecture(self.head, read_config(self.target)), load_target(self.target)
            engine = Engine(target, new_head(arch, target), self.decode)
        show_timing(time_rounds(engine, self.context), engine)


@dataclass
class Chat(Decoding):
    """Talk to the target, with accepted draft tokens in colour. Or answer one prompt, given or piped."""

    writes: ClassVar[bool] = False

    prompt: str | None = None
    system: str | None = None

    def run(self) -> None:
        self.check_head(not self.target.name)
        from eagle.serving.chat import Conversation

        conversation = Conversation(self.engine(), self.system, self.seed)
        piped = not sys.stdin.isatty()
        if self.prompt is None and not piped:
            conversation.loop()
        else:
            conversation.say("\n\n".join(filter(None, (self.prompt, read_piped() if piped else ""))))


def read_piped() -> str:
    """All of standard input, however long its writer takes. It is read as a text file is, whatever its line ends."""
    if not select.select([sys.stdin], [], [], 1)[0]:
        log.info("Waiting for the piped text to end. Add </dev/null if there is none.")
    return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().strip()


@dataclass
class Serve(Decoding):
    """An OpenAI-compatible HTTP API, with a page that races plain and speculative decoding."""

    writes: ClassVar[bool] = False

    host: str = "127.0.0.1"
    port: int = 8000  # 0: any free one
    queue: int = 64  # prompts that may wait for a place in the batch
    api_key: str | None = None  # None: DRAFTHEAD_API_KEY, if that is set
    model_name: str | None = None  # None: the target's
    allowed_hosts: list[str] = field(default_factory=list)  # more names to answer under, such as a proxy's
    drain_seconds: float = 25.0  # for requests to finish after SIGTERM; Kubernetes and Slurm kill after 30

    def run(self) -> None:
        self.check_head(not self.target.name)
        key = os.environ.get("DRAFTHEAD_API_KEY") if self.api_key is None else self.api_key
        for broken, message in (
            (key is not None and not key.strip(), "the API key is empty; leave it out to serve without one"),
            (not 0 <= self.port < 2**16, f"port={self.port} must be from 0 to 65535"),
            (not self.host, "host is empty; 0.0.0.0 listens everywhere"),
            (self.queue < 0, f"queue={self.queue} must be at least 0"),
            (not self.drain_seconds >= 0, f"drain_seconds={self.drain_seconds} must be at least 0"),
            (self.target.tensor_parallel > 1, "serve runs in one process; spread the target with target.device_map"),
        ):
            if broken:
                raise ValueError(message)
        for name in self.allowed_hosts:
            if not name or ":" in name or "/" in name:
                raise ValueError(
                    f"allowed_hosts has {name!r}; give a name with no scheme or port, as in llm.example.com"
                )
        six = ":" in self.host
        family = socket.AF_INET6 if six else socket.AF_INET
        with socket.create_server((self.host, self.port), family=family) as listener:
            from eagle.serving.server import serve

            engine = self.engine()
            engine.generate([0], max_new_tokens=4)  # so that no request waits for `auto` to time the machine
            if not key and self.host not in ("127.0.0.1", "::1", "localhost"):
                log.warning("Anyone who can reach this machine can use the server; DRAFTHEAD_API_KEY guards it")
            stop, abort = self._events_for_sigterm()
            log.info("Serving on http://%s:%d", f"[{self.host}]" if six else self.host, listener.getsockname()[1])
            allowed_hosts = list(self.allowed_hosts)
            if allowed_hosts or not key:  # with a key and no list, every name is allowed already
                allowed_hosts.append(self.host)
            serve(
                engine,
                listener,
                self.queue,
                key and key.strip(),
                self.model_name,
                stop,
                abort=abort,
                drain_seconds=self.drain_seconds,
                allowed_hosts=allowed_hosts,
            )

    @staticmethod
    def _events_for_sigterm() -> tuple[threading.Event, threading.Event]:
        """The events that the first SIGTERM and the second set."""
        first = threading.Event()
        second = threading.Event()

        def on_sigterm(*_: object) -> None:
            if first.is_set():
                second.set()
            else:
                first.set()

        signal.signal(signal.SIGTERM, on_sigterm)
        return first, second


@dataclass
class Capture(Command):
    """Store the target's answers and features, for training with data.path=OUT."""

    data: DataConfig = field(default_factory=DataConfig)
    taps: list[int] | None = None  # None: those of a default EAGLE-3 head

    def run(self) -> None:
        from eagle.data.capture import capture
        from eagle.data.mixing import check_sources
        from eagle.heads.architecture import check_taps, default_taps
        from eagle.target import LazyTarget

        check_sources(self.data)
        target = LazyTarget(self.target)
        layers = target.config.get_text_config().num_hidden_layers
        taps = default_taps(layers) if self.taps is None else tuple(self.taps)
        if taps:
            check_taps(taps, layers)
        store = capture(target, self.data, [*taps, layers], self.out, self.seed)
        log.info("%s holds %d samples of %d tokens", store.folder, len(store.train), store.train.lengths.sum())


@dataclass
class Preview(Command):
    """Print the first training samples, with the supervised text in colour."""

    writes: ClassVar[bool] = False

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
    "chat": Chat,
    "serve": Serve,
    "sweep": Sweep,
    "report": Report,
    "costs": Costs,
    "capture": Capture,
    "preview": Preview,
    "export": Export,
}
