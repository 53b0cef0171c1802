"""Losses per supervised token. A function added to a table here can be named in `train.losses`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


# Token losses take the head's log-probabilities [..., Vd] and the teacher's probabilities, both in fp32.


def soft_cross_entropy(log_q: Tensor, p: Tensor) -> Tensor:
    return -torch.linalg.vecdot(log_q, p)


def kl(log_q: Tensor, p: Tensor) -> Tensor:
    return soft_cross_entropy(log_q, p) - torch.special.entr(p).sum(-1)


def total_variation(log_q: Tensor, p: Tensor) -> Tensor:
    """One minus the rate at which a sampled draft token is accepted."""
    return 1 - log_q.exp().clamp(max=p).sum(-1)


def lk(log_q: Tensor, p: Tensor) -> Tensor:
    """KL while acceptance is low, total variation once it is high (arXiv 2602.23881)."""
    rejected = total_variation(log_q, p)
    weight = torch.exp(-3 * (1 - rejected.detach()))
    return weight * kl(log_q, p) + (1 - weight) * rejected


def greedy_cross_entropy(log_q: Tensor, p: Tensor) -> Tensor:
    """Against the teacher's likeliest token, the only one that greedy decoding accepts."""
    return -log_q.gather(-1, p.argmax(-1, keepdim=True).expand(*log_q.shape[:-1], 1))[..., 0]


# Feature losses take the head's output [..., H] and the target's final feature.


def regression(output: Tensor, feature: Tensor) -> Tensor:
    return F.smooth_l1_loss(output, feature.expand_as(output), reduction="none").mean(-1)


TOKEN_LOSSES: dict[str, Loss] = {
    "soft_ce": soft_cross_entropy,
    "kl": kl,
    "tv": total_variation,
    "lk": lk,
    "greedy_ce": greedy_cross_entropy,
}
FEATURE_LOSSES: dict[str, Loss] = {"regression": regression}
