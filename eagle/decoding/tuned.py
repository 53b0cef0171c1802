"""A head made ready for decoding."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eagle.attention import Attend, CachedAttention, KVCache, causal
from eagle.heads import Head
from eagle.target import Target
from eagle.target.compiling import OpaqueAttention, compile_modules
from eagle.target.packing import pack_linears


class TunedHead:
    """A copy of a head in the target's dtype, with the speed passes that the target has.

    Packed weights are rounded to 16 bits, which can change a draft but never the output.
    """

    def __init__(self, head: Head, target: Target) -> None:
        self.target, self.arch = target, head.arch
        self.module = head = copy.deepcopy(head, {id(module): module for module in head.shared.values()})
        head.to(target.device, target.dtype).requires_grad_(False).attach(target)
        if "lm_head" in head.shared:
            head.shared["lm_head"] = target.decoding_output
        self.vocabulary = head.target_ids()
        width = len(head.arch.taps) * head.arch.target_hidden_size
        features = torch.zeros(1, 1, width, dtype=target.dtype, device=target.device)
        token = torch.zeros(1, 1, dtype=torch.long, device=target.device)

        @torch.inference_mode()
        def run(size: int = 2) -> None:
            attention = CachedAttention(
                KVCache(head.specs(target.dtype)), target.kernel, causal(1, size, target.device)
            )
            state = head.fuse(features.repeat(1, size, 1))
            head.logits(self._step(attention, state, token.repeat(1, size), attention.positions)[1])

        if target.speed.packed:
            pack_linears(head, run, lossy=True)
        if target.speed.compiled:
            compile_modules([head], run)
        self._examples = head.fuse(features), token, token
        self._fuse = target.speed.replayed(lambda _, features: [head.fuse(features)], [features])
        self._steps: dict[int | None, Callable[..., Sequence[Tensor]]] = {}

    def fuse(self, features: Tensor) -> Tensor:
        """[B, S, taps * H] -> the state that a draft starts from."""
        return self._fuse(None, features)[0].view(*features.shape[:2], -1)

    def step(
        self, attention: CachedAttention, state: Tensor, tokens: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor]:
        """state [B, S, width] and tokens [B, S] -> the next state and the output. `window` is the cache's."""
        if window not in self._steps:
            self._steps[window] = self.target.speed.replayed(self._step, self._examples, attention.cache.specs)
        flat = state.reshape(1, tokens.numel(), -1), tokens.reshape(1, -1), attention.positions.view(1, -1)
        state, output = self._steps[window](attention, *flat)
        return state.view(*tokens.shape, -1), output.view(*tokens.shape, -1)

    def logits(self, output: Tensor) -> Tensor:
        """[..., draft vocabulary] in fp32."""
        logits = self.module.logits(output)
        return logits.float() if self.arch.own_output else self.target.finish_logits(logits)

    def _step(self, attend: Attend, state: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.module(state, tokens, positions, OpaqueAttention(attend))
