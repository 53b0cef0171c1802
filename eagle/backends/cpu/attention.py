"""Flash attention over a ragged cache, causal or under any mask. `AttentionMetadata` defines what it computes.

The queries that share a key head lie along a vector's lanes. Each key is then read once for all of them, and the
running softmax needs no sum across lanes.

A query's result is the same to the last bit in any batch, chunk or tree. Its keys are summed in order of position, a
hidden one adds zero, and the softmax works in base 2, so that its rescaling is by powers of two and rounds nothing.
"""

from typing import Any

from numpy import float32

from eagle.backends.cpu import HEAD_DIMS
from eagle.backends.cpu.simd import (
    FLOAT,
    LANES,
    LOG2_E,
    exp,
    exp2_below,
    flags,
    floats,
    integers,
    kernel,
    larger,
    load,
    nearest,
    splat,
    store,
)
from eagle.backends.cpu.steps import locate
from eagle.backends.cpu.tiles import TILE_ROWS, make_tile

WIDEST = max(HEAD_DIMS)
CHUNK = 48  # the most keys that are scored before the softmax moves on
TILE_KEYS = 12  # that are scored together; with fewer sums, each would wait for its own last addition
VECTOR = LANES * FLOAT
HIDDEN = -1e30  # the score of a key that a query does not see
KEYS, VALUES = 0, 1

# A thread's scratch space, in bytes from its start.
QUERIES = 0  # [d, LANES]
SUMS = QUERIES + WIDEST * VECTOR  # [LANES, d]: the weighted values so far
SCORES = SUMS + WIDEST * VECTOR  # [CHUNK, LANES]
ZEROS = SCORES + CHUNK * VECTOR
PER_LANE = ZEROS + VECTOR  # one vector, whose lanes are read one by one
OLDEST = PER_LANE + VECTOR  # [LANES] integers: the first slot in each query's window
SCRATCH = OLDEST + 2 * VECTOR

_narrow_tile = make_tile(LANES, most_rows=TILE_KEYS)
_wide_tile = make_tile(2 * LANES)


@kernel
def _query_count(job: Any, sequence: int) -> int:
    bounds = integers(job.bounds)
    return bounds[sequence + 1] - bounds[sequence]


@kernel
def _first_query_slot(job: Any, sequence: int) -> int:
    """Counted from the sequence's start. The queries are the last tokens of the block that follows its prefix."""
    length = integers(job.lengths)[sequence]
    if job.mask:
        return length + job.block_size - _query_count(job, sequence)
    return length


@kernel
def _cached(job: Any, step: Any, part: int, sequence: int, kv_head: int) -> int:
    """The address of a sequence's first key or value in one head."""
    slot = kv_head * job.slots + integers(job.starts)[sequence]
    return integers(job.caches)[2 * step.layer + part] + slot * step.size * FLOAT


@kernel
def write_kv(job: Any, step: Any, token: int) -> None:
    """Copy one token's key and value into the cache."""
    bounds = integers(job.bounds)
    sequence = 0
    while bounds[sequence + 1] <= token:
        sequence += 1
    slot = _first_query_slot(job, sequence) + token - bounds[sequence]
    width = step.size * FLOAT
    for part, new in enumerate((locate(job, step.a, token), locate(job, step.b, token))):
        for kv_head in range(step.rows):
            entry = _cached(job, step, part, sequence, kv_head) + slot * width
            for at in range(0, width, VECTOR):
                store(entry + at, LANES, load(new + kv_head * width + at, LANES))


@kernel
def _mask_of(job: Any, sequence: int, query: int) -> Any:
    """[block size]: which slots of the block a query sees."""
    return flags(job.mask + (integers(job.bounds)[sequence] + query) * job.block_size)


@kernel
def _depths_of(job: Any, sequence: int) -> Any:
    return integers(job.depths + sequence * job.block_size * 8)


@kernel
def _visible_range(job: Any, step: Any, sequence: int, query: int) -> tuple[int, int]:
    """A query sees no slot before the first of these, and none from the second on."""
    length = integers(job.lengths)[sequence]
    own_slot = _first_query_slot(job, sequence) + query
    if not job.mask:
        oldest = own_slot + 1 - step.window if step.window else 0
        return max(oldest, 0), own_slot + 1

    mask = _mask_of(job, sequence, query)
    end = job.block_size
    while end > 0 and not mask[end - 1]:
        end -= 1
    position = length + _depths_of(job, sequence)[own_slot - length]
    oldest = position + 1 - step.window if step.window else 0
    return min(max(oldest, 0), length), length + end


@kernel
def _hide(job: Any, step: Any, sequence: int, first: int, lanes: int, start: int, stop: int, scratch: int) -> None:
    """Mask the scores of the slots from `start` to `stop`."""
    length = integers(job.lengths)[sequence]
    scores = floats(scratch + SCORES - start * VECTOR)
    for lane in range(lanes):
        for slot in range(start, min(stop, integers(scratch + OLDEST)[lane])):
            scores[slot * LANES + lane] = HIDDEN
        if stop <= length:
            continue
        query = (first + lane) // step.group
        own_slot = _first_query_slot(job, sequence) + query
        if not job.mask:
            for slot in range(max(start, own_slot + 1), stop):
                scores[slot * LANES + lane] = HIDDEN
            continue
        mask = _mask_of(job, sequence, query)
        depths = _depths_of(job, sequence)
        for slot in range(max(start, length), stop):
            too_old = step.window and depths[own_slot - length] - depths[slot - length] >= step.window
            if too_old or not mask[slot - length]:
                scores[slot * LANES + lane] = HIDDEN


@kernel
def _lane_address(job: Any, step: Any, operand: Any, sequence: int, kv_head: int, index: int) -> int:
    """The address of a query or its output. `index` counts a key head's queries by token, and then by query head."""
    query, member = divmod(index, step.group)
    token = integers(job.bounds)[sequence] + query
    return locate(job, operand, token) + (kv_head * step.group + member) * step.size * FLOAT


@kernel
def _load_queries(
    job: Any, step: Any, sequence: int, kv_head: int, first: int, lanes: int, scratch: int
) -> tuple[int, int]:
    """Fill the scratch space for these queries, and return the range of slots that any of them sees."""
    for at in range(0, step.size * VECTOR, VECTOR):
        store(scratch + QUERIES + at, LANES, splat(0.0))
        store(scratch + SUMS + at, LANES, splat(0.0))
    store(scratch + ZEROS, LANES, splat(0.0))
    store(scratch + PER_LANE, LANES, splat(HIDDEN))
    scale = float32(step.scale * LOG2_E)
    begin = job.slots
    end = 0
    for lane in range(lanes):
        query = floats(_lane_address(job, step, step.a, sequence, kv_head, first + lane))
        for at in range(step.size):
            floats(scratch + QUERIES)[at * LANES + lane] = query[at] * scale
        oldest, after_newest = _visible_range(job, step, sequence, (first + lane) // step.group)
        integers(scratch + OLDEST)[lane] = oldest
        begin = min(begin, oldest)
        end = max(end, after_newest)
        if step.c:
            sink = floats(step.c)[kv_head * step.group + (first + lane) % step.group]
            floats(scratch + PER_LANE)[lane] = sink * LOG2_E
    return begin, end


@kernel
def _streams(ahead: Any, offset: int, stride: int) -> Any:
    """`ahead` is the addresses of the next chunk's keys and values. Memory is fastest when read at an even pace."""
    return (ahead[0] + offset, stride), (ahead[1] + offset, stride)


@kernel
def _score(step: Any, count: int, keys: int, ahead: Any, scratch: int) -> None:
    """scores [count, LANES] = keys [count, d] @ queries [d, LANES]. It prefetches the first half of `ahead`."""
    width = step.size * FLOAT
    scores = scratch + SCORES
    tiles = (count + TILE_KEYS - 1) // TILE_KEYS
    for tile in range(tiles):
        at = count * tile // tiles
        height = count * (tile + 1) // tiles - at
        _narrow_tile(
            height,
            step.size,
            (scores + at * VECTOR, VECTOR),
            (scratch + ZEROS, 0),
            (keys + at * width, width, FLOAT),
            (scratch + QUERIES, VECTOR),
            _streams(ahead, at * width // 2, height * FLOAT // 2),
        )
    if step.softcap:
        cap = step.softcap * LOG2_E
        for at in range(scores, scores + count * VECTOR, VECTOR):
            tanh = splat(1.0) - splat(2.0) / (exp(load(at, LANES) * (2 / cap)) + 1.0)
            store(at, LANES, tanh * cap)


@kernel
def _add_values(lanes: int, count: int, width: int, sums: int, weights: int, values: int, ahead: Any) -> None:
    """sums [lanes, d] += weights [count, lanes].T @ values [count, d]. It prefetches the second half of `ahead`."""
    tile_height = lanes if lanes <= TILE_ROWS else (lanes + 1) // 2
    for lane in range(0, lanes, tile_height):
        height = min(tile_height, lanes - lane)
        left = (weights + lane * FLOAT, FLOAT, VECTOR)
        for at in range(0, width, 2 * VECTOR):
            out = (sums + lane * width + at, width)
            streams = _streams(ahead, (width + at) * count // 2, VECTOR)
            if at + VECTOR < width:
                _wide_tile(height, count, out, out, left, (values + at, width), streams)
            else:
                _narrow_tile(height, count, out, out, left, (values + at, width), streams)


@kernel
def _attend_lanes(
    job: Any, step: Any, sequence: int, kv_head: int, first: int, lanes: int, keys_after: int, scratch: int
) -> None:
    """Attention for up to LANES queries of one sequence and key head, from the `first` on."""
    width = step.size * FLOAT
    sums = scratch + SUMS
    scores = scratch + SCORES
    per_lane = floats(scratch + PER_LANE)
    begin, end = _load_queries(job, step, sequence, kv_head, first, lanes, scratch)

    # A sink is a key that has been seen already. Without one, this weight vanishes at the first real score.
    sink = load(scratch + PER_LANE, LANES)
    largest = nearest(sink)
    denominator = exp2_below(sink, largest)
    chunks = (end - begin + CHUNK - 1) // CHUNK
    for chunk in range(chunks):
        start = begin + (end - begin) * chunk // chunks
        count = begin + (end - begin) * (chunk + 1) // chunks - start
        keys = _cached(job, step, KEYS, sequence, kv_head) + start * width
        values = _cached(job, step, VALUES, sequence, kv_head) + start * width
        next_keys = keys + count * width if chunk + 1 < chunks else keys_after
        ahead = (next_keys, next_keys + values - keys)
        _score(step, count, keys, ahead, scratch)
        _hide(job, step, sequence, first, lanes, start, start + count, scratch)

        # The running softmax: what is summed so far is rescaled to the new largest score.
        score_addresses = range(scores, scores + count * VECTOR, VECTOR)
        previous = largest
        for at in score_addresses:
            largest = larger(largest, load(at, LANES))
        largest = nearest(largest)
        rescale = exp2_below(previous, largest)
        denominator = denominator * rescale
        for at in score_addresses:
            weight = exp2_below(load(at, LANES), largest)
            store(at, LANES, weight)
            denominator = denominator + weight
        store(scratch + PER_LANE, LANES, rescale)
        for lane in range(lanes):
            for at in range(sums + lane * width, sums + (lane + 1) * width, VECTOR):
                store(at, LANES, load(at, LANES) * per_lane[lane])
        _add_values(lanes, count, width, sums, scores, values, ahead)

    store(scratch + PER_LANE, LANES, splat(1.0) / denominator)
    for lane in range(lanes):
        output = _lane_address(job, step, step.out, sequence, kv_head, first + lane)
        for at in range(0, width, VECTOR):
            store(output + at, LANES, load(sums + lane * width + at, LANES) * per_lane[lane])


@kernel
def attend(job: Any, step: Any, thread: int, threads: int, scratch: int) -> None:
    """This thread's share of a layer's attention. Threads take turns, so that all have a part in long sequences."""
    turn = 0
    for sequence in range(job.sequences):
        queries = _query_count(job, sequence) * step.group
        parts = (queries + LANES - 1) // LANES
        for kv_head in range(step.rows):
            for part in range(parts):
                if turn == thread:
                    first = queries * part // parts
                    lanes = queries * (part + 1) // parts - first
                    # Where this thread's next turn will probably begin.
                    skipped, next_head = divmod(kv_head + (part + threads) // parts, step.rows)
                    keys_after = _cached(job, step, KEYS, min(sequence + skipped, job.sequences - 1), next_head)
                    _attend_lanes(job, step, sequence, kv_head, first, lanes, keys_after, scratch)
                turn = (turn + 1) % threads
