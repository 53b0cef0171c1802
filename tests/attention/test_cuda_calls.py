"""The tensors that we hand the CUDA kernels, checked without a GPU.

The kernels are replaced by their documented definitions, so this covers our layouts and not the kernels.
test_kernels.py runs the real ones where there is a GPU.
"""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from eagle.attention import LayerSpec, UnrollAttention, flash, kernels
from eagle.attention.layout import Layout

SPEC = LayerSpec(2, 8, 0.3, torch.float32, torch.device("cpu"))


def definition(query, key, value, scale, causal=False):
    """[length, heads, d] each -> output [length, heads, d] and log-sum-exp [heads, length], +inf with no keys."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1) if causal else scores
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1).nan_to_num(neginf=torch.inf)


def varlen(*arguments, scale, seqused_k=None):
    query, key, value, query_starts, key_starts, _, _, _, causal, _ = arguments
    used = key_starts.diff() if seqused_k is None else seqused_k
    assert query_starts.dtype == key_starts.dtype == used.dtype == torch.int32
    # The real operator checks the arguments against its schema and gives the shapes of its results.
    on_meta = [part.to("meta") if torch.is_tensor(part) else part for part in arguments]
    assert torch.ops.aten._flash_attention_forward(*on_meta, scale=scale)[0].shape == query.shape
    spans = zip(pairwise(query_starts), key_starts, used, strict=False)
    parts = [definition(query[a:b], key[c : c + n], value[c : c + n], scale, causal) for (a, b), c, n in spans]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts], 1), "rng", "unused", "mask"


def with_kvcache(q, k_cache, v_cache, *, cache_seqlens, softmax_scale, softcap, return_softmax_lse):
    """The names, shapes and checks are those in the source of flash-attn 2.7.0 and 2.8.3."""
    assert q.stride(-1) == v_cache.stride(-1) == 1 and isinstance(softcap, float)
    assert k_cache.shape == v_cache.shape == (len(q), k_cache.shape[1], SPEC.kv_heads, q.shape[-1])
    assert cache_seqlens.is_contiguous() and cache_seqlens.shape == (len(q),)
    assert (cache_seqlens.dtype, k_cache.stride(-1), return_softmax_lse) == (torch.int32, 1, True)
    rows = zip(q, k_cache, v_cache, cache_seqlens, strict=True)
    return map(
        torch.stack, zip(*(definition(query, k[:n], v[:n], softmax_scale) for query, k, v, n in rows), strict=True)
    )


@pytest.fixture(autouse=True)
def definitions(monkeypatch):
    monkeypatch.setattr(flash, "aten", SimpleNamespace(_flash_attention_forward=varlen))
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_with_kvcache=with_kvcache))


@pytest.mark.parametrize("prefix", [flash.cuda_prefix, flash.flash_attn_prefix])
@pytest.mark.parametrize("nodes", [1, 3])
def test_the_prefix_calls_merge_to_the_dense_result(prefix, nodes):
    torch.manual_seed(0)
    siblings = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool)[:nodes, :nodes]
    arguments = (
        torch.randn(4, nodes, 6, 8),
        *torch.randn(2, 4, 2, 16, 8),
        Layout(torch.tensor([10, 0, 1, 5]), siblings.expand(4, -1, -1), 0, 10),
        SPEC,
    )
    torch.testing.assert_close(kernels.split(prefix, *arguments), kernels.dense(*arguments))


def test_the_packed_call_merges_to_the_dense_unroll():
    torch.manual_seed(0)
    attend, dense = (UnrollAttention([SPEC], [0, 4, 11], dense) for dense in (False, True))
    attend._flash.on_cpu = False
    for _ in range(3):
        step = [torch.randn(1, 11, heads, 8) for heads in (6, 2, 2)]
        torch.testing.assert_close(attend(*step), dense(*step))
