"""Attention for training: every position of packed sequences drafts a chain at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from eagle.attention.dense import dense_attention
from eagle.attention.spec import LayerSpec

# query [N, heads, d], and the keys and values of the steps so far [steps, N, kv_heads, d] -> [N, heads, d].
UnrollKernel = Callable[[Tensor, Tensor, Tensor], Tensor]


class UnrollAttention:
    """One layer's `Attend` for a whole unroll, over sequences that start and end at `bounds`. Each call is a step.

    At step k, position i attends in one softmax to the step-0 keys j <= i of its own sequence, and to its own keys of
    steps 1 to k. That is what a chain drafted from position i finds in the cache. Without a `kernel` it runs densely.
    """

    def __init__(self, spec: LayerSpec, bounds: list[int], kernel: UnrollKernel | None = None) -> None:
        self.spec = spec
        self.bounds = bounds
        self._kernel = kernel or self._dense
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype = value.dtype  # under autocast, the rotary tables have promoted query and key
        working_dtype = torch.float32 if value.is_cpu else dtype  # the CPU kernel is slower in 16 bits
        query = query[0].to(working_dtype).contiguous()
        self._keys.append(key[0].to(working_dtype))
        self._values.append(value[0].to(working_dtype))
        with torch.autocast(value.device.type, enabled=False):
            output = self._kernel(query, torch.stack(self._keys), torch.stack(self._values))
        return output[None].to(dtype)

    def _dense(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        size = len(query)
        step = len(keys) - 1
        window = self.spec.window or size + step
        indices = torch.arange(size, device=query.device)
        sequence = torch.bucketize(indices, indices.new_tensor(self.bounds), right=True)
        distance = indices[:, None] - indices
        first_step = (sequence[:, None] == sequence) & (distance >= 0) & (distance + step < window)
        later_steps = [(distance == 0) & (step - earlier < window) for earlier in range(1, step + 1)]
        mask = torch.cat([first_step, *later_steps], 1)
        keys = keys.flatten(0, 1).transpose(0, 1)
        values = values.flatten(0, 1).transpose(0, 1)
        output, _ = dense_attention(query[None], keys[None], values[None], mask[None], self.spec)
        return output[0]
