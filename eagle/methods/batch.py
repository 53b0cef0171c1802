"""The training batch, as a head sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class PackedBatch:
    """Samples laid end to end, N positions in all. Position i of a sample holds its feature i and its token i + 1.

    A draft that starts at position i therefore knows `tokens[i]`, and at step k it predicts `tokens[i + k + 1]`. The
    teacher's distribution for that token comes from `final[i + k + 1]`.
    """

    features: Tensor  # [N, taps * H]
    final: Tensor  # [N, H]: the target's final state
    tokens: Tensor  # [N]
    positions: Tensor  # [N], from 0 in each sample
    labelled: Tensor  # [M]: the indices whose token is supervised
    bounds: list[int]  # where each sample starts, and then N

    def draft_starts(self, steps: int) -> tuple[Tensor, Tensor]:
        """[steps, M]: the index whose draft predicts each labelled token at each step, and whether there is one."""
        distance = torch.arange(1, steps + 1, device=self.tokens.device)[:, None]
        return (self.labelled - distance).clamp(min=0), self.positions[self.labelled] >= distance
