"""The tensors that we hand the CUDA kernels, checked without a GPU.

The kernels are replaced by their documented definitions, so this covers our layouts and not the kernels.
test_kernels.py runs the real ones where there is a GPU.
"""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from eagle.attention import AttentionMetadata, CacheSpans, LayerSpec, Span, UnrollAttention
from eagle.attention.dense import dense
from eagle.backends import flash, flash_unroll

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


def with_kvcache(q, k_cache, v_cache, *, cache_seqlens, block_table, softmax_scale, softcap, return_softmax_lse):
    """The names, shapes and checks are those in the source of flash-attn 2.7.0 and 2.8.3."""
    assert q.stride(-1) == k_cache.stride(-1) == v_cache.stride(-1) == block_table.stride(-1) == 1
    assert k_cache.shape == v_cache.shape == (len(k_cache), k_cache.shape[1], SPEC.kv_heads, q.shape[-1])
    assert k_cache.shape[1] % 256 == 0
    assert cache_seqlens.is_contiguous() and cache_seqlens.shape == block_table.shape[:1] == (len(q),)
    assert cache_seqlens.dtype == block_table.dtype == torch.int32
    assert isinstance(softcap, float) and return_softmax_lse
    results = []
    for query, pages, length in zip(q, block_table, cache_seqlens, strict=True):
        keys, values = (cache[pages].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        assert len(keys) == length
        results.append(definition(query, keys, values, softmax_scale))
    return map(torch.stack, zip(*results, strict=True))


@pytest.fixture(autouse=True)
def definitions(monkeypatch):
    for module in (flash, flash_unroll):
        monkeypatch.setattr(module, "aten", SimpleNamespace(_flash_attention_forward=varlen))
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_with_kvcache=with_kvcache))


@pytest.mark.parametrize("kernel", [flash.torch_flash_on_cuda, flash.flash_attn], ids=["torch", "flash_attn"])
@pytest.mark.parametrize("kind", ["one token", "tree", "tree in a graph", "ragged prefill"])
def test_the_prefix_calls_merge_to_the_dense_result(kernel, kind):
    torch.manual_seed(0)
    places = [Span(1024, 10, 256), Span(768, 0, 256), Span(0, 1, 256), Span(256, 300, 512)]
    spans = CacheSpans.of(places, SPEC.device)
    siblings = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]] * 4, dtype=torch.bool)
    metadata = {
        "one token": AttentionMetadata.causal(spans, [1] * 4),
        "tree": AttentionMetadata.masked(spans, siblings, siblings.sum(-1) - 1),
        "tree in a graph": AttentionMetadata.masked(spans.static(3), siblings, siblings.sum(-1) - 1),
        "ragged prefill": AttentionMetadata.causal(spans, [4, 9, 1, 2]),
    }[kind]
    arguments = (torch.randn(metadata.bounds[-1], 6, 8), *torch.randn(2, 2, 1280, 8), metadata, SPEC)
    torch.testing.assert_close(kernel(*arguments), dense(*arguments))


def test_the_packed_call_merges_to_the_dense_unroll():
    torch.manual_seed(0)
    bounds = [0, 4, 11]
    kernel = flash_unroll.FlashUnroll(bounds, SPEC.scale, SPEC.device)
    kernel.on_cpu = False
    attend = UnrollAttention(SPEC, bounds, kernel)
    reference = UnrollAttention(SPEC, bounds)
    for _ in range(3):
        step = [torch.randn(1, 11, heads, 8) for heads in (6, 2, 2)]
        torch.testing.assert_close(attend(*step), reference(*step))
