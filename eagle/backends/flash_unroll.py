"""The training unroll's attention on torch's flash kernels, forward and backward."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
DROPOUT, IS_CAUSAL = 0.0, True


class FlashUnroll:
    """An `UnrollKernel` for sequences that lie end to end, and start and end at `bounds`.

    Its `forward` and `backward` are causal attention within each sequence, on tensors [N, heads, d].
    """

    def __init__(self, bounds: list[int], scale: float, device: torch.device, compiled: bool = False) -> None:
        self.scale = scale
        self.add_key: Callable = _compiled(_add_key) if compiled else _add_key
        self.key_gradients: Callable = _compiled(_key_gradients) if compiled else _key_gradients
        self.on_cpu = device.type == "cpu"
        self._sequences = [slice(start, end) for start, end in pairwise(bounds)]
        starts = torch.tensor(bounds, dtype=torch.int32, device=device)
        longest = max(end - start for start, end in pairwise(bounds))
        self._varlen_arguments = (starts, starts, longest, longest, DROPOUT, IS_CAUSAL)
        self._random_state: list[Tensor] = []

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return _MergedAttention.apply(query, keys, values, self)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp [N, heads]."""
        if self.on_cpu:
            output, lse = self._each_sequence(aten._scaled_dot_product_flash_attention_for_cpu, query, key, value)
            return output, lse
        output, lse, *self._random_state, _ = aten._flash_attention_forward(
            query, key, value, *self._varlen_arguments, False, scale=self.scale
        )
        return output, lse.T

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> list[Tensor]:
        """Given the output and log-sum-exp of a softmax over more keys, this is these keys' share of its gradient."""
        tensors = (grad, query, key, value, output)
        if self.on_cpu:
            return self._each_sequence(aten._scaled_dot_product_flash_attention_for_cpu_backward, *tensors, lse)
        return aten._flash_attention_backward(
            *tensors, lse.T.contiguous(), *self._varlen_arguments, *self._random_state, scale=self.scale
        )

    def _each_sequence(self, kernel: Callable, *tensors: Tensor) -> list[Tensor]:
        """The CPU kernels take one sequence a call, as [1, heads, length, ...]."""
        results = []
        for sequence in self._sequences:
            arguments = [tensor[None, sequence].transpose(1, 2) for tensor in tensors]
            outputs = kernel(*arguments, DROPOUT, IS_CAUSAL, scale=self.scale)
            results.append([output[0].transpose(0, 1) for output in outputs])
        return [torch.cat(parts) for parts in zip(*results, strict=True)]


class _MergedAttention(torch.autograd.Function):
    """Flash attention over step 0, merged with each position's own keys of the later steps.

    Flash kernels send no gradient through their log-sum-exp, so autograd over the merge would be wrong. Their backward
    pass is right when it is given the merged output and log-sum-exp instead of its own.

    query is [N, heads, d]; keys and values are [steps, N, kv_heads, d].
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, values: Tensor, flash: FlashUnroll) -> Tensor:
        by_key_head = (keys.shape[2], -1)
        output, lse = flash.forward(query, keys[0], values[0])
        output = output.float().unflatten(1, by_key_head)
        lse = lse.contiguous().unflatten(1, by_key_head)
        grouped_query = query.detach().unflatten(1, by_key_head)
        scores = []
        for key, value in zip(keys[1:].detach(), values[1:].detach(), strict=True):
            output, lse, score = flash.add_key(output, lse, grouped_query, key, value, flash.scale)
            scores.append(score)

        output = output.flatten(1, 2).to(query.dtype)
        ctx.flash = flash
        ctx.save_for_backward(query, keys, values, output, lse, *scores)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, keys, values, output, lse, *scores = (tensor.detach() for tensor in ctx.saved_tensors)
        flash = ctx.flash
        grad = grad.contiguous()
        grad_query, grad_key, grad_value = flash.backward(grad, query, keys[0], values[0], output, lse.flatten(1))
        grad_keys = [grad_key]
        grad_values = [grad_value]

        grouped = (tensor.unflatten(1, (keys.shape[2], -1)) for tensor in (grad_query.float(), grad, query, output))
        grad_query, *shared = grouped
        for score, key, value in zip(scores, keys[1:], values[1:], strict=True):
            grad_query, grad_key, grad_value = flash.key_gradients(
                grad_query, *shared, score - lse, key, value, flash.scale
            )
            grad_keys.append(grad_key)
            grad_values.append(grad_value)
        return grad_query.flatten(1, 2).to(query.dtype), torch.stack(grad_keys), torch.stack(grad_values), None


def _add_key(
    output: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp with one more key [N, kv_heads, d] for each query, and that key's score."""
    score = torch.linalg.vecdot(query.float(), key[:, :, None].float()) * scale
    lse = lse.logaddexp(score)
    return output.lerp(value[:, :, None].float(), (score - lse).exp()[..., None]), lse, score


def _key_gradients(
    grad_query: Tensor,
    grad: Tensor,
    query: Tensor,
    output: Tensor,
    log_weight: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """`grad_query` with that key's part added, and the gradients of the key and of its value."""
    weight = log_weight.exp()[..., None]
    grad = grad.float()
    grad_score = weight * (grad * (value[:, :, None] - output.float())).sum(-1, keepdim=True) * scale
    grad_key = (grad_score * query.float()).sum(2).to(key.dtype)
    return grad_query.addcmul(grad_score, key[:, :, None].float()), grad_key, (weight * grad).sum(2).to(key.dtype)


@cache
def _compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True)
