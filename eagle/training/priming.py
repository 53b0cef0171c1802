"""A new EAGLE-3 head starts with the two attention patterns that it would otherwise spend long finding.

The token reaches such a head only through attention, so most key heads start by reading the newest token.
The last one starts as an induction head: it finds earlier places where the newest token stood, and proposes
what followed there. Only initial values change; the architecture and the checkpoint are ordinary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.heads.eagle3 import Eagle3
from eagle.training.batches import Packed

PRIMING_TOKENS = 8192
MATCH_GAIN, VALUE_GAIN, COPY_GAIN = 1.6, 0.5, 6.0


@torch.no_grad()
def prime_attention(head: Eagle3, batch: Packed) -> None:
    arch, attention = head.arch, head.get_submodule("layers.0.self_attn")
    width, size = arch.hidden_size, arch.head_dim
    query, key, value = (
        attention.get_parameter(f"{name}_proj.weight").view(arch.kv_heads, -1, size, 2 * width)[:, 0] for name in "qkv"
    )
    copiers = min(max(1, arch.kv_heads // 4), arch.kv_heads - 1)
    readers = arch.kv_heads - copiers
    embedded = _embed(head, head.target_ids())
    axes = _whitening(embedded)

    def code(count: int, step: int = 1, start: int = 0) -> Tensor:
        """[count, width]: from an embedding to numbers of unit variance that tell tokens apart."""
        return axes[(start + step * torch.arange(count)) % len(axes)]

    for index in range(readers):  # query and key are one code, so a token matches itself best
        query[index, :, :width] = key[index, :, :width] = code(size, readers, index)
        value[index, :, :width] = VALUE_GAIN * code(size, readers, index)

    if not copiers:
        return

    # Row j's feature holds token j, and its value token j + 1. The match uses the slow half of the rotary
    # dimensions, so that distance hardly disturbs it.
    slow = torch.cat([torch.arange(size // 4, size // 2), torch.arange(size - size // 4, size)])
    match = _write_token_to_state(head, batch, code(len(slow), 4))
    for number, index in enumerate(range(readers, arch.kv_heads)):
        query[index], key[index], value[index] = 0, 0, 0
        query[index, slow, :width] = MATCH_GAIN * match
        key[index, slow, width + torch.arange(len(slow))] = MATCH_GAIN
        value[index, :, :width] = VALUE_GAIN * (carried := code(size, copiers, number))
        rows = head.lm_head.weight
        towards = F.normalize((rows - rows.mean(0)).T @ embedded @ carried.T, dim=0)
        output = attention.get_parameter("o_proj.weight").view(width, arch.kv_heads, -1, size)
        output[:, index, 0] = towards * COPY_GAIN / copiers**0.5


def _write_token_to_state(head: Eagle3, batch: Packed, code: Tensor) -> Tensor:
    """Fit the first outputs of `fc` to this code of a feature's own token. Returns the code as fitted."""
    rows = (batch.positions > 0).nonzero()[:, 0]  # a first token's features are outliers
    features = head.normalise(batch.features[rows].float())
    wanted = _embed(head, batch.tokens[rows - 1]) @ code.T
    scale = wanted.square().mean(0).sqrt().clamp(min=0.1)
    low = features[:, : head.arch.target_hidden_size].double()
    gram = low.T @ low
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-9)
    fitted = torch.linalg.solve(gram, low.T @ (wanted / scale).double()).T * head.fc(features).std()
    head.fc.weight[: len(code)] = F.pad(fitted, (0, features.shape[1] - low.shape[1]))
    return code / scale[:, None]


def _embed(head: Eagle3, tokens: Tensor) -> Tensor:
    embedded = head.part("embed_tokens")(tokens).float().to(tokens.device)
    return F.rms_norm(embedded, embedded.shape[-1:], eps=head.arch.norm_eps)


def _whitening(rows: Tensor) -> Tensor:
    """[axes, width]: the rows' principal axes, strongest first, apart from the direction that all share."""
    common = F.normalize(rows.mean(0), dim=0)
    rest = rows - torch.outer(rows @ common, common)
    variances, axes = torch.linalg.eigh(rest.T @ rest / len(rest))
    real = variances > 1e-3 * variances.mean()
    return (axes[:, real] / variances[real].sqrt()).T.flip(0) if real.any() else axes.T
