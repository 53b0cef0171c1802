"""The commands that measure a head."""

import logging
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from eagle.commands.base import DecodingCommand
from eagle.config import HeadConfig, PromptsConfig

if TYPE_CHECKING:
    from eagle.engine import Engine
    from eagle.evaluation.prompts import Prompts

log = logging.getLogger(__name__)


@dataclass
class CompareConfig:
    plain: bool = True
    transformers: bool = False


@dataclass
class EvalCommand(DecodingCommand):
    """Decode prompts with and without a head. Leaves metrics.json and generations.jsonl."""

    prompts: PromptsConfig = field(default_factory=PromptsConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)

    def run(self) -> None:
        self.require_drafter("eval")
        from eagle.evaluation.prompts import Prompts
        from eagle.outputs import EVALUATION
        from eagle.ranks import join_ranks

        prompts = Prompts.read(self.prompts)
        out = Path(self.out)
        with join_ranks().claim(out, EVALUATION):
            self.measure(prompts, self.engine(), Path(self.checkpoint or out).expanduser(), out)

    def measure(self, prompts: "Prompts", engine: "Engine", head: Path, out: Path) -> None:
        """Evaluate the engine, whose head is from the folder `head`, and show the figures."""
        from eagle.evaluation.compare import evaluate
        from eagle.evaluation.table import show
        from eagle.ranks import Ranks

        notes: dict[str, Any] = {"config": self.settings(), "training": None}
        for folder in (head.parent, head):
            if (folder / "train_log.jsonl").exists():
                notes["training"] = os.path.relpath(folder.resolve(), out.resolve())
        is_main = Ranks().main
        compare = self.compare
        metrics = evaluate(
            engine, prompts, out if is_main else None, self.seed, compare.plain, compare.transformers, notes
        )
        if is_main:
            show(metrics)
            log.info("The figures are in %s", out / "metrics.json")

    def settings(self) -> dict[str, Any]:
        """Those that can change a result."""
        return {key: value for key, value in asdict(self).items() if key not in ("out", "tracker", "evaluate")}


@dataclass
class CostsCommand(DecodingCommand):
    """Time a round of a head, even an untrained one, and say what acceptance length would pay."""

    writes: ClassVar[bool] = False

    head: HeadConfig = field(default_factory=HeadConfig)
    context: int = 256

    def run(self) -> None:
        from eagle.engine import Engine
        from eagle.evaluation.cost_model import time_rounds
        from eagle.evaluation.table import show_timing
        from eagle.methods import derive_architecture, new_head
        from eagle.target import load_target, read_config

        if self.checkpoint:
            engine = self.engine()
        else:
            arch = derive_architecture(self.head, read_config(self.target))
            target = load_target(self.target)
            engine = Engine(target, new_head(arch, target), self.decode)
        show_timing(time_rounds(engine, self.context), engine)
