"""Losses for each supervised token. A registered one can be named in `train.losses`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.errors import UserError
from eagle.plugins import Registry

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss(NamedTuple):
    """A function that returns one value for each step and token, [steps, tokens]. All tensors are fp32.

    - On "tokens" it takes the head's log-probabilities [steps, tokens, draft vocabulary], and the teacher's
      probabilities [tokens, draft vocabulary]. It is called on a few tokens at a time.
    - On "features" it takes the head's output [steps, tokens, H], and the target's final state [tokens, H].
    """

    function: LossFunction
    on: Literal["tokens", "features"] = "tokens"


LOSSES: Registry[Loss] = Registry("loss")


def register_loss(name: str, on: Literal["tokens", "features"] = "tokens") -> Callable[[LossFunction], LossFunction]:
    """A function decorator, after which `train.losses.NAME=WEIGHT` adds that loss."""
    if on not in ("tokens", "features"):
        raise UserError(f'a loss is on "tokens" or on "features", not on {on!r}')

    def register(function: LossFunction) -> LossFunction:
        LOSSES.add(name, Loss(function, on), defined_by=function)
        return function

    return register


@register_loss("soft_ce")
def soft_cross_entropy(log_q: Tensor, p: Tensor) -> Tensor:
    return -torch.linalg.vecdot(log_q, p)


@register_loss("kl")
def kl(log_q: Tensor, p: Tensor) -> Tensor:
    return soft_cross_entropy(log_q, p) - torch.special.entr(p).sum(-1)


@register_loss("tv")
def total_variation(log_q: Tensor, p: Tensor) -> Tensor:
    """One minus the rate at which a sampled draft token is accepted."""
    return 1 - log_q.exp().clamp(max=p).sum(-1)


@register_loss("lk")
def lk(log_q: Tensor, p: Tensor) -> Tensor:
    """KL while acceptance is low, and total variation once it is high (arXiv 2602.23881)."""
    rejected = total_variation(log_q, p)
    weight = torch.exp(-3 * (1 - rejected.detach()))
    return weight * kl(log_q, p) + (1 - weight) * rejected


@register_loss("greedy_ce")
def greedy_cross_entropy(log_q: Tensor, p: Tensor) -> Tensor:
    """Against the teacher's likeliest token, the only one that greedy decoding accepts."""
    likeliest = p.argmax(-1, keepdim=True).expand(*log_q.shape[:-1], 1)
    return -log_q.gather(-1, likeliest)[..., 0]


@register_loss("regression", on="features")
def regression(output: Tensor, final: Tensor) -> Tensor:
    return F.smooth_l1_loss(output, final.expand_as(output), reduction="none").mean(-1)
