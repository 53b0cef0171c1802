"""Flash attention over a ragged cache in Triton, causal or under any mask, as `AttentionMetadata` defines it.

No library's kernel takes both a tree mask and each sequence's own place in a cache. The queries that share a key head
are the rows of one product. A round has too few rows to fill a GPU, so each sequence's keys are split among several
programs, and a second kernel merges their results. The kernels read the lengths, so one graph serves any of them.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.attention import AttentionMetadata, CachedAttention, LayerSpec, upload

LOG2_E = math.log2(math.e)
HIDDEN = tl.constexpr(-1e30)  # the score of a key that a query does not see
MOST_SPLITS = 32


class TritonAttention(CachedAttention):
    """It writes keys and values with one kernel."""

    def write(self, key: Tensor, value: Tensor) -> None:
        _, kv_heads, slots, head_dim = self.storage.shape
        with _on(key):
            _write[(key.shape[1], kv_heads)](
                key.contiguous(), value.contiguous(), self.storage, self.metadata.slots, slots,
                kv_heads, head_dim, triton.next_power_of_2(head_dim), num_warps=1,
            )  # fmt: skip


def attend(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """The attention kernel `triton`."""
    tokens, heads, head_dim = query.shape
    query = query.contiguous()
    group = heads // spec.kv_heads
    block_dim = max(16, triton.next_power_of_2(head_dim))
    block_rows, block_keys, warps, stages = _block_sizes(max(metadata.counts) * group, block_dim * query.itemsize)
    row_blocks = triton.cdiv(max(metadata.counts) * group, block_rows)
    key_heads = len(metadata.counts) * spec.kv_heads
    most_keys = min(metadata.spans.max_length, spec.window or math.inf) + metadata.block_size
    splits = min(_programs(query.device) // (key_heads * row_blocks), triton.cdiv(most_keys, block_keys), MOST_SPLITS)
    splits = max(splits, 1)

    out = torch.empty_like(query)
    is_merged = splits > 1 or spec.sinks is not None
    parts = query.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32) if is_merged else out
    lse = query.new_empty(tokens, heads, splits, dtype=torch.float32) if is_merged else None
    bounds = None if metadata.uniform else metadata.memo("bounds", lambda: upload(metadata.bounds, query.device))
    with _on(query):
        _attend[(key_heads, row_blocks, splits)](
            query, keys, values, parts, lse,
            metadata.spans.starts, metadata.spans.lengths, bounds, metadata.mask, metadata.depths,
            keys.shape[1], metadata.counts[0], metadata.block_size, spec.scale * LOG2_E,
            spec.kv_heads, group, head_dim, spec.window, spec.softcap and spec.softcap * LOG2_E,
            block_rows, block_keys, block_dim, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        if is_merged:
            _merge[(tokens * heads,)](
                parts, lse, spec.sinks, out, splits, heads, head_dim, triton.next_power_of_2(splits), block_dim,
                num_warps=2,
            )  # fmt: skip
    return out


def _block_sizes(rows: int, vector_bytes: int) -> tuple[int, int, int, int]:
    """Rows and keys at a time, warps, and pipeline stages. Wide heads get smaller blocks, which fit the registers."""
    if vector_bytes > 256:
        return 16, 32 if vector_bytes <= 512 else 16, 4, 2
    if rows >= 512:
        return 128, 64, 8, 2
    return (16 if rows <= 16 else 32), 64, 4, 3


@cache
def _programs(device: torch.device) -> int:
    """How many keep the GPU busy."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16


def _on(tensor: Tensor) -> torch.cuda.device_of:
    """Triton launches on the current device."""
    return torch.cuda.device_of(tensor)


@triton.jit(do_not_specialize=["cache_slots"])
def _write(
    key, value, storage, slots, cache_slots,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM)
    in_head = dims < HEAD_DIM
    source = (token * KV_HEADS + head) * HEAD_DIM + dims
    place = storage + (head * cache_slots + tl.load(slots + token)) * HEAD_DIM + dims
    tl.store(place, tl.load(key + source, in_head), in_head)
    tl.store(place + cache_slots.to(tl.int64) * KV_HEADS * HEAD_DIM, tl.load(value + source, in_head), in_head)


@triton.jit
def _add_keys(sums, largest, total, queries, keys, values, is_seen, scale, SOFTCAP: tl.constexpr):
    """One step of the running softmax, in base 2. With `is_seen` None, every query sees every key."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    if SOFTCAP:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    if is_seen is not None:
        scores = tl.where(is_seen, scores, 2 * HIDDEN)
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    rescale = tl.exp2(largest - new_largest)
    weights = tl.exp2(scores - new_largest[:, None])
    sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None], input_precision="ieee")
    return sums, new_largest, total * rescale + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["cache_slots", "uniform_count", "block_size"])
def _attend(
    query, keys, values, out, lse,
    starts, lengths, bounds, mask, depths,
    cache_slots, uniform_count, block_size, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One block of one key head's rows, over one split of its sequence's keys. Slots count from that one's start."""
    sequence = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_ROWS  # the last rows of a prompt have most to do
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    if bounds is None:
        first_token = sequence * uniform_count
        count = uniform_count
    else:
        first_token = tl.load(bounds + sequence).to(tl.int32)
        count = tl.load(bounds + sequence + 1).to(tl.int32) - first_token
    if first_row >= count * GROUP:
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    own = tl.minimum(rows // GROUP, count - 1)  # each row's token, among its sequence's
    vectors = ((first_token + own).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = dims < HEAD_DIM
    queries = tl.load(query + vectors[:, None] * HEAD_DIM + dims, in_head, 0.0)

    # Every row sees the slots before `seen_by_all`, as far as its window goes, and none sees one from `end` on.
    length = tl.load(lengths + sequence).to(tl.int32)
    if mask is None:
        positions = length + own
        seen_by_all = length + first_row // GROUP
        end = length + tl.minimum((first_row + BLOCK_ROWS - 1) // GROUP + 1, count)
    else:
        positions = length + tl.load(depths + (sequence + 1) * block_size - count + own).to(tl.int32)
        seen_by_all = length
        end = length + block_size
    begin = 0
    if WINDOW:
        begin = tl.maximum(tl.minimum(tl.min(positions) + 1 - WINDOW, seen_by_all), 0)
    share = tl.cdiv(tl.cdiv(end - begin, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    steps = tl.arange(0, BLOCK_KEYS)
    first_vector = kv_head.to(tl.int64) * cache_slots + tl.load(starts + sequence)
    keys += first_vector * HEAD_DIM
    values += first_vector * HEAD_DIM
    sums = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    largest = tl.full([BLOCK_ROWS], HIDDEN, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)

    unmasked_end = begin + tl.maximum(tl.minimum(seen_by_all, end) - begin, 0) // BLOCK_KEYS * BLOCK_KEYS
    for start in range(begin, unmasked_end, BLOCK_KEYS):
        slots = start + steps
        places = slots[:, None] * HEAD_DIM + dims
        own_keys = tl.load(keys + places, in_head, 0.0)
        own_values = tl.load(values + places, in_head, 0.0)
        is_seen = positions[:, None] - slots[None, :] < WINDOW if WINDOW else None
        sums, largest, total = _add_keys(sums, largest, total, queries, own_keys, own_values, is_seen, scale, SOFTCAP)

    for start in tl.range(unmasked_end, end, BLOCK_KEYS, num_stages=1):
        slots = start + steps
        places = slots[:, None] * HEAD_DIM + dims
        exists = slots < end
        own_keys = tl.load(keys + places, exists[:, None] & in_head, 0.0)
        own_values = tl.load(values + places, exists[:, None] & in_head, 0.0)
        if mask is None:
            key_positions = slots
            sees = slots[None, :] <= positions[:, None]
        else:
            in_block = exists & (slots >= length)
            key_depths = tl.load(depths + sequence * block_size + slots - length, in_block, 0).to(tl.int32)
            key_positions = tl.where(in_block, length + key_depths, slots)
            flags = mask + ((first_token + own) * block_size)[:, None] + (slots - length)[None, :]
            sees = tl.load(flags, in_block[None, :], 1) != 0
        sees &= exists[None, :]
        if WINDOW:
            sees &= positions[:, None] - key_positions[None, :] < WINDOW
        sums, largest, total = _add_keys(sums, largest, total, queries, own_keys, own_values, sees, scale, SOFTCAP)

    is_real = rows < count * GROUP
    total = tl.maximum(total, 1e-30)  # a split may hold no key that a row sees
    parts = vectors * splits + split
    tl.store(out + parts[:, None] * HEAD_DIM + dims, sums / total[:, None], is_real[:, None] & in_head)
    if lse is not None:
        tl.store(lse + parts, largest + tl.log2(total), is_real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, lse, sinks, out, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """The mean of one query's splits, weighted by their mass. A sink is a split whose value is zero."""
    vector = tl.program_id(0).to(tl.int64)
    own = vector * splits + tl.arange(0, BLOCK_SPLITS)
    exists = tl.arange(0, BLOCK_SPLITS) < splits
    dims = tl.arange(0, BLOCK_DIM)
    outputs = tl.load(
        parts + own[:, None] * HEAD_DIM + dims[None, :], exists[:, None] & (dims < HEAD_DIM)[None, :], 0.0
    )
    masses = tl.load(lse + own, exists, HIDDEN)
    sink = HIDDEN if sinks is None else tl.load(sinks + vector % HEADS).to(tl.float32) * 1.4426950408889634
    largest = tl.maximum(tl.max(masses), sink)
    weights = tl.exp2(masses - largest)
    merged = tl.sum(outputs * weights[:, None], 0) / (tl.sum(weights) + tl.exp2(sink - largest))
    tl.store(out + vector * HEAD_DIM + dims, merged, dims < HEAD_DIM)
