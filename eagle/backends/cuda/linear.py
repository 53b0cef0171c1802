"""A head's linear layers on 8-bit weights. A draft level has few tokens, so its time goes to reading them."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

GROUP = 256  # inputs of one output that share a scale, and that the kernel takes at a time
BLOCK_OUTPUTS = 32
INT8_MAX = 127


class Int8Linear(nn.Module):
    """The weights are widened to the input's dtype as they are read, and the sums are fp32."""

    bits = 8

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.dtype = weight.dtype
        padding = (0, -self.in_features % GROUP, 0, -self.out_features % BLOCK_OUTPUTS)
        groups = F.pad(weight, padding).float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True) / INT8_MAX).clamp(min=1e-30)
        # These are plain attributes, so that no cast of the module changes them.
        self.integers = groups.div_(scales).round_().to(torch.int8).flatten(1)
        self.scales = scales[..., 0].T.contiguous()  # [groups, outputs]
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], for code that reads a layer's weight."""
        weight = self.integers * self.scales.T.repeat_interleave(GROUP, 1)
        return weight[: self.out_features, : self.in_features].to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"a layer of {self.in_features} inputs was given {tuple(x.shape)}")
        tokens = x.numel() // self.in_features
        out = x.new_empty(*x.shape[:-1], self.out_features)
        block_tokens = 16 if tokens <= 16 else 64
        grid = (triton.cdiv(tokens, block_tokens), len(self.integers) // BLOCK_OUTPUTS)
        with torch.cuda.device_of(x):
            _multiply[grid](
                x.contiguous(), self.integers, self.scales, self.bias, out,
                tokens, self.in_features, self.out_features, block_tokens, BLOCK_OUTPUTS, GROUP,
                num_stages=5 if block_tokens == 16 else 2,
            )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x, integers, scales, bias, out,
    tokens, inputs, outputs, BLOCK_TOKENS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    own_tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    own_outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    groups = tl.cdiv(inputs, GROUP)
    steps = tl.arange(0, GROUP)[None, :]
    x += own_tokens[:, None] * inputs + steps
    integers += own_outputs[:, None].to(tl.int64) * groups * GROUP + steps
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], tl.float32)
    for group in range(groups):
        first = group * GROUP
        values = tl.load(x + first, (own_tokens < tokens)[:, None] & (first + steps < inputs), 0.0)
        weights = tl.load(integers + first).to(values.dtype)
        scale = tl.load(scales + group * tl.num_programs(1) * BLOCK_OUTPUTS + own_outputs)
        sums += tl.dot(weights, tl.trans(values)) * scale[:, None]
    if bias is not None:
        sums += tl.load(bias + own_outputs, own_outputs < outputs, 0.0)[:, None]
    exists = (own_outputs < outputs)[:, None] & (own_tokens < tokens)[None, :]
    tl.store(out + own_tokens[None, :] * outputs + own_outputs[:, None], sums, exists)
