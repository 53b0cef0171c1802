"""What fixes the tensors of a head of any method."""

from dataclasses import dataclass, field
from typing import Any

from eagle.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A method can subclass it to add fields. Their values must survive JSON."""

    kind: str
    hidden_size: int
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    taps: tuple[int, ...]  # whose features it reads
    own_embedding: bool = False  # otherwise it uses the target's
    own_output: bool = False  # the same for the output layer
    max_depth: int | None = None  # the most levels that it can draft
    options: dict[str, Any] = field(default_factory=dict)  # from `head.options`

    @property
    def narrow(self) -> bool:
        return self.hidden_size != self.target_hidden_size

    @property
    def feature_size(self) -> int:
        """The width of the features at all of its taps."""
        return len(self.taps) * self.target_hidden_size


def default_taps(layers: int) -> tuple[int, ...]:
    """A low, a middle and a high layer. The published choice collides below 7 layers, so those use the ends."""
    if layers >= 7:
        return 2, layers // 2, layers - 3
    return tuple(sorted({0, layers // 2, layers - 1}))


def check_taps(taps: tuple[int, ...], layers: int) -> None:
    if not taps or list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= layers:
        raise UserError(
            f"head.taps={list(taps)} must be ascending, without duplicates, and from 0 to {layers - 1}: "
            f"each names the layer whose input is read, and the target has {layers}"
        )
