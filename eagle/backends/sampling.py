"""The operations that read a whole vocabulary of logits. Each is defined here in torch, and has faster kernels."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from eagle.backends import cpu, cuda
from eagle.backends.fallback import attempt, check_close
from eagle.backends.noise import add_noise

MOST_RANKED = 64  # tokens that a kernel ranks; it finds them one by one
DEFINITIONS: dict[str, Callable[..., Any]] = {}


def _with_kernels[Function: Callable[..., Any]](definition: Function) -> Function:
    """The function of the same name in `cpu.logits` or `cuda.logits` runs instead, where there is one."""
    DEFINITIONS[definition.__name__] = definition

    @wraps(definition)
    def run(logits: Tensor, *arguments: Any) -> Any:
        kernels = _kernels(logits.device) if logits.dtype == torch.float32 else None
        return getattr(kernels, definition.__name__, definition)(logits, *arguments)

    return cast(Function, run)


@_with_kernels
def argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The probabilities and the indices [..., count] of the best tokens, in order."""
    return (_likeliest if count <= MOST_RANKED else DEFINITIONS["_likeliest"])(logits, count)


@_with_kernels
def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, indices = logits.topk(count)
    return (best - logits.logsumexp(-1, keepdim=True)).exp(), indices


@_with_kernels
def scale(logits: Tensor, temperature: Tensor) -> Tensor:
    """Divide by `temperature` [..., 1], and maybe in place. The best logit is moved to 0, so that none overflows."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature


@_with_kernels
def nucleus_floor(logits: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    """[..., 1]: the lowest logit of the best tokens that together have `top_p` of the mass at or above `floor`.

    The best logit of each row must be 0. `floor` and `top_p` broadcast to [..., 1].
    """
    best_first = logits.masked_fill(logits < floor, -torch.inf).sort(descending=True).values
    mass = best_first.softmax(-1)
    size = (mass.cumsum(-1) - mass < top_p).sum(-1, keepdim=True)
    return torch.where(top_p < 1, best_first.gather(-1, size.clamp(min=1) - 1).maximum(floor), floor)


@_with_kernels
def perturb(logits: Tensor, floor: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Add the Gumbel noise of `tokens` [n] to logits [..., n], maybe in place. Those below `floor` become -inf.

    The other arguments broadcast to [..., 1]. A row with a negative seed gets no noise.
    """
    return add_noise(logits, floor, tokens, seeds, positions)


@cache
def _kernels(device: torch.device) -> Any:
    """The device's module of kernels, if they run here and give what the definitions do."""
    if not (cpu.SUPPORTED if device.type == "cpu" else cuda.has_triton(device)):
        return None
    with attempt("Sampling", "its kernels"):
        kernels = import_module(f"eagle.backends.{device.type}.logits")
        logits = torch.randn(2, 3, 101, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(device)
        logits -= logits.amax(-1, keepdim=True)
        floor = logits.new_full((), -3.0)
        noise_keys = torch.arange(101), torch.tensor([7, -1])[:, None, None], torch.arange(3)[:, None]
        examples = {
            "argmax": (),
            "_likeliest": (4,),
            "scale": (floor / -4,),
            "nucleus_floor": (floor, floor / -4),
            "perturb": (floor, *(key.to(device) for key in noise_keys)),
        }
        for name in examples.keys() & vars(kernels).keys():
            found = getattr(kernels, name)(logits.clone(), *examples[name])
            for own, defined in zip(found, DEFINITIONS[name](logits, *examples[name]), strict=True):
                check_close(own.clamp(min=-99), defined.clamp(min=-99), 1e-4)
        return kernels
    return None
