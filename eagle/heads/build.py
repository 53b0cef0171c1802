"""Making a head, and giving a new one its start from the target's weights."""

from typing import Any

import torch
from torch import Tensor

from eagle.heads.architecture import Architecture
from eagle.heads.base import Head
from eagle.heads.eagle1 import Eagle1
from eagle.heads.eagle3 import Eagle3
from eagle.target import Target


def build_head(arch: Architecture) -> Head:
    """The module alone, with random weights and no target."""
    return Eagle1(arch) if arch.kind == "eagle1" else Eagle3(arch)


@torch.no_grad()
def new_head(arch: Architecture, target: Target, counts: Tensor | None = None, random_output: bool = False) -> Head:
    """An fp32 head ready to train. `counts` [V] says how often each token is supervised."""
    head = build_head(arch).to(target.device)
    head.attach(target)
    counts = torch.zeros(arch.vocab_size) if counts is None else counts
    # The sort is stable, so unseen tokens fill up in id order, which for most tokenizers is by frequency.
    frequent = counts.argsort(descending=True, stable=True).to(target.device)
    kept = frequent[: arch.draft_vocab_size].sort().values
    head.d2t.copy_(kept - torch.arange(len(kept), device=target.device))

    if arch.own_embedding:
        table = target.embedding_table().float()
        head.embed_tokens.weight.copy_(table @ _principal_axes(table, arch.hidden_size))
    if isinstance(head, Eagle3) and not random_output:
        rows = target.output_weights()[0][kept].float()
        head.lm_head.weight.copy_(rows @ _principal_axes(rows, arch.hidden_size) if arch.narrow else rows)
        # The first logits then have a spread of about 1, whatever the scale of the target's rows.
        spread = head.lm_head.weight.var(0, correction=0).sum().sqrt()
        head.norm.get_parameter("weight").fill_(1 / spread if spread else 1)
    return head


def _principal_axes(rows: Tensor, count: int) -> Tensor:
    """[width, count]: the directions that keep the most of what tells the rows apart."""
    return torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -count:]


def describe_head(arch: Architecture) -> dict[str, Any]:
    """For reports. An embedding is only looked up, so it is not among the parameters."""
    with torch.device("meta"):
        sizes = [weight.numel() for name, weight in build_head(arch).named_parameters() if "embed_tokens" not in name]
    return {"kind": arch.kind, "hidden_size": arch.hidden_size, "parameters": sum(sizes)}
