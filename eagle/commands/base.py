"""What commands have in common."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from eagle.config import DecodeConfig, TargetConfig
from eagle.errors import UserError

if TYPE_CHECKING:
    from eagle.engine import Engine


@dataclass
class Command:
    """A subclass's docstring is its line in `drafthead --help`."""

    writes: ClassVar[bool] = True  # into `out`

    out: str = ""
    seed: int = 0
    plugins: list[str] = field(default_factory=list)  # modules that register heads, losses or drafters
    target: TargetConfig = field(default_factory=TargetConfig)

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise UserError(f"seed={self.seed} must be at least 0")
        if self.seed >= 2**64:  # torch takes no larger one
            raise UserError(f"seed={self.seed} must be below 2**64")

    def run(self) -> None:
        raise NotImplementedError


@dataclass
class DecodingCommand(Command):
    checkpoint: str | None = None
    decode: DecodeConfig = field(default_factory=DecodeConfig)

    def require_drafter(self, command: str) -> None:
        """Refuse to run with nothing that drafts, unless plain decoding is asked for."""
        decode = self.decode
        if not (self.checkpoint or decode.lookup or decode.drafters or decode.mode == "plain"):
            raise UserError(f"{command} needs a head: give checkpoint=DIR, such as the head/ that demo or train leaves")

    def engine(self) -> "Engine":
        from eagle.engine import Engine

        return Engine.from_pretrained(self.checkpoint, self.target, self.decode)
