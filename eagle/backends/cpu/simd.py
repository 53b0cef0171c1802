"""This module adds what Numba lacks for kernels: raw addresses, a vector of floats, and a register-tiled product."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

FEATURES = (numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
# A tile's sums must fit in the registers: 32 with AVX-512, 16 with AVX2.
if "+avx512f" in FEATURES:
    LANES = 16
    TILE_ROWS = 12
else:
    LANES = 8
    TILE_ROWS = 6
FLOAT = 4  # bytes; addresses and strides are all in bytes

# This decorator compiles a function that only other kernels call. It is inlined there, and cannot allocate.
kernel: Any = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True
)

_F32 = ir.FloatType()
_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_VECTOR = ir.VectorType(_F32, LANES)
_WEIGHT_TYPES = {"float32": _F32, "float16": ir.HalfType(), "bfloat16": ir.IntType(16)}


class Vector(types.Type):
    """This Numba type holds LANES floats. It has + - * /, also with a number on the right."""


VECTOR = Vector("vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _builtin(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Return a decorator that turns a function that emits LLVM instructions into one that kernels can call.

    `result` and `parameters` are Numba types. Kernels leave out the function's first argument, the IR builder.
    """

    def define(emit: Callable) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return emit(builder, *values)

        definition = (result(*parameters), generate)
        # Numba counts a builtin's parameters, so each count needs a function of its own.
        by_count = {
            1: lambda context, a: definition,
            2: lambda context, a, b: definition,
            3: lambda context, a, b, c: definition,
        }
        return intrinsic(by_count[len(parameters)])

    return define


def _call_llvm(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Emit a call to the intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, values)


def _as_pointer(builder: Any, address: Any, item_type: Any) -> Any:
    return builder.inttoptr(address, item_type.as_pointer())


def _broadcast(builder: Any, value: Any, width: int = LANES) -> Any:
    """Emit a vector of `width` copies of a scalar."""
    zeros = ir.VectorType(value.type, width)(None)
    in_first_lane = builder.insert_element(zeros, value, _I32(0))
    source_lanes = ir.VectorType(_I32, width)(None)  # all zero
    return builder.shuffle_vector(in_first_lane, zeros, source_lanes)


def _lane_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    lanes = ir.VectorType(_I32, LANES)(list(range(LANES)))
    limit = _broadcast(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", lanes, limit)


def _pointer_cast(pointer_type: Any, item_type: Any) -> Any:
    """Return a builtin that turns an address into a pointer, given its Numba type and its items' LLVM type."""

    @_builtin(pointer_type, types.int64)
    def cast(builder: Any, address: Any) -> Any:
        return _as_pointer(builder, address, item_type)

    return cast


floats = _pointer_cast(types.CPointer(types.float32), _F32)
integers = _pointer_cast(types.CPointer(types.int64), _I64)
flags = _pointer_cast(types.CPointer(types.uint8), _I8)
memory = _pointer_cast(types.voidptr, _I8)


@_builtin(VECTOR, types.float32)
def splat(builder: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return _broadcast(builder, value)


@_builtin(VECTOR, VECTOR)
def root(builder: Any, x: Any) -> Any:
    """Return the square root of each lane."""
    return _call_llvm(builder, f"sqrt.v{LANES}f32", _VECTOR, x)


@_builtin(types.int64, types.int64)
def stack(builder: Any, size: Any) -> Any:
    """Return the address of `size` bytes on the stack, which last as long as the caller."""
    space = builder.alloca(_I8, size)
    space.align = 64
    return builder.ptrtoint(space, _I64)


@_builtin(VECTOR, types.int64, types.int64)
def load(builder: Any, address: Any, count: Any) -> Any:
    """Return a vector of the first `count` floats at an address, with zeros in any lanes that are left."""
    pointer = _as_pointer(builder, address, _VECTOR)
    alignment = _I32(FLOAT)
    mask = _lane_mask(builder, count)
    zeros = _VECTOR(None)
    return _call_llvm(builder, f"masked.load.v{LANES}f32.p0", _VECTOR, pointer, alignment, mask, zeros)


@_builtin(types.void, types.int64, types.int64, VECTOR)
def store(builder: Any, address: Any, count: Any, value: Any) -> None:
    """Write the first `count` lanes of `value` to an address."""
    pointer = _as_pointer(builder, address, _VECTOR)
    alignment = _I32(FLOAT)
    mask = _lane_mask(builder, count)
    _call_llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, alignment, mask)


@_builtin(VECTOR, VECTOR, VECTOR, VECTOR)
def if_negative(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `test` is below zero, and `otherwise` in the rest."""
    is_negative = builder.fcmp_ordered("<", test, _VECTOR(None))
    return builder.select(is_negative, then, otherwise)


@_builtin(VECTOR, VECTOR, VECTOR)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b` in each lane, or `b` where either is NaN."""
    a_is_larger = builder.fcmp_ordered(">", a, b)
    return builder.select(a_is_larger, a, b)


@_builtin(types.float32, VECTOR)
def total(builder: Any, x: Any) -> Any:
    """Return the sum of the lanes, added in whatever order the compiler chooses."""
    call = _call_llvm(builder, f"vector.reduce.fadd.v{LANES}f32", _F32, _F32(0), x)
    call.fastmath.add("reassoc")
    return call


@_builtin(VECTOR, VECTOR)
def _as_exponent(builder: Any, x: Any) -> Any:
    """Return the floats whose exponent fields are the lowest bits of x."""
    bits = builder.bitcast(x, ir.VectorType(_I32, LANES))
    mantissa_bits = _broadcast(builder, _I32(23))
    shifted = builder.shl(bits, mantissa_bits)
    return builder.bitcast(shifted, _VECTOR)


def _define_operator(function: Callable, instruction: str) -> None:
    """Make a Python operator emit an LLVM instruction when a vector is on its left."""

    @_builtin(VECTOR, VECTOR, VECTOR)
    def apply(builder: Any, x: Any, y: Any) -> Any:
        emit = getattr(builder, instruction)
        return emit(x, y, flags=["contract"])  # the flag lets a multiplication and an addition fuse

    @overload(function)
    def _(x, y):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the two signatures)
        if x != VECTOR:
            return None
        if y == VECTOR:
            return lambda x, y: apply(x, y)
        return lambda x, y: apply(x, splat(y))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves that plus the exponent's bias in the low bits


@kernel
def exp(x: Any) -> Any:
    """Return e**x to about one unit in the last place. Below -80 the result is 0, since denormal numbers are slow."""
    bounded = if_negative(splat(88.0) - x, splat(88.0), x)
    # With x = power * log 2 + r, e**x is 2**power * e**r, and r is small enough for a short Taylor series.
    rounded = bounded * _LOG2_E + _ROUNDER
    power = rounded - _ROUNDER
    r = bounded - power * 0.693359375 + power * 2.12194440e-4  # log 2 in two parts, the first exact
    series = ((((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return if_negative(x + 80.0, splat(0.0), series * _as_exponent(rounded))


def _element_pointer(builder: Any, item_type: Any, matrix: Any, *indices: Any) -> Any:
    """Emit a pointer into `matrix`, which is a tuple of an address and one stride for each index."""
    address, *strides = cgutils.unpack_tuple(builder, matrix)
    for index, stride in zip(indices, strides, strict=True):
        address = builder.add(address, builder.mul(index, stride))
    return _as_pointer(builder, address, item_type)


def _load_row_as_fp32(builder: Any, matrix: Any, row: Any, width: int, dtype: str) -> Any:
    """Emit a load of one row of `width` numbers in `dtype`, widened to fp32."""
    pointer = _element_pointer(builder, ir.VectorType(_WEIGHT_TYPES[dtype], width), matrix, row)
    value = builder.load(pointer, align=2)
    vector = ir.VectorType(_F32, width)
    if dtype == "bfloat16":  # a bf16 is the upper half of an fp32
        bits = builder.zext(value, ir.VectorType(_I32, width))
        shifted = builder.shl(bits, _broadcast(builder, _I32(16), width))
        return builder.bitcast(shifted, vector)
    if dtype == "float16":
        return builder.fpext(value, vector)
    return value


def _prefetch(builder: Any, pointer: Any, keep: bool) -> None:
    """Emit a prefetch of one cache line. Unless `keep` is set, the line bypasses the larger caches."""
    for_reading = _I32(0)
    locality = _I32(2 if keep else 0)
    data_cache = _I32(1)
    _call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, for_reading, locality, data_cache)


def make_tile(width: int, dtype: str = "float32", keep: bool = True) -> Any:
    """Return the matrix product that all kernels use: `tile(rows, depth, out, start, a, b, ahead)`.

    It sets out = start + a @ b. out and start are [rows, width], a is [rows, depth] and b is [depth, width] in
    `dtype`; rows is at most TILE_ROWS. Each is given as (address, row stride), and a also has a column stride.

    Each step along the depth prefetches from the streams in `ahead`, each (address, stride). Unless `keep` is set,
    what it prefetches bypasses the larger caches.

    Sums are fp32, in order of depth, so a row's result does not depend on the rows beside it.
    """
    vector = ir.VectorType(_F32, width)

    def emit_product(builder: Any, height: int, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> None:
        accumulators = [cgutils.alloca_once(builder, vector) for _ in range(height)]
        for row, accumulator in enumerate(accumulators):
            start_pointer = _element_pointer(builder, vector, start, _I64(row))
            builder.store(builder.load(start_pointer, align=FLOAT), accumulator)

        with cgutils.for_range(builder, depth) as loop:
            b_row = _load_row_as_fp32(builder, b, loop.index, width, dtype)
            for stream in cgutils.unpack_tuple(builder, ahead):
                _prefetch(builder, _element_pointer(builder, _I8, stream, loop.index), keep)
            for row, accumulator in enumerate(accumulators):
                a_pointer = _element_pointer(builder, _F32, a, _I64(row), loop.index)
                a_value = _broadcast(builder, builder.load(a_pointer), width)
                old_sum = builder.load(accumulator)
                new_sum = _call_llvm(builder, f"fmuladd.v{width}f32", vector, a_value, b_row, old_sum)
                builder.store(new_sum, accumulator)

        for row, accumulator in enumerate(accumulators):
            result = builder.load(accumulator)
            builder.store(result, _element_pointer(builder, vector, out, _I64(row)), align=FLOAT)

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        rows, *operands = values
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for height in range(1, TILE_ROWS + 1):  # a loop of its own for each height keeps every sum in a register
            block = builder.append_basic_block()
            switch.add_case(_I64(height), block)
            builder.position_at_end(block)
            emit_product(builder, height, *operands)
            builder.branch(end)
        builder.position_at_end(end)

    @intrinsic
    def tile(_: Any, rows: Any, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> Any:
        pair = types.UniTuple(types.int64, 2)
        triple = types.UniTuple(types.int64, 3)
        streams = types.Tuple([pair] * len(ahead))
        signature = types.void(types.int64, types.int64, pair, pair, triple, pair, streams)
        return signature, emit

    return tile
