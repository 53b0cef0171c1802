"""EAGLE-3: fuses several of the target's layers and predicts tokens over a draft vocabulary."""

import torch
from torch import Tensor, nn

from eagle.attention import Attend
from eagle.heads.architecture import Architecture
from eagle.heads.base import Head
from eagle.heads.layers import Layer, Rotary, norm


class FirstLayer(Layer):
    """Its attention reads the token's embedding beside the state."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, input_size=2 * arch.hidden_size)
        self.hidden_norm = norm(arch)
        self.norm_before_residual = arch.norm_before_residual

    def read(self, state: Tensor, embedded: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        normed = self.hidden_norm(state)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), rotary, attend)
        return self.feed_forward((normed if self.norm_before_residual else state) + attended)


class Eagle3(Head):
    """With `fc_norm` and `norm_output` this is EAGLE 3.1."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch, output_size=arch.hidden_size)
        full = arch.target_hidden_size
        self.fc_norm = nn.ModuleList(norm(arch, full) for _ in arch.taps if arch.fc_norm)
        self.input_norm = norm(arch, len(arch.taps) * full, arch.norm_before_fc)
        self.fc = nn.Linear(len(arch.taps) * full, arch.hidden_size, arch.fc_bias)
        self.layers = nn.ModuleList([FirstLayer(arch), *(Layer(arch) for _ in range(arch.layers - 1))])
        self.norm = norm(arch)

    def normalise(self, features: Tensor) -> Tensor:
        """What `fc` reads."""
        features = self.input_norm(features)
        if not self.fc_norm:
            return features
        taps = features.chunk(len(self.fc_norm), -1)
        return torch.cat([tap_norm(tap) for tap_norm, tap in zip(self.fc_norm, taps, strict=True)], -1)

    def fuse(self, features: Tensor) -> Tensor:
        return self.fc(self.normalise(features))

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attend: Attend) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            if isinstance(layer, FirstLayer):
                state = layer.read(state, embedded, rotary, attend)
            else:
                state = layer(state, rotary, attend)
        output = self.norm(state)
        return output if self.arch.norm_output else state, output
