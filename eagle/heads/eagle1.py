"""EAGLE-1: predicts the target's next final feature, which the target's output layer turns into logits."""

import torch
from torch import Tensor, nn

from eagle.attention import Attend
from eagle.heads.architecture import Architecture
from eagle.heads.base import Head
from eagle.heads.layers import Layer, Rotary


class Eagle1(Head):
    """Its state is a feature of the target's width, so a narrow head ends with a projection back up."""

    def __init__(self, arch: Architecture) -> None:
        width, full = arch.hidden_size, arch.target_hidden_size
        super().__init__(arch, output_size=full)
        self.fc = nn.Linear(width + full, width, arch.fc_bias)
        self.layers = nn.ModuleList(Layer(arch, input_norm=index > 0) for index in range(arch.layers))
        self.up = nn.Linear(width, full, bias=False) if arch.narrow else nn.Identity()

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attend: Attend) -> tuple[Tensor, Tensor]:
        state = self.fc(torch.cat([embedded, state], -1))
        for layer in self.layers:
            state = layer(state, rotary, attend)
        feature = self.up(state)
        return feature, feature
