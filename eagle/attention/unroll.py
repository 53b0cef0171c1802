"""Attention for training: every position of packed sequences drafts a chain at once."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from eagle.attention import flash
from eagle.attention.kernels import dense_attention
from eagle.attention.layout import LayerSpec


class UnrollAttention:
    """The `Attend` of a whole unroll, over sequences that start and end at `bounds`.

    At step k, row i attends in one softmax to the step-0 keys j <= i of its own sequence and to its own
    keys of steps 1 to k: what a chain drafted from position i finds in the cache.
    """

    def __init__(self, specs: Sequence[LayerSpec], bounds: list[int], dense: bool = False) -> None:
        self.bounds, self.dense = bounds, dense
        self._flash = flash.PackedCausal(bounds, specs[0].scale, specs[0].device)
        self._layers: cycle[tuple[LayerSpec, list[Tensor], list[Tensor]]] = cycle((s, [], []) for s in specs)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        spec, keys, values = next(self._layers)
        dtype = value.dtype  # under autocast the rotary tables have promoted query and key
        on_cpu = value.device.type == "cpu"
        working = torch.float32 if on_cpu else dtype  # the CPU kernel is slower in 16 bits
        query = query[0].to(working).contiguous()
        keys.append(key[0].to(working))
        values.append(value[0].to(working))
        with torch.autocast(value.device.type, enabled=False):
            if self.dense or spec.window or not (on_cpu or flash.runs_on_gpu(value.device, dtype)):
                output = self._dense(query, torch.cat(keys), torch.cat(values), spec)
            else:
                output = _FlashUnroll.apply(query, torch.stack(keys), torch.stack(values), self._flash)
        return output[None].to(dtype)

    def _dense(self, query: Tensor, keys: Tensor, values: Tensor, spec: LayerSpec) -> Tensor:
        size, step = len(query), len(keys) // len(query) - 1
        window = spec.window or size + step
        rows = torch.arange(size, device=query.device)
        sequence = torch.bucketize(rows, rows.new_tensor(self.bounds), right=True)
        distance = rows[:, None] - rows
        first = (sequence[:, None] == sequence) & (distance >= 0) & (distance + step < window)
        mask = torch.cat([first, *((distance == 0) & (step - k < window) for k in range(1, step + 1))], 1)
        keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        return dense_attention(query[None], keys, values, mask[None], spec)[0][0]


class _FlashUnroll(torch.autograd.Function):
    """Flash attention over step 0, merged with each row's own later keys.

    Flash kernels send no gradient through their log-sum-exp, so autograd over the merge would be wrong.
    Their backward pass is right when it is given the merged output and log-sum-exp instead of its own.

    query is [N, heads, d]; keys and values are [steps, N, kv_heads, d].
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, values: Tensor, kernel: flash.PackedCausal) -> Tensor:
        output, total = kernel.forward(query, keys[0], values[0])
        groups = (keys.shape[2], -1)
        output, total = output.float().unflatten(1, groups), total.unflatten(1, groups)
        grouped = query.float().unflatten(1, groups)
        scores = [torch.linalg.vecdot(grouped, key[:, :, None].float()) * kernel.scale for key in keys[1:]]
        for score, value in zip(scores, values[1:], strict=True):
            total = total.logaddexp(score)
            output = output.lerp(value[:, :, None].float(), (score - total).exp()[..., None])
        shares = [(score - total).exp()[..., None] for score in scores]
        output = output.flatten(1, 2).to(query.dtype)
        ctx.kernel = kernel
        ctx.save_for_backward(query, keys, values, output, total.flatten(1), *shares)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, keys, values, output, total, *shares = ctx.saved_tensors
        grad_query, grad_key, grad_value = ctx.kernel.backward(
            grad.contiguous(), query, keys[0], values[0], output, total
        )
        grad_keys, grad_values, dtype = [grad_key], [grad_value], query.dtype
        grad, query, output, grad_query = (
            tensor.float().unflatten(1, (keys.shape[2], -1)) for tensor in (grad, query, output, grad_query)
        )
        for share, key, value in zip(shares, keys[1:], values[1:], strict=True):
            grad_score = share * (grad * (value[:, :, None] - output)).sum(-1, keepdim=True) * ctx.kernel.scale
            grad_query = grad_query.addcmul(grad_score, key[:, :, None].float())
            grad_keys.append((grad_score * query).sum(2).to(dtype))
            grad_values.append((share * grad).sum(2).to(dtype))
        return grad_query.flatten(1, 2).to(dtype), torch.stack(grad_keys), torch.stack(grad_values), None
