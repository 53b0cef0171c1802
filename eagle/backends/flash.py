"""Flash kernels over a cache: the flash-attn package's, and torch's own for CUDA and CPU.

They take no tree mask. So the prefix goes through flash, the small block is done densely, and the two results are
merged by their log-sum-exp.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CacheSpans, LayerSpec
from eagle.attention.dense import KeyRange, additive, dense_attention, for_any_pass

aten = torch.ops.aten

PAGE_SLOTS = 256  # flash-attn reads a cache in pages of this size, so on a GPU every extent is made of whole pages

# All queries [B, S, heads, d] over their sequence's prefix: the output [B, S, heads, d] and log-sum-exp [B, S, heads].
PrefixKernel = Callable[[Tensor, Tensor, Tensor, AttentionMetadata, LayerSpec], tuple[Tensor, Tensor]]


def runs_on_gpu(device: torch.device, dtype: torch.dtype) -> bool:
    """FlashAttention-2 needs Ampere or later, and 16 bits."""
    return device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] >= 8


def prefix_and_block(
    prefix_kernel: PrefixKernel,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: AttentionMetadata,
    spec: LayerSpec,
) -> Tensor:
    """Attention for a uniform pass, whose query is [B, S, heads, d]."""
    spans = metadata.spans
    if metadata.block_size == 1 and spec.sinks is None:  # a lone token is just the end of a longer prefix
        longer = metadata.memo("longer", lambda: AttentionMetadata.causal(_one_longer(spans), metadata.counts))
        return prefix_kernel(query, keys, values, longer, spec)[0]

    block = metadata.memo("block", lambda: _block_range(metadata))
    output, lse = dense_attention(query, block.read(keys), block.read(values), metadata.block[0], spec)
    if spans.max_length:  # with no keys at all, the CPU kernel kills the process
        prefix_output, prefix_lse = prefix_kernel(query, keys, values, metadata, spec)
        # The kernels disagree on the log-sum-exp of an empty prefix: +inf in one, very negative in another.
        is_empty = metadata.memo("empty", lambda: spans.lengths[:, None, None] == 0)
        prefix_share = torch.sigmoid(prefix_lse - lse).masked_fill(is_empty, 0)
        output = output.lerp(prefix_output.float(), prefix_share[..., None])
    return output.to(query.dtype)


def flash_attn_prefix(
    query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    """The cache is given as a paged one, in which each sequence's pages happen to be consecutive."""
    from flash_attn import flash_attn_with_kvcache

    spans = metadata.spans
    key_pages = keys.unflatten(1, (-1, PAGE_SLOTS)).permute(1, 2, 0, 3)  # [pages, PAGE_SLOTS, kv_heads, d]
    value_pages = values.unflatten(1, (-1, PAGE_SLOTS)).permute(1, 2, 0, 3)

    def page_table_and_lengths() -> tuple[Tensor, Tensor]:
        steps = torch.arange(-(-spans.max_length // PAGE_SLOTS), device=query.device)
        table = spans.starts[:, None] // PAGE_SLOTS + steps
        return table.clamp(max=len(key_pages) - 1).int(), spans.lengths.int()

    page_table, lengths = metadata.memo("pages", page_table_and_lengths)
    output, lse = flash_attn_with_kvcache(
        query,
        key_pages,
        value_pages,
        cache_seqlens=lengths,
        block_table=page_table,
        softmax_scale=spec.scale,
        softcap=spec.softcap or 0.0,
        return_softmax_lse=True,
    )
    return output, lse.transpose(1, 2)


def cuda_prefix(
    query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    """torch's kernel takes a start and a length for each run of keys. Each key head of each sequence is one run."""
    batch_size, queries, _, head_dim = query.shape
    kv_heads, slots, _ = keys.shape
    spans = metadata.spans

    def runs() -> tuple[Tensor, Tensor, Tensor]:
        query_starts = torch.arange(batch_size * kv_heads + 1, device=query.device) * queries
        key_starts = (spans.starts[:, None] + torch.arange(kv_heads, device=query.device) * slots).flatten()
        key_starts = torch.nn.functional.pad(key_starts, (0, 1), value=kv_heads * slots)
        return query_starts.int(), key_starts.int(), spans.lengths.int().repeat_interleave(kv_heads)

    query_starts, key_starts, key_lengths = metadata.memo(("runs", kv_heads), runs)
    dropout, is_causal, debug_mask = 0.0, False, False
    output, lse, *_ = aten._flash_attention_forward(
        query.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(0, 2).contiguous(),
        keys.view(-1, 1, head_dim),
        values.view(-1, 1, head_dim),
        query_starts,
        key_starts,
        queries,
        spans.max_length,
        dropout,
        is_causal,
        debug_mask,
        scale=spec.scale,
        seqused_k=key_lengths,
    )
    output = output.view(batch_size, kv_heads, queries, -1).transpose(1, 2).reshape(query.shape)
    return output, lse.view(-1, batch_size, kv_heads, queries).permute(1, 3, 2, 0).flatten(2)


def cpu_prefix(
    query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    def range_and_bias() -> tuple[KeyRange, Tensor]:
        prefixes = KeyRange.of(metadata.spans, block_size=0)
        return prefixes, additive(prefixes.offsets[:, None, None] < 0, query.dtype)

    prefixes, bias = metadata.memo("prefixes", range_and_bias)
    output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        query.contiguous().transpose(1, 2), prefixes.read(keys), prefixes.read(values), attn_mask=bias, scale=spec.scale
    )
    return output.transpose(1, 2), lse.transpose(1, 2)


flash_attn = for_any_pass(partial(prefix_and_block, flash_attn_prefix), pads_keys=False)
torch_flash_on_cuda = for_any_pass(partial(prefix_and_block, cuda_prefix), pads_keys=False)
torch_flash_on_cpu = for_any_pass(partial(prefix_and_block, cpu_prefix))


def torch_flash(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    kernel = torch_flash_on_cpu if query.is_cpu else torch_flash_on_cuda
    return kernel(query, keys, values, metadata, spec)


def _block_range(metadata: AttentionMetadata) -> KeyRange:
    spans = metadata.spans
    offsets = torch.arange(metadata.block_size, device=spans.starts.device).expand(len(spans.starts), -1)
    return KeyRange((spans.starts + spans.lengths)[:, None] + offsets, offsets)


def _one_longer(spans: CacheSpans) -> CacheSpans:
    """The spans with their first scratch slot counted as cached. They are only read."""
    return spans._replace(lengths=spans.lengths + 1, max_length=spans.max_length + 1)
