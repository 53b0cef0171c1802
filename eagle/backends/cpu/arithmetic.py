"""These kernels make up the steps between a layer's matrix products: norms, rotations, activations and residuals."""

import math
from typing import Any

from eagle.backends.cpu.simd import (
    FLOAT,
    LANES,
    exp,
    floats,
    if_negative,
    kernel,
    larger,
    load,
    read_bfloat16,
    read_float16,
    root,
    splat,
    store,
    total,
)
from eagle.backends.cpu.steps import BFLOAT16, FLOAT16, Op, locate


@kernel
def _erf(x: Any) -> Any:
    """Compute the error function to within 1.5e-7, by Abramowitz and Stegun's formula 7.1.26."""
    magnitude = larger(x * -1.0, x)
    t = splat(1.0) / (magnitude * 0.3275911 + 1.0)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    tail = series * exp(x * x * -1.0)
    return if_negative(x, tail - 1.0, splat(1.0) - tail)


def _elementwise(function: Any) -> Any:
    """Turn a function of two vectors into a kernel that sets out = function(a, b), all [step.rows, step.size]."""
    function = kernel(function)

    @kernel
    def run(step: Any, out: int, a: int, b: int) -> None:
        size = step.size
        out_stride = step.out.stride
        a_stride = step.a.stride
        b_stride = step.b.stride
        whole_bytes = size // LANES * LANES * FLOAT  # the part of a row that fills whole vectors
        remainder = size % LANES
        for _ in range(step.rows):
            for offset in range(0, whole_bytes, LANES * FLOAT):
                result = function(load(a + offset, LANES), load(b + offset, LANES))
                store(out + offset, LANES, result)
            if remainder:
                result = function(load(a + whole_bytes, remainder), load(b + whole_bytes, remainder))
                store(out + whole_bytes, remainder, result)
            out += out_stride
            a += a_stride
            b += b_stride

    return run


_copy = _elementwise(lambda a, _: a)
_add = _elementwise(lambda a, b: a + b)
_multiply = _elementwise(lambda a, b: a * b)
_divide = _elementwise(lambda a, b: a / b)
_larger = _elementwise(lambda a, b: larger(b, a))
_rsqrt = _elementwise(lambda a, _: splat(1.0) / root(a))
_sigmoid = _elementwise(lambda a, _: splat(1.0) / (exp(a * -1.0) + 1.0))
_error_function = _elementwise(lambda a, _: _erf(a))


@kernel
def _rowwise(step: Any, out: int, a: int) -> None:
    """Run a FILL, SUM, COS or SIN step on each row of one token's operand."""
    size = step.size
    for _ in range(step.rows):
        if step.op == Op.FILL:
            value = splat(floats(a)[0])
            for index in range(0, size, LANES):
                store(out + index * FLOAT, size - index, value)
        elif step.op == Op.SUM:
            sums = splat(0.0)
            for index in range(0, size, LANES):
                sums = sums + load(a + index * FLOAT, size - index)
            floats(out)[0] = total(sums)
        else:
            for index in range(size):
                floats(out)[index] = math.cos(floats(a)[index]) if step.op == Op.COS else math.sin(floats(a)[index])
        out += step.out.stride
        a += step.a.stride


@kernel
def _embed(step: Any, out: int, token_id: int, table: int) -> None:
    first = min(max(token_id, 0), step.rows - 1) * step.size  # no id may read outside the table
    for index in range(step.size):
        if step.dtype == BFLOAT16:
            floats(out)[index] = read_bfloat16(table + 2 * (first + index))
        elif step.dtype == FLOAT16:
            floats(out)[index] = read_float16(table + 2 * (first + index))
        else:
            floats(out)[index] = floats(table)[first + index]


@kernel
def calculate(job: Any, step: Any, token: int) -> None:
    """Run one arithmetic step for one token of the job."""
    op = step.op
    out = locate(job, step.out, token)
    a = locate(job, step.a, token)
    b = locate(job, step.b, token)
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
        _error_function(step, out, a, b)
    elif op == Op.EMBED:
        _embed(step, out, int(floats(a)[0]), b)
    else:
        _rowwise(step, out, a)
