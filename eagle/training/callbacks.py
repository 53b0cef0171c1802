"""What a caller of `eagle.train` hears after each step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eagle.methods import Head
from eagle.training.state import Progress


@dataclass
class TrainingStep:
    record: dict[str, Any]  # the step's line of train_log.jsonl; what a callback adds to it is logged too
    head: Head  # the live module
    progress: Progress
    stop_requested: bool = False

    def stop(self) -> None:
        """Evaluate, save and return after this step. The same call to `train` continues the run."""
        self.stop_requested = True


Callback = Callable[[TrainingStep], object]
