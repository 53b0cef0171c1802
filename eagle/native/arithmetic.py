"""The steps between a layer's matrix products: norms, rotations, activations and residuals are made of these."""

import math
from typing import Any

from eagle.native.simd import FLOAT, LANES, exp, floats, if_negative, kernel, larger, load, root, splat, store, total
from eagle.native.steps import Op, locate


@kernel
def _erf(x: Any) -> Any:
    """Abramowitz and Stegun's formula 7.1.26, within 1.5e-7."""
    t = splat(1.0) / (larger(x * -1.0, x) * 0.3275911 + 1.0)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    tail = series * exp(x * x * -1.0)
    return if_negative(x, tail - 1.0, splat(1.0) - tail)


def _elementwise(function: Any) -> Any:
    function = kernel(function)

    @kernel
    def run(step: Any, out: int, a: int, b: int) -> None:
        size, strides = step.size, (step.out.stride, step.a.stride, step.b.stride)
        whole, rest = size // LANES * LANES * FLOAT, size % LANES
        for _ in range(step.rows):
            for at in range(0, whole, LANES * FLOAT):
                store(out + at, LANES, function(load(a + at, LANES), load(b + at, LANES)))
            if rest:
                store(out + whole, rest, function(load(a + whole, rest), load(b + whole, rest)))
            out, a, b = out + strides[0], a + strides[1], b + strides[2]

    return run


_copy = _elementwise(lambda a, _: a)
_add = _elementwise(lambda a, b: a + b)
_multiply = _elementwise(lambda a, b: a * b)
_divide = _elementwise(lambda a, b: a / b)
_larger = _elementwise(lambda a, b: larger(b, a))
_rsqrt = _elementwise(lambda a, _: splat(1.0) / root(a))
_sigmoid = _elementwise(lambda a, _: splat(1.0) / (exp(a * -1.0) + 1.0))
_error = _elementwise(lambda a, _: _erf(a))


@kernel
def _by_row(step: Any, out: int, a: int) -> None:
    size = step.size
    for _ in range(step.rows):
        if step.op == Op.FILL:
            value = splat(floats(a)[0])
            for at in range(0, size, LANES):
                store(out + at * FLOAT, size - at, value)
        elif step.op == Op.SUM:
            sums = splat(0.0)
            for at in range(0, size, LANES):
                sums = sums + load(a + at * FLOAT, size - at)
            floats(out)[0] = total(sums)
        else:
            for at in range(size):
                floats(out)[at] = math.cos(floats(a)[at]) if step.op == Op.COS else math.sin(floats(a)[at])
        out, a = out + step.out.stride, a + step.a.stride


@kernel
def calculate(job: Any, step: Any, token: int) -> None:
    op, out, a, b = step.op, locate(job, step.out, token), locate(job, step.a, token), locate(job, step.b, token)
    if op == Op.MULTIPLY:
        _multiply(step, out, a, b)
    elif op == Op.ADD:
        _add(step, out, a, b)
    elif op == Op.COPY:
        _copy(step, out, a, b)
    elif op == Op.DIVIDE:
        _divide(step, out, a, b)
    elif op == Op.LARGER:
        _larger(step, out, a, b)
    elif op == Op.RSQRT:
        _rsqrt(step, out, a, b)
    elif op == Op.SIGMOID:
        _sigmoid(step, out, a, b)
    elif op == Op.ERF:
        _error(step, out, a, b)
    elif op == Op.EMBED:
        row = b + min(max(int(floats(a)[0]), 0), step.rows - 1) * step.size * FLOAT
        for at in range(0, step.size, LANES):
            store(out + at * FLOAT, step.size - at, load(row + at * FLOAT, step.size - at))
    else:
        _by_row(step, out, a)
