"""EAGLE-1's module."""

import torch
from torch import Tensor, nn

from eagle.attention import Attention
from eagle.methods.architecture import Architecture
from eagle.methods.autoregressive import AutoregressiveHead, TransformerArchitecture
from eagle.methods.autoregressive.layers import Layer, Rotary
from eagle.methods.eagle1.layout import KIND, Eagle1Layout
from eagle.methods.head import DefaultRecipe
from eagle.methods.registry import register_head


@register_head(KIND, Eagle1Layout())
class Eagle1(AutoregressiveHead):
    """Its state has the target's width, so a narrow head ends with a projection back up."""

    recipe = DefaultRecipe(unroll=1, losses={"regression": 1.0, "soft_ce": 0.1}, noise=0.2)
    predicts_final_state = True

    def __init__(self, arch: TransformerArchitecture) -> None:
        super().__init__(arch)
        self.fc = nn.Linear(arch.hidden_size + arch.target_hidden_size, arch.hidden_size, arch.fc_bias)
        self.layers = nn.ModuleList(Layer(arch, input_norm=index > 0) for index in range(arch.layers))
        self.up = nn.Linear(arch.hidden_size, arch.target_hidden_size, bias=False) if arch.narrow else nn.Identity()

    @classmethod
    def output_size(cls, arch: Architecture) -> int:
        return arch.target_hidden_size

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attention: Attention) -> tuple[Tensor, Tensor]:
        state = self.fc(torch.cat([embedded, state], -1))
        for index, layer in enumerate(self.layers):
            state = layer(state, rotary, attention[index])
        final_state = self.up(state)
        return final_state, final_state
