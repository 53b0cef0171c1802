"""Flash attention under a tree mask, over rows of any lengths.

The queries that share a key head lie along a vector's lanes. Each key is then read once for all of them, and
the running softmax needs no sum across lanes.
"""

from typing import Any

from eagle.native import HEAD_DIMS
from eagle.native.simd import (
    FLOAT,
    LANES,
    TILE_ROWS,
    exp,
    flags,
    floats,
    integers,
    kernel,
    larger,
    load,
    make_tile,
    splat,
    store,
)
from eagle.native.steps import locate

WIDEST = max(HEAD_DIMS)
CHUNK = 48  # keys scored before the softmax moves on
VECTOR = LANES * FLOAT
HIDDEN = -1e30

# A thread's scratch space, in bytes from its start.
QUERIES, SUMS, SCORES = 0, WIDEST * VECTOR, 2 * WIDEST * VECTOR
ZEROS, LANE_VALUES, OLDEST = (SCORES + (CHUNK + number) * VECTOR for number in range(3))
SCRATCH = OLDEST + 2 * VECTOR

_narrow, _wide = make_tile(LANES), make_tile(2 * LANES)


@kernel
def _entries(job: Any, step: Any, part: int, row: int, head: int) -> int:
    """Where a row's keys (part 0) or values (part 1) of one head start."""
    start = ((job.first + row) * step.rows + head) * job.capacity
    return integers(job.caches)[2 * step.layer + part] + start * step.size * FLOAT


@kernel
def remember(job: Any, step: Any, token: int) -> None:
    row, node = divmod(token, job.nodes)
    slot, width = integers(job.lengths)[row] + job.block - job.nodes + node, step.size * FLOAT
    for part, new in enumerate((locate(job, step.a, token), locate(job, step.b, token))):
        for head in range(step.rows):
            entry = _entries(job, step, part, row, head) + slot * width
            for at in range(0, width, VECTOR):
                store(entry + at, LANES, load(new + head * width + at, LANES))


@kernel
def _oldest(job: Any, step: Any, row: int, node: int) -> int:
    """The first slot in a node's window, which counts its own ancestors and then the prefix."""
    if not step.window:
        return 0
    length, left = integers(job.lengths)[row], step.window + 0
    visible = flags(job.visible + (row * job.nodes + node) * job.block)
    for slot in range(job.block - 1, -1, -1):
        left -= visible[slot]
        if not left:
            return length + slot
    return max(length - left, 0)


@kernel
def _hide(job: Any, step: Any, row: int, first: int, count: int, start: int, stop: int, scratch: int) -> None:
    """Mask the scores of the slots from `start` to `stop`."""
    length, scores = integers(job.lengths)[row], floats(scratch + SCORES - start * VECTOR)
    for lane in range(count):
        for slot in range(start, min(stop, integers(scratch + OLDEST)[lane])):
            scores[slot * LANES + lane] = HIDDEN
        visible = flags(job.visible + (row * job.nodes + (first + lane) // step.group) * job.block - length)
        for slot in range(max(start, length), stop):
            if not visible[slot]:
                scores[slot * LANES + lane] = HIDDEN


@kernel
def _attend_lanes(job: Any, step: Any, row: int, head: int, first: int, scratch: int) -> None:
    """Up to LANES queries of one row and key head, from the `first` in order of (node, head in the group)."""
    size, width, count = step.size, step.size * FLOAT, min(LANES, job.nodes * step.group - first)
    queries, sums, scores, each = scratch + QUERIES, scratch + SUMS, scratch + SCORES, floats(scratch + LANE_VALUES)
    for at in range(0, size * VECTOR, VECTOR):
        store(queries + at, LANES, splat(0.0))
        store(sums + at, LANES, splat(0.0))
    store(scratch + ZEROS, LANES, splat(0.0))
    store(scratch + LANE_VALUES, LANES, splat(HIDDEN))
    begin = end = integers(job.lengths)[row] + job.block - job.nodes + (first + count - 1) // step.group + 1
    for lane in range(count):
        node, member = divmod(first + lane, step.group)
        query = floats(locate(job, step.a, row * job.nodes + node) + (head * step.group + member) * width)
        for at in range(size):
            floats(queries)[at * LANES + lane] = query[at] * step.scale
        integers(scratch + OLDEST)[lane] = oldest = _oldest(job, step, row, node)
        begin = min(begin, oldest)
        if step.c:
            each[lane] = floats(step.c)[head * step.group + member]
    # A sink is a key that has been seen already. Without one, this weight vanishes at the first real score.
    top, mass = load(scratch + LANE_VALUES, LANES), splat(1.0)

    for start in range(begin, end, CHUNK):
        slots = min(CHUNK, end - start)
        keys = _entries(job, step, 0, row, head) + start * width
        values = _entries(job, step, 1, row, head) + start * width
        for at in range(0, slots, TILE_ROWS):
            ahead = ((keys + (at + 3 * TILE_ROWS) * width, TILE_ROWS * FLOAT), (values + at * width, TILE_ROWS * FLOAT))
            out, a = (scores + at * VECTOR, VECTOR), (keys + at * width, width, FLOAT)
            _narrow(min(TILE_ROWS, slots - at), size, out, (scratch + ZEROS, 0), a, (queries, VECTOR), ahead)
        spots = range(scores, scores + slots * VECTOR, VECTOR)
        if step.softcap:
            for spot in spots:
                tanh = splat(1.0) - splat(2.0) / (exp(load(spot, LANES) * (2 / step.softcap)) + 1.0)
                store(spot, LANES, tanh * step.softcap)
        _hide(job, step, row, first, count, start, start + slots, scratch)

        before = top
        for spot in spots:
            top = larger(top, load(spot, LANES))
        fade = exp(before - top)
        mass = mass * fade
        for spot in spots:
            weight = exp(load(spot, LANES) - top)
            store(spot, LANES, weight)
            mass = mass + weight
        store(scratch + LANE_VALUES, LANES, fade)
        for lane in range(count):
            for at in range(sums + lane * width, sums + (lane + 1) * width, VECTOR):
                store(at, LANES, load(at, LANES) * each[lane])
        _gather(count, slots, width, sums, scores, values)

    store(scratch + LANE_VALUES, LANES, splat(1.0) / mass)
    for lane in range(count):
        node, member = divmod(first + lane, step.group)
        output = locate(job, step.out, row * job.nodes + node) + (head * step.group + member) * width
        for at in range(0, width, VECTOR):
            store(output + at, LANES, load(sums + lane * width + at, LANES) * each[lane])


@kernel
def _gather(count: int, slots: int, width: int, sums: int, weights: int, values: int) -> None:
    """sums [count, d] += weights [slots, count].T @ values [slots, d]"""
    rows = count if count <= TILE_ROWS else (count + 1) // 2
    for lane in range(0, count, rows):
        height, a = min(rows, count - lane), (weights + lane * FLOAT, FLOAT, VECTOR)
        for at in range(0, width, 2 * VECTOR):
            out = (sums + lane * width + at, width)
            if at + VECTOR < width:
                _wide(height, slots, out, out, a, (values + at, width), ())
            else:
                _narrow(height, slots, out, out, a, (values + at, width), ())


@kernel
def attend(job: Any, step: Any, thread: int, threads: int, scratch: int) -> None:
    """Threads take turns, so that each gets its share of the long rows."""
    parts = (job.nodes * step.group + LANES - 1) // LANES
    for unit in range(thread, job.tokens // job.nodes * step.rows * parts, threads):
        row, rest = divmod(unit, step.rows * parts)
        _attend_lanes(job, step, row, rest // parts, rest % parts * LANES, scratch)
