"""The two steps that work across tokens. Each can be called on its own, or be taken into a recorded pass."""

from array import array
from typing import Any

import torch
from torch import Tensor, nn

from eagle.attention import AttentionMetadata, LayerSpec
from eagle.backends.cpu.panels import Panels, exact_dtype
from eagle.backends.cpu.runtime import CacheAccess, empty, launch
from eagle.backends.cpu.steps import ARGUMENTS, CONSTANTS, FRAMES, Op, dtype_index, single_step, table
from eagle.backends.cpu.tiles import GROUP, PANEL


class PackedLinear(nn.Module):
    """A linear layer from fp32 to fp32.

    Its arithmetic is fp32, and its weights are held in 16 bits where that changes none of them. If it is `quantized`,
    8-bit weights multiply 16-bit integers instead. `reused` weights should stay in the processor's cache, as a head's.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, quantized: bool = False, reused: bool = False) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        # These are plain attributes, so that no cast or move of the model takes them from under the steps.
        self.panels = Panels(weight, torch.int8 if quantized else exact_dtype(weight))
        planes = self.panels.planes
        self.padded_bias = empty(planes.shape[1] * PANEL).zero_()
        if bias is not None:
            self.padded_bias[: self.out_features] = bias
        self.bits = 8 * planes.itemsize
        # The floats that a token's input takes once it is quantised: two integers fit in each, and its scale follows.
        self.quantized_size = (self.in_features + -self.in_features % GROUP) // 2 + 1 if quantized else 0
        self.quantize_step = {"op": Op.QUANTIZE, "size": self.in_features}
        self.product_step = {
            "op": Op.PRODUCT,
            "rows": len(self.padded_bias),
            "size": self.in_features,
            "dtype": dtype_index(planes.dtype),
            "plane_bytes": planes.stride(0) * planes.itemsize,
            "panel_bytes": planes.stride(1) * planes.itemsize,
            "reused": reused,
            "b": (CONSTANTS, 0, planes.data_ptr()),
            "c": self.padded_bias.data_ptr(),
        }
        source, out, integers = ((region, 0, 0) for region in (FRAMES, ARGUMENTS, ARGUMENTS + 1))
        steps = [self.quantize_step | {"a": source, "out": integers}] if quantized else []
        self._steps = table([*steps, self.product_step | {"a": integers if quantized else source, "out": out}])

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs], unpacked for code that reads a layer's weight."""
        return self.panels.unpack()[: self.out_features, : self.in_features]

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.in_features:
            raise RuntimeError(f"a packed layer of {self.in_features} fp32 inputs was given {x.dtype} {tuple(x.shape)}")
        tokens = x.numel() // self.in_features
        out = empty(*x.shape[:-1], len(self.padded_bias))
        launch(self._steps, tokens, (x.contiguous(), out, empty(tokens, self.quantized_size)))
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
    launch(single_step(**attention_step(spec, heads, layer=0)), tokens, (query.contiguous(), out), cache)
    return out
