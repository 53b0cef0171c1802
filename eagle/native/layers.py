"""The two steps that work across tokens, as layers: called on their own, or taken into a recording."""

from array import array
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from eagle.attention.layout import LayerSpec, Layout
from eagle.native.product import DTYPES, PANEL
from eagle.native.runtime import Rows, empty, launch
from eagle.native.steps import CONSTANTS, FRAMES, Op, table


@lru_cache(1024)
def _alone(**step: Any) -> np.ndarray:
    """A program of this one step, from the first tensor of its launch to the second."""
    return table([step | {"a": (FRAMES, 0, 0), "out": (FRAMES + 1, 0, 0)}])


class PackedLinear(nn.Module):
    """A linear layer in fp32 arithmetic.

    Its weights are held in 16 bits where that changes none of them, as with a 16-bit checkpoint, or where
    `lossy` allows it. Otherwise they stay fp32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, lossy: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        exact = (name for name in DTYPES if torch.equal(weight.to(getattr(torch, name)).float(), weight))
        dtype = "float16" if lossy and weight.abs().max() < 2**15 else next(exact, "float32")
        padding = -self.out_features % PANEL
        panels = nn.functional.pad(weight.to(getattr(torch, dtype)), (0, 0, 0, padding)).unflatten(0, (-1, PANEL))
        # Plain attributes, which no cast or move of the model can take from under the steps that point at them.
        self.panels = panels.transpose(1, 2).contiguous()
        start = weight.new_zeros(len(weight)) if bias is None else bias
        self.start = nn.functional.pad(start, (0, padding)).contiguous()
        self.bits, self.reused = 8 * self.panels.itemsize, lossy

    def step(self) -> dict[str, Any]:
        return {
            "op": Op.PRODUCT,
            "rows": len(self.start),
            "size": self.in_features,
            "dtype": DTYPES.index(str(self.panels.dtype).removeprefix("torch.")),
            "reused": self.reused,
            "b": (CONSTANTS, 0, self.panels.data_ptr()),
            "c": self.start.data_ptr(),
        }

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.in_features:
            raise ValueError(f"a packed layer of {self.in_features} fp32 inputs was given {x.dtype} {tuple(x.shape)}")
        out = empty(*x.shape[:-1], len(self.start))
        launch(_alone(**self.step()), x.numel() // self.in_features, (x.contiguous(), out))
        return out if len(self.start) == self.out_features else out[..., : self.out_features]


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


def attend(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> Tensor:
    """The kernel `native`, as eagle.attention.kernels defines one."""
    out, step = empty(*query.shape), attention_step(spec, query.shape[2], 0)
    caches = array("q", (keys.data_ptr(), values.data_ptr()))
    rows = Rows(caches, keys.shape[2], 0, layout.lengths, layout.visible.contiguous())
    launch(_alone(**step), query.shape[0] * query.shape[1], (query.contiguous(), out), rows)
    return out
