"""Every call into a flash-attention kernel: the flash-attn package, and torch's own for CUDA and CPU."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from eagle.attention.layout import LayerSpec, Layout, additive

aten = torch.ops.aten

# All queries over their row's committed prefix: output [B, S, heads, d] and log-sum-exp [B, S, heads].
PrefixKernel = Callable[[Tensor, Tensor, Tensor, Layout, LayerSpec], tuple[Tensor, Tensor]]


def runs_on_gpu(device: torch.device, dtype: torch.dtype) -> bool:
    """FlashAttention-2 needs Ampere or later, and 16 bits."""
    return device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] >= 8


def flash_attn_prefix(
    query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    from flash_attn import flash_attn_with_kvcache

    output, total = flash_attn_with_kvcache(
        query,
        keys.transpose(1, 2),
        values.transpose(1, 2),
        cache_seqlens=layout.once(("int32",), layout.lengths.int),
        softmax_scale=spec.scale,
        softcap=spec.softcap or 0.0,
        return_softmax_lse=True,
    )
    return output, total.transpose(1, 2)


def torch_prefix(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> tuple[Tensor, Tensor]:
    return (cpu_prefix if query.is_cpu else cuda_prefix)(query, keys, values, layout, spec)


def cpu_prefix(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> tuple[Tensor, Tensor]:
    live = slice(layout.longest)
    bias = additive(torch.arange(layout.longest) < layout.lengths[:, None, None, None], query.dtype)
    output, total = aten._scaled_dot_product_flash_attention_for_cpu(
        query.contiguous().transpose(1, 2), keys[:, :, live], values[:, :, live], attn_mask=bias, scale=spec.scale
    )
    return output.transpose(1, 2), total.transpose(1, 2)


def cuda_prefix(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> tuple[Tensor, Tensor]:
    """This kernel reads sequences laid end to end. Each (row, key head) of the cache is one."""
    rows, size, _, width = query.shape
    capacity = keys.shape[2]

    def sequences() -> tuple[Tensor, Tensor, Tensor]:
        starts = torch.arange(rows * spec.kv_heads + 1, dtype=torch.int32, device=query.device)
        return starts * size, starts * capacity, layout.lengths.int().repeat_interleave(spec.kv_heads)

    query_starts, key_starts, used = layout.once(("sequences", spec.kv_heads), sequences)
    output, total, *_ = aten._flash_attention_forward(
        query.unflatten(2, (spec.kv_heads, -1)).transpose(1, 2).flatten(0, 2).contiguous(),
        keys.view(-1, 1, width),
        values.view(-1, 1, width),
        query_starts,
        key_starts,
        size,
        capacity,
        0.0,
        False,
        False,
        scale=spec.scale,
        seqused_k=used,
    )
    output = output.view(rows, spec.kv_heads, size, -1).transpose(1, 2).reshape(query.shape)
    return output, total.view(-1, rows, spec.kv_heads, size).permute(1, 3, 2, 0).flatten(2)


class PackedCausal:
    """Causal attention within each of several sequences laid end to end; tensors are [N, heads, d].

    `backward` takes the output and log-sum-exp [N, heads] as arguments. Given those of a softmax over
    more keys than these, it returns these keys' share of that softmax's gradient.
    """

    def __init__(self, bounds: list[int], scale: float, device: torch.device) -> None:
        self.scale, self.on_cpu = scale, device.type == "cpu"
        self.spans = [slice(*pair) for pair in pairwise(bounds)]
        starts = torch.tensor(bounds, dtype=torch.int32, device=device)
        longest = max(span.stop - span.start for span in self.spans)
        self._sequences = (starts, starts, longest, longest)
        self._random_state: list[Tensor] = []

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.on_cpu:
            output, total = self._each(aten._scaled_dot_product_flash_attention_for_cpu, query, key, value)
            return output, total
        output, total, *self._random_state, _ = aten._flash_attention_forward(
            query, key, value, *self._sequences, 0.0, True, False, scale=self.scale
        )
        return output, total.T

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, total: Tensor
    ) -> list[Tensor]:
        tensors = (grad, query, key, value, output)
        if self.on_cpu:
            return self._each(aten._scaled_dot_product_flash_attention_for_cpu_backward, *tensors, total)
        return aten._flash_attention_backward(
            *tensors, total.T.contiguous(), *self._sequences, 0.0, True, *self._random_state, scale=self.scale
        )

    def _each(self, kernel: Callable, *tensors: Tensor) -> list[Tensor]:
        """The CPU kernels take one sequence a call, as [1, heads, length, ...]."""
        results = [
            kernel(*(tensor[None, span].transpose(1, 2) for tensor in tensors), 0.0, True, scale=self.scale)
            for span in self.spans
        ]
        return [torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True)]
