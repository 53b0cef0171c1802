"""The functions of `backends.sampling` on a GPU, under the same names: in Triton, or compiled."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle.backends.noise import add_noise

RANK_CHUNK = 2048  # logits that one program ranks
NUCLEUS_CHUNK = 8192  # that the one program of a row reads at a time
NOTHING = tl.constexpr(float("-inf"))


_add_noise = torch.compile(add_noise, dynamic=True)


def perturb(logits: Tensor, floor: Tensor, tokens: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Everything is given as rows, so that one compiled kernel serves every batch and tree."""
    floor, seeds, positions = (
        each.expand(*logits.shape[:-1], 1).reshape(-1, 1).contiguous() for each in (floor, seeds, positions)
    )
    return _add_noise(logits.flatten(0, -2), floor, tokens, seeds, positions).view(logits.shape)


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each chunk of a row finds its own best tokens, and then one program finds the best of those."""
    *shape, size = logits.shape
    rows = logits.numel() // size
    chunks = triton.cdiv(size, RANK_CHUNK)
    best = logits.new_empty(rows, chunks, count)
    indices = torch.empty_like(best, dtype=torch.int64)
    lse = logits.new_empty(rows, chunks)
    probabilities = logits.new_empty(*shape, count)
    tokens = torch.empty_like(probabilities, dtype=torch.int64)
    with torch.cuda.device_of(logits):
        _rank_chunk[(rows, chunks)](logits.contiguous(), best, indices, lse, size, count, RANK_CHUNK)
        blocks = triton.next_power_of_2(chunks), triton.next_power_of_2(chunks * count)
        _rank_row[(rows,)](best, indices, lse, probabilities, tokens, size, chunks, count, *blocks)
    return probabilities, tokens


def nucleus_floor(logits: Tensor, floor: Tensor, top_p: Tensor) -> Tensor:
    *shape, size = logits.shape
    out = logits.new_empty(*shape, 1)
    settings = (setting.float().expand_as(out).contiguous() for setting in (floor, top_p))
    chunk = min(NUCLEUS_CHUNK, triton.next_power_of_2(size))
    with torch.cuda.device_of(logits):
        _nucleus[(out.numel(),)](logits.contiguous(), *settings, out, size, chunk, num_warps=max(1, chunk // 256))
    return out


@triton.jit
def _take_best(values, places):
    """The best value, its place, and the values without it. Of equal ones the first is taken."""
    best = tl.max(values)
    place = tl.min(tl.where(values == best, places, 2**30))
    return best, place, tl.where(places == place, NOTHING, values)


@triton.jit
def _logsumexp(values):
    largest = tl.maximum(tl.max(values), -1e30)
    return largest + tl.log(tl.sum(tl.exp(values - largest)))


@triton.jit(do_not_specialize=["count"])
def _rank_chunk(logits, best, indices, lse, size, count, CHUNK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    places = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * size + places, places < size, NOTHING)
    tl.store(lse + chunk, _logsumexp(values))
    for rank in range(count):
        value, place, values = _take_best(values, places)
        tl.store(best + chunk * count + rank, value)
        tl.store(indices + chunk * count + rank, place)


@triton.jit(do_not_specialize=["size", "chunks", "count"])
def _rank_row(
    best, indices, lse, probabilities, tokens, size, chunks, count, BLOCK_CHUNKS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    own_chunks = tl.arange(0, BLOCK_CHUNKS)
    row_lse = _logsumexp(tl.load(lse + row * chunks + own_chunks, own_chunks < chunks, NOTHING))
    candidates = row * chunks * count + tl.arange(0, BLOCK)
    exists = tl.arange(0, BLOCK) < chunks * count
    values = tl.load(best + candidates, exists, NOTHING)
    places = tl.load(indices + candidates, exists, 2**30).to(tl.int32)
    for rank in range(count):
        value, place, values = _take_best(values, places)
        tl.store(probabilities + row * count + rank, tl.exp(value - row_lse))
        tl.store(tokens + row * count + rank, tl.minimum(place, size - 1))  # logits that are NaN give no place


@triton.jit
def _split_at(logits, size, pivot, CHUNK: tl.constexpr):
    """The mass of the logits at or above `pivot`, the lowest of those, and the highest of the others."""
    mass = tl.zeros([CHUNK], tl.float32)
    lowest = tl.zeros([CHUNK], tl.float32)
    highest = tl.full([CHUNK], NOTHING, tl.float32)
    for start in range(0, size, CHUNK):
        places = start + tl.arange(0, CHUNK)
        values = tl.load(logits + places, places < size, NOTHING)
        is_above = values >= pivot
        mass += tl.where(is_above, tl.exp(values), 0.0)
        lowest = tl.where(is_above, tl.minimum(lowest, values), lowest)
        highest = tl.where(is_above, highest, tl.maximum(highest, values))
    return tl.sum(mass), tl.min(lowest), tl.max(highest)


@triton.jit
def _nucleus(logits, floors, top_ps, out, size, CHUNK: tl.constexpr):
    """A bisection between two of the row's logits, which closes in on the answer from both sides."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * size
    low = tl.load(floors + row)
    top_p = tl.load(top_ps + row)
    if top_p < 1:
        # Below -30, even a million tokens together have less mass than fp32 can add to the best one's.
        mass, low, _ = _split_at(logits, size, tl.maximum(low, -30.0), CHUNK)
        high = tl.zeros_like(low)
        while low < high:
            middle = (low + high) / 2
            above, lowest, highest = _split_at(logits, size, tl.where(middle > low, middle, high), CHUNK)
            is_enough = above >= top_p * mass
            low = tl.where(is_enough, lowest, low)
            high = tl.where(is_enough, high, highest)
    tl.store(out + row, low)
