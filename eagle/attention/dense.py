"""The definition of attention, and the two kernels that need nothing but torch's public operations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.attention.cached import Kernel
from eagle.attention.metadata import AttentionMetadata, CacheSpans
from eagle.attention.spec import LayerSpec

# Up to this length, one padded call costs less than a call for each sequence.
LONGEST_PADDED = 128

# A kernel for a uniform pass, whose query and result are [B, S, heads, d].
BatchKernel = Callable[[Tensor, Tensor, Tensor, AttentionMetadata, LayerSpec], Tensor]


def dense_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    """Attention as it is defined, in fp32.

    query is [B, S, heads, d], keys and values are [B, kv_heads, T, d], and mask is [B, S, T]. Returns the output
    [B, S, heads, d] and the log-sum-exp of the scores [B, S, heads].
    """
    grouped = query.float().unflatten(2, (spec.kv_heads, -1))
    scores = torch.einsum("bskgd,bktd->bskgt", grouped, keys.float()) * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores.masked_fill(~mask[:, :, None, None], -torch.inf)
    lse = scores.logsumexp(-1)
    if spec.sinks is not None:
        lse = lse.logaddexp(spec.sinks.float().view(spec.kv_heads, -1))
    weights = (scores - lse[..., None]).exp()
    output = torch.einsum("bskgt,bktd->bskgd", weights, values.float())
    return output.flatten(2, 3), lse.flatten(2)


class KeyRange(NamedTuple):
    """T consecutive slots of each of B sequences."""

    slots: Tensor | slice  # [B, T]; a slice for a single sequence, which is then read without a copy
    offsets: Tensor  # [B, T]: each slot's distance from the end of its sequence's prefix, negative within the prefix

    @classmethod
    def of(cls, spans: CacheSpans, block_size: int, window: int | None = None) -> "KeyRange":
        """The prefixes and their blocks, without the start of them that no window reaches."""
        first = 0
        if window is not None and spans.on_host is not None:
            first = max(0, min(span.length for span in spans.on_host) + 1 - window)
        end = spans.max_length + block_size
        lengths = spans.lengths[:, None]
        offsets = torch.arange(first, end, device=lengths.device) - lengths
        if spans.on_host is not None and len(spans.on_host) == 1:
            start = spans.on_host[0].start
            return cls(slice(start + first, start + end), offsets)
        # Padding repeats a sequence's own last slot, since another's NaN would pass through any mask.
        own = (lengths + offsets.clamp(max=block_size - 1)).clamp(min=0)
        return cls(spans.starts[:, None] + own, offsets)

    def read(self, cached: Tensor) -> Tensor:
        """A layer's keys or values [kv_heads, slots, d] -> [B, kv_heads, T, d]."""
        if isinstance(self.slots, slice):
            return cached[None, :, self.slots]
        return cached.index_select(1, self.slots.flatten()).unflatten(1, self.slots.shape).transpose(0, 1)


def visible_keys(metadata: AttentionMetadata, window: int | None) -> tuple[KeyRange, Tensor]:
    """The slots that a uniform pass reads, and the mask [B, S, T] that is true where a query sees one."""
    block_mask, depths = metadata.block
    queries = block_mask.shape[1]
    key_range = KeyRange.of(metadata.spans, metadata.block_size, window)
    offsets = key_range.offsets
    in_prefix = offsets < 0
    block_index = offsets.clamp(0, metadata.block_size - 1)
    in_block = block_mask.gather(2, block_index[:, None].expand(-1, queries, -1)) & (offsets == block_index)[:, None]
    mask = in_prefix[:, None] | in_block
    if window is not None:
        key_depths = torch.where(in_prefix, offsets, depths.gather(1, block_index))
        mask &= depths[:, -queries:, None] - key_depths[:, None] < window
    return key_range, mask


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as a bias. It avoids -inf, for which the CPU flash kernel returns a wrong log-sum-exp."""
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)


def for_any_pass(kernel: BatchKernel, pads_keys: bool = True) -> Kernel:
    """Extend a kernel for uniform passes to all passes, by running it on one sequence at a time where needed.

    A kernel that `pads_keys` to the longest sequence also runs that way on long sequences, so that each is attended
    over its own length.
    """

    def run(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
        batch_size = len(metadata.counts)
        is_long = pads_keys and metadata.spans.on_host is not None and metadata.spans.max_length > LONGEST_PADDED
        if batch_size == 1 or (metadata.uniform and not is_long):
            output = kernel(query.unflatten(0, (batch_size, -1)), keys, values, metadata, spec)
            return output.flatten(0, 1).contiguous()
        return torch.cat([kernel(query[None, own], keys, values, one, spec)[0] for own, one in metadata.each_sequence])

    return run


@for_any_pass
def dense(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """The reference that every other kernel is checked against."""
    key_range, mask = metadata.memo(("mask", spec.window), lambda: visible_keys(metadata, spec.window))
    output, _ = dense_attention(query, key_range.read(keys), key_range.read(values), mask, spec)
    return output.to(query.dtype)


@for_any_pass
def sdpa(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """One masked call of torch's attention. It has no soft cap and no sinks."""
    batch_size, queries, heads, head_dim = query.shape
    group = heads // spec.kv_heads

    def range_and_bias() -> tuple[KeyRange, Tensor]:
        key_range, mask = visible_keys(metadata, spec.window)
        return key_range, additive(mask, query.dtype).repeat_interleave(group, 1)[:, None]

    key_range, bias = metadata.memo(("bias", spec.window, group), range_and_bias)
    # The query heads that share a key head become extra queries, so that each key is read once.
    by_key_head = query.reshape(batch_size, queries, spec.kv_heads, -1).transpose(1, 2)
    folded = by_key_head.reshape(batch_size, spec.kv_heads, -1, head_dim)
    output = F.scaled_dot_product_attention(
        folded, key_range.read(keys), key_range.read(values), bias, scale=spec.scale
    )
    return output.reshape(by_key_head.shape).transpose(1, 2).reshape(query.shape)
