"""The base class of heads that draft one level at a time."""

from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from eagle.attention import Attention, LayerSpec
from eagle.backends import Pass
from eagle.backends.training import unroll_attention
from eagle.config import HeadConfig
from eagle.methods.architecture import Architecture
from eagle.methods.autoregressive.architecture import TransformerArchitecture, derive_transformer
from eagle.methods.autoregressive.drafter import AutoregressiveDrafter
from eagle.methods.autoregressive.layers import Layer, Rotary
from eagle.methods.batch import PackedBatch
from eagle.methods.head import Head
from eagle.target import Target


class AutoregressiveHead(Head):
    """A subclass supplies `step`, and `fuse` if its state is not the feature itself. It gets training and drafting.

    The head's position i pairs the target's feature i with token i + 1, and predicts token i + 2. Each further draft
    level takes the state that the one before it gave, and adds one position.
    """

    settings: ClassVar[tuple[str, ...]] = ("hidden_size", "intermediate_size", "kv_heads", "layers")
    architecture_type: ClassVar[type[Architecture]] = TransformerArchitecture
    drafter_type = AutoregressiveDrafter

    arch: TransformerArchitecture

    def __init__(self, arch: TransformerArchitecture) -> None:
        super().__init__(arch)
        # It is in a list so as not to be a submodule: a cast to 16 bits would round its frequencies.
        self._rotary = [LlamaRotaryEmbedding(arch.llama_config())]

    @classmethod
    def architecture(cls, settings: HeadConfig, target: PreTrainedConfig) -> TransformerArchitecture:
        return derive_transformer(settings, target)

    def fuse(self, features: Tensor) -> Tensor:
        """The target's features at `arch.taps` [..., taps * H] -> the state that a draft starts from."""
        return features

    def step(self, state: Tensor, embedded: Tensor, rotary: Rotary, attention: Attention) -> tuple[Tensor, Tensor]:
        """One draft level: the next state, and the output that the output layer reads."""
        raise NotImplementedError

    def forward(self, attention: Attention, state: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """state [1, N, width], tokens [1, N] and positions [1, N] -> the results of `step`, each [1, N, ...]."""
        embedded = self.embed(tokens)
        return self.step(state, embedded, self._rotary[0](embedded, positions), attention)

    def unroll(self, batch: PackedBatch, steps: int, attention: Attention | None = None) -> Tensor:
        """A chain is drafted from every position at once, with the true tokens in place of its own."""
        attention = attention or unroll_attention(self.cache_specs(), batch.bounds)
        state = self.fuse(batch.features)[None]
        outputs = []
        for step in range(steps):
            # A token that is rolled in from the next sample reaches only steps that are not supervised.
            tokens = batch.tokens.roll(-step)
            state, output = self(attention, state, tokens[None], batch.positions[None] + step)
            outputs.append(output)
        return torch.cat(outputs)

    def passes(self) -> dict[str, Pass]:
        state_size = self.fuse(self.example(1, self.arch.feature_size)).shape[-1]

        def step_inputs(count: int) -> list[Tensor]:
            positions = torch.arange(count, device=self.device)[None]
            return [self.example(count, state_size), positions % self.arch.vocab_size, positions]

        return {
            "fuse": Pass(
                lambda _, features: [self.fuse(features)], lambda count: [self.example(count, self.arch.feature_size)]
            ),
            "step": Pass(self, step_inputs),
        }

    def cache_specs(self, window: int | None = None) -> list[LayerSpec]:
        arch = self.arch
        spec = LayerSpec(
            arch.kv_heads, arch.head_dim, arch.head_dim**-0.5, self.dtype, self.device, window or arch.window
        )
        return [spec] * arch.layers

    def checkpoint_gradients(self) -> None:
        for module in self.modules():
            if isinstance(module, Layer):
                module.checkpointing = True

    def attach(self, target: Target) -> None:
        super().attach(target)
        self._rotary[0].to(target.device)
