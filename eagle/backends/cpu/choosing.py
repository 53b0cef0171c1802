"""The kernels behind `backends.sampling`. Each works on one row of `step.size` logits, its launch's first tensor."""

import math
from typing import Any

from numba.extending import register_jitable
from numpy import float32

from eagle.backends.cpu.simd import (
    FLOAT,
    INLINED,
    LANES,
    all_below,
    exp,
    floats,
    highest,
    if_negative,
    integers,
    kernel,
    larger,
    load_ids,
    load_or,
    splat,
    splat_int,
    store,
    total,
)
from eagle.backends.cpu.steps import Op, argument
from eagle.backends.noise import gumbel_of_int32, mix

register_jitable(**INLINED)(mix)
_gumbel = kernel(gumbel_of_int32)


@kernel
def _logits_at(logits: int, index: int, size: int) -> Any:
    """A vector of logits from `index` on, with -inf past the row's end."""
    if index + LANES <= size:  # with a constant count the load needs no mask
        return load_or(logits + index * FLOAT, LANES, splat(0.0))
    return load_or(logits + index * FLOAT, size - index, splat(-math.inf))


@kernel
def _store_at(logits: int, index: int, size: int, values: Any) -> None:
    if index + LANES <= size:
        store(logits + index * FLOAT, LANES, values)
    else:
        store(logits + index * FLOAT, size - index, values)


@kernel
def _mass(logits: int, size: int, floor: float, best: float) -> float:
    """The sum of exp(logit - best) over the logits at or above `floor`."""
    sums = splat(0.0)
    for index in range(0, size, LANES):
        values = _logits_at(logits, index, size)
        if not all_below(values, splat(floor)):
            sums = sums + if_negative(values - floor, splat(0.0), exp(values - best))
    return total(sums)


@kernel
def _rank(job: Any, step: Any, token: int) -> None:
    """The indices of the best `step.rows` logits, and with `step.group` their probabilities. Ties keep their order."""
    logits = argument(job, 0, token)
    best = floats(argument(job, 1, token))
    indices = integers(argument(job, 2, token))
    last = step.rows - 1
    kept = 0
    for first in range(0, step.size, LANES):
        if kept > last and all_below(_logits_at(logits, first, step.size), splat(best[last])):
            continue
        for index in range(first, min(first + LANES, step.size)):
            value = floats(logits)[index]
            if kept > last and not value > best[last]:
                continue
            place = min(kept, last)
            kept += 1
            while place and value > best[place - 1]:
                best[place] = best[place - 1]
                indices[place] = indices[place - 1]
                place -= 1
            best[place] = value
            indices[place] = index
    if step.group:
        top = best[0]
        mass = _mass(logits, step.size, -math.inf, top)
        for place in range(step.rows):
            best[place] = math.exp(best[place] - top) / mass


@kernel
def _scale(job: Any, step: Any, token: int) -> None:
    logits = argument(job, 0, token)
    temperature = floats(argument(job, 1, token))[0]
    largest = splat(-math.inf)
    for index in range(0, step.size, LANES):
        largest = larger(_logits_at(logits, index, step.size), largest)
    best = highest(largest)
    for index in range(0, step.size, LANES):
        _store_at(logits, index, step.size, (_logits_at(logits, index, step.size) - best) / temperature)


@kernel
def _nucleus(job: Any, step: Any, token: int) -> None:
    """A quickselect by mass: each pivot rules out the candidates on one side of it."""
    source = argument(job, 0, token)
    floor = floats(argument(job, 1, token))[0]
    top_p = floats(argument(job, 2, token))[0]
    candidates = argument(job, 3, token)
    count = step.size if top_p < 1 else 0
    mass = _mass(source, count, floor, 0.0)
    needed = top_p * mass
    # All the tokens below this first pivot together have less mass than the nucleus leaves out.
    pivot = max(floor, float32(math.log((1 - top_p) * mass / step.size)))
    is_enough = True
    while count:
        if is_enough:
            floor = pivot
        kept = 0
        for index in range(count):
            value = floats(source)[index]
            floats(candidates)[kept] = value
            kept += value > pivot if is_enough else value < pivot
        source = candidates
        count = kept
        pivot = floats(candidates)[count // 2]
        mass = _mass(candidates, count, pivot, 0.0)
        is_enough = mass >= needed
        if not is_enough:
            needed -= mass
    floats(argument(job, 4, token))[0] = floor


@kernel
def _perturb(job: Any, step: Any, token: int) -> None:
    logits = argument(job, 0, token)
    floor = splat(floats(argument(job, 1, token))[0])
    tokens = argument(job, 2, token)
    seed = integers(argument(job, 3, token))[0]
    position = integers(argument(job, 4, token))[0]
    for index in range(0, step.size, LANES):
        values = _logits_at(logits, index, step.size)
        result = splat(-math.inf)
        if not all_below(values, floor):
            noise = splat(0.0)
            if seed >= 0:
                noise = _gumbel(splat_int(seed), splat_int(position), load_ids(tokens + 8 * index, step.size - index))
            result = if_negative(values - floor, result, values + noise)
        _store_at(logits, index, step.size, result)


@kernel
def choose(job: Any, step: Any, token: int) -> None:
    """Run a RANK, SCALE, NUCLEUS or PERTURB step for one row of logits."""
    if step.op == Op.RANK:
        _rank(job, step, token)
    elif step.op == Op.SCALE:
        _scale(job, step, token)
    elif step.op == Op.NUCLEUS:
        _nucleus(job, step, token)
    else:
        _perturb(job, step, token)
