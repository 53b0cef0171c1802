"""The operations that read a whole vocabulary of logits. Each is defined here in torch, and has a kernel for CPUs."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from eagle.backends import cpu
from eagle.backends.fallback import attempt, check_close
from eagle.backends.noise import gumbel

Function = TypeVar("Function", bound=Callable[..., Any])
MOST_RANKED = 64  # tokens that the kernel ranks; it inserts each one in a list


def _with_cpu_kernel(definition: Function) -> Function:
    """For logits on a CPU, the function of the same name in `cpu.logits` runs instead."""

    @wraps(definition)
    def run(logits: Tensor, *arguments: Any) -> Any:
        kernels = _cpu_kernels() if logits.is_cpu and logits.dtype == torch.float32 else None
        return (getattr(kernels, definition.__name__) if kernels else definition)(logits, *arguments)

    return run  # type: ignore[return-value]


@_with_cpu_kernel
def argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and the indices [..., count] of the best tokens, in order."""
    return (_likeliest if count <= MOST_RANKED else _likeliest.__wrapped__)(logits, count)  # type: ignore[attr-defined]


@_with_cpu_kernel
def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, indices = logits.topk(count)
    return (best - logits.logsumexp(-1, keepdim=True)).exp(), indices


@_with_cpu_kernel
def scale(logits: Tensor, temperature: Tensor) -> Tensor:
    """Divide by `temperature` [..., 1], and maybe in place. The best logit is moved to 0, so that none overflows."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature


@_with_cpu_kernel
def nucleus_floor(logits: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    """[..., 1]: the lowest logit of the best tokens that together have `top_p` of the mass at or above `floor`.

    The best logit of each row must be 0. `floor` and `top_p` broadcast to [..., 1].
    """
    best_first = logits.masked_fill(logits < floor, -torch.inf).sort(descending=True).values
    mass = best_first.softmax(-1)
    size = (mass.cumsum(-1) - mass < top_p).sum(-1, keepdim=True)
    return torch.where(top_p < 1, best_first.gather(-1, size.clamp(min=1) - 1).maximum(floor), floor)


@_with_cpu_kernel
def perturb(logits: Tensor, floor: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Add the Gumbel noise of `tokens` [n] to logits [..., n], maybe in place. Those below `floor` become -inf.

    The other arguments broadcast to [..., 1]. A row with a negative seed gets no noise.
    """
    noise = gumbel(seeds, positions, tokens) * (seeds >= 0)
    return (logits + noise).masked_fill(logits < floor, -torch.inf)


@cache
def _cpu_kernels() -> Any:
    """Their module, if they run here and give what the definitions do."""
    if not cpu.SUPPORTED:
        return None
    with attempt("Sampling", "its CPU kernels"):
        from eagle.backends.cpu import logits as kernels

        logits = torch.randn(2, 3, 101, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        logits -= logits.amax(-1, keepdim=True)
        floor = torch.tensor(-3.0, dtype=torch.float32)
        noise_keys = torch.arange(101), torch.tensor([7, -1])[:, None, None], torch.arange(3)[:, None]
        examples = {
            argmax: (),
            _likeliest: (4,),
            scale: (floor / -4,),
            nucleus_floor: (floor, floor / -4),
            perturb: (floor, *noise_keys),
        }
        for function, arguments in examples.items():
            found = getattr(kernels, function.__name__)(logits.clone(), *arguments)
            expected = function.__wrapped__(logits, *arguments)  # type: ignore[attr-defined]
            for own, defined in zip(found, expected, strict=True):
                check_close(own.clamp(min=-99), defined.clamp(min=-99), 1e-4)
        return kernels
    return None
