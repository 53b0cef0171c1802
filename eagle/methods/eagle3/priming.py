"""A new EAGLE-3 head starts with the two attention patterns that it would otherwise spend long finding.

The token reaches such a head only through attention, so most key heads start by reading the newest token. The others
start as induction heads: they find earlier places where the newest token stood, and propose what followed there. Only
initial values change; the architecture and the checkpoint are ordinary.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.methods.batch import PackedBatch

if TYPE_CHECKING:
    from eagle.methods.eagle3.head import Eagle3

PRIMING_TOKENS = 8192
MATCH_GAIN, VALUE_GAIN, COPY_GAIN = 1.6, 0.5, 6.0


@torch.no_grad()
def prime_attention(head: "Eagle3", batch: PackedBatch) -> None:
    arch = head.arch
    width = arch.hidden_size
    head_dim = arch.head_dim
    attention = head.get_submodule("layers.0.self_attn")

    def first_of_each_group(name: str) -> Tensor:
        """[kv_heads, head_dim, 2 * width], whose first `width` inputs are the embedding."""
        return attention.get_parameter(f"{name}_proj.weight").view(arch.kv_heads, -1, head_dim, 2 * width)[:, 0]

    query, key, value = (first_of_each_group(name) for name in "qkv")
    induction_heads = min(max(1, arch.kv_heads // 4), arch.kv_heads - 1)
    reading_heads = arch.kv_heads - induction_heads
    embedded = _embed(head, head.target_ids())
    axes = _whitening_axes(embedded)

    def token_code(count: int, step: int = 1, start: int = 0) -> Tensor:
        """[count, width]: maps an embedding to numbers of unit variance that tell tokens apart."""
        return axes[(start + step * torch.arange(count)) % len(axes)]

    for index in range(reading_heads):
        code = token_code(head_dim, reading_heads, index)
        query[index, :, :width] = code  # query and key are one code, so a token matches itself best
        key[index, :, :width] = code
        value[index, :, :width] = VALUE_GAIN * code
    if not induction_heads:
        return

    # Position j's feature holds token j, and its embedding token j + 1. The match uses the slow half of the rotary
    # dimensions, so that distance hardly disturbs it.
    slow = torch.cat([torch.arange(head_dim // 4, head_dim // 2), torch.arange(head_dim - head_dim // 4, head_dim)])
    match_code = _write_token_to_state(head, batch, token_code(len(slow), step=4))
    output = attention.get_parameter("o_proj.weight").view(width, arch.kv_heads, -1, head_dim)
    centred_output_layer = head.lm_head.weight - head.lm_head.weight.mean(0)
    for number, index in enumerate(range(reading_heads, arch.kv_heads)):
        for projection in (query, key, value):
            projection[index] = 0
        query[index, slow, :width] = MATCH_GAIN * match_code
        key[index, slow, width + torch.arange(len(slow))] = MATCH_GAIN
        copied_code = token_code(head_dim, induction_heads, number)
        value[index, :, :width] = VALUE_GAIN * copied_code
        towards_its_logit = F.normalize(centred_output_layer.T @ embedded @ copied_code.T, dim=0)
        output[:, index, 0] = towards_its_logit * COPY_GAIN / induction_heads**0.5


def _write_token_to_state(head: "Eagle3", batch: PackedBatch, code: Tensor) -> Tensor:
    """Fit the first outputs of `fc` to this code of a feature's own token, by ridge regression on the lowest tap.

    Returns the code as it was fitted.
    """
    indices = (batch.positions > 0).nonzero()[:, 0]  # a first token's features are outliers
    features = head.normalise(batch.features[indices].float())
    wanted = _embed(head, batch.tokens[indices - 1]) @ code.T
    scale = wanted.square().mean(0).sqrt().clamp(min=0.1)
    lowest_tap = features[:, : head.arch.target_hidden_size].double()
    gram = lowest_tap.T @ lowest_tap
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-9)
    fitted = torch.linalg.solve(gram, lowest_tap.T @ (wanted / scale).double()).T * head.fc(features).std()
    head.fc.weight[: len(code)] = F.pad(fitted, (0, features.shape[1] - lowest_tap.shape[1]))
    return code / scale[:, None]


def _embed(head: "Eagle3", tokens: Tensor) -> Tensor:
    embedded = head.embed(tokens)
    return F.rms_norm(embedded, embedded.shape[-1:], eps=head.arch.norm_eps)


def _whitening_axes(vectors: Tensor) -> Tensor:
    """[axes, width]: the vectors' principal axes, strongest first, apart from the direction that all of them share."""
    common = F.normalize(vectors.mean(0), dim=0)
    rest = vectors - torch.outer(vectors @ common, common)
    variances, axes = torch.linalg.eigh(rest.T @ rest / len(rest))
    is_real = variances > 1e-3 * variances.mean()
    if not is_real.any():
        return axes.T
    return (axes[:, is_real] / variances[is_real].sqrt()).T.flip(0)
