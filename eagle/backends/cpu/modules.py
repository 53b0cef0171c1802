"""The two steps that work across tokens. Each can be called on its own, or be taken into a recorded pass."""

from array import array
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eagle.attention import AttentionMetadata, LayerSpec
from eagle.backends.cpu.product import DTYPES, PANEL
from eagle.backends.cpu.runtime import CacheAccess, empty, launch
from eagle.backends.cpu.steps import CONSTANTS, FRAMES, Op, table


class PackedLinear(nn.Module):
    """A linear layer in fp32 arithmetic.

    Its weights are held in 16 bits where that changes none of them, as with a 16-bit checkpoint, or where `lossy`
    allows it. Otherwise they stay fp32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, lossy: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        padding = -self.out_features % PANEL
        padded = nn.functional.pad(weight.to(_storage_dtype(weight, lossy)), (0, 0, 0, padding))
        if bias is None:
            bias = weight.new_zeros(self.out_features)
        # These are plain attributes, so that no cast or move of the model takes them from under the steps.
        self.panels = padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()  # [panels, inputs, PANEL]
        self.padded_bias = nn.functional.pad(bias, (0, padding)).contiguous()
        self.bits = 8 * self.panels.itemsize
        self.reused = lossy  # a head runs several times a round, so its weights should stay in the processor's cache

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], unpacked for code that reads a layer's weight."""
        return self.panels.transpose(1, 2).flatten(0, 1)[: self.out_features].float()

    def step(self) -> dict[str, Any]:
        return {
            "op": Op.PRODUCT,
            "rows": len(self.padded_bias),
            "size": self.in_features,
            "dtype": DTYPES.index(str(self.panels.dtype).removeprefix("torch.")),
            "reused": self.reused,
            "b": (CONSTANTS, 0, self.panels.data_ptr()),
            "c": self.padded_bias.data_ptr(),
        }

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.in_features:
            raise RuntimeError(f"a packed layer of {self.in_features} fp32 inputs was given {x.dtype} {tuple(x.shape)}")
        out = empty(*x.shape[:-1], len(self.padded_bias))
        launch(_single_step(**self.step()), x.numel() // self.in_features, (x.contiguous(), out))
        if len(self.padded_bias) == self.out_features:
            return out
        return out[..., : self.out_features]


def attention_step(spec: LayerSpec, heads: int, layer: int) -> dict[str, Any]:
    return {
        "op": Op.ATTEND,
        "rows": spec.kv_heads,
        "size": spec.head_dim,
        "layer": layer,
        "group": heads // spec.kv_heads,
        "window": spec.window or 0,
        "scale": spec.scale,
        "softcap": spec.softcap or 0,
        "c": 0 if spec.sinks is None else spec.sinks.data_ptr(),
    }


def attend(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """The attention kernel `native`."""
    tokens, heads, _ = query.shape
    out = empty(*query.shape)
    cache = CacheAccess(array("q", (keys.data_ptr(), values.data_ptr())), keys.shape[1], metadata)
    launch(_single_step(**attention_step(spec, heads, layer=0)), tokens, (query.contiguous(), out), cache)
    return out


@lru_cache(1024)
def _single_step(**step: Any) -> np.ndarray:
    """A table of this one step, which reads the first tensor of its launch and writes the second."""
    return table([step | {"a": (FRAMES, 0, 0), "out": (FRAMES + 1, 0, 0)}])


def _storage_dtype(weight: Tensor, lossy: bool) -> torch.dtype:
    if lossy and weight.abs().max() < 2**15:
        return torch.float16
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(weight.to(dtype).float(), weight):
            return dtype
    return torch.float32
