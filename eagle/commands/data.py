"""The commands that make and show training data."""

import logging
from dataclasses import dataclass, field
from typing import ClassVar

from eagle.commands.base import Command
from eagle.config import DataConfig
from eagle.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class CaptureCommand(Command):
    """Store the target's answers and features, for training with data.path=OUT."""

    data: DataConfig = field(default_factory=DataConfig)
    taps: list[int] | None = None  # None: a low, a middle and a high layer

    def run(self) -> None:
        from eagle.data.capture import capture
        from eagle.data.mixing import check_sources
        from eagle.methods.architecture import check_taps, default_taps
        from eagle.target import LazyTarget

        check_sources(self.data)
        target = LazyTarget(self.target)
        taps = default_taps(target.final_tap) if self.taps is None else tuple(self.taps)
        if taps:
            check_taps(taps, target.final_tap)
        store = capture(target, self.data, [*taps, target.final_tap], self.out, self.seed)
        log.info("%s holds %d samples of %d tokens", store.folder, len(store.train), store.train.lengths.sum())


@dataclass
class PreviewCommand(Command):
    """Print the first training samples, with the supervised text in colour."""

    writes: ClassVar[bool] = False

    data: DataConfig = field(default_factory=DataConfig)
    rows: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rows < 0:
            raise UserError(f"rows={self.rows} must be at least 0")

    def run(self) -> None:
        from eagle.data.preview import preview

        preview(self.target, self.data, self.rows, self.seed)
