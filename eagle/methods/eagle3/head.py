"""EAGLE-3's module."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from eagle.attention import Attend, Attention
from eagle.config import HeadConfig, TrainConfig
from eagle.methods.autoregressive import AutoregressiveHead
from eagle.methods.autoregressive.config_keys import NORM_FLAGS
from eagle.methods.autoregressive.layers import Layer, Rotary, norm
from eagle.methods.eagle3.architecture import Eagle3Architecture, derive_eagle3
from eagle.methods.eagle3.layout import KIND, Eagle3Layout
from eagle.methods.eagle3.priming import PRIMING_TOKENS, prime_attention
from eagle.methods.head import DefaultRecipe, SampleBatch
from eagle.methods.registry import register_head
from eagle.target import Target


class FirstLayer(Layer):
    """Its attention reads the token's embedding beside the state."""

    def __init__(self, arch: Eagle3Architecture) -> None:
        super().__init__(arch, input_size=2 * arch.hidden_size)
        self.hidden_norm = norm(arch)
        self.norm_before_residual = arch.norm_before_residual

    def read(self, state: Tensor, embedded: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        normed = self.hidden_norm(state)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), rotary, attend)
        residual = normed if self.norm_before_residual else state
        return self.feed_forward(residual + attended)


@register_head(KIND, Eagle3Layout())
class Eagle3(AutoregressiveHead):
    settings = (*AutoregressiveHead.settings, "taps", "draft_vocab_size", *NORM_FLAGS)
    recipe = DefaultRecipe(unroll=2, losses={"soft_ce": 1.0}, learning_rate_scale=0.5)
    architecture_type = Eagle3Architecture

    arch: Eagle3Architecture

    def __init__(self, arch: Eagle3Architecture) -> None:
        super().__init__(arch)
        self.fc_norm = nn.ModuleList(norm(arch, arch.target_hidden_size) for _ in arch.taps if arch.fc_norm)
        self.input_norm = norm(arch, arch.feature_size, present=arch.norm_before_fc)
        self.fc = nn.Linear(arch.feature_size, arch.hidden_size, arch.fc_bias)
        self.layers = nn.ModuleList([FirstLayer(arch), *(Layer(arch) for _ in range(arch.layers - 1))])
        self.norm = norm(arch)

    @classmethod
    def architecture(cls, settings: HeadConfig, target: PreTrainedConfig) -> Eagle3Architecture:
        return derive_eagle3(settings, target)

    @torch.no_grad()
    def initialise(self, target: Target, token_counts: Tensor, train: TrainConfig, sample: SampleBatch | None) -> None:
        super().initialise(target, token_counts, train, sample)
        if not train.random_output:
            # The first logits then have a spread of about 1, whatever the scale of the target's output layer.
            spread = self.lm_head.weight.var(0, correction=0).sum().sqrt()
            self.norm.get_parameter("weight").fill_(1 / spread if spread else 1)
        if train.prime and sample:
            prime_attention(self, sample(PRIMING_TOKENS))

    def normalise(self, features: Tensor) -> Tensor:
        """What `fc` reads."""
        features = self.input_norm(features)
        if not self.fc_norm:
            return features
        taps = features.chunk(len(self.fc_norm), -1)
        return torch.cat([tap_norm(tap) for tap_norm, tap in zip(self.fc_norm, taps, strict=True)], -1)

    def fuse(self, features: Tensor) -> Tensor:
        return self.fc(self.normalise(features))

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attention: Attention) -> tuple[Tensor, Tensor]:
        for index, layer in enumerate(self.layers):
            if isinstance(layer, FirstLayer):
                state = layer.read(state, embedded, rotary, attention[index])
            else:
                state = layer(state, rotary, attention[index])
        output = self.norm(state)
        return (output if self.arch.norm_output else state), output
