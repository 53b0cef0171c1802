"""What Numba lacks for writing kernels: raw addresses, a vector of floats, and a register-tiled product."""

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
LANES, TILE_ROWS = (16, 12) if "+avx512f" in FEATURES else (8, 6)
FLOAT = 4  # bytes; addresses and strides are all in bytes

kernel: Any = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, forceinline=True
)

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_F32, LANES)


class Vector(types.Type):
    """LANES floats. It has + - * /, also with a number on the right."""


VECTOR = Vector("vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _builtin(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Turns a function that emits LLVM instructions into one that kernels can call."""

    def define(emit: Callable) -> Any:
        def typed(*_: Any) -> Any:
            return result(*parameters), lambda _, builder, __, values: emit(builder, *values)

        # Numba counts a builtin's parameters.
        forms = [lambda c, a: typed(), lambda c, a, b: typed(), lambda c, a, b, d: typed()]
        return intrinsic(forms[len(parameters) - 1])

    return define


def _llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _spread(builder: Any, value: Any, width: int = LANES) -> Any:
    zeros = ir.VectorType(value.type, width)(None)
    return builder.shuffle_vector(
        builder.insert_element(zeros, value, _I32(0)), zeros, ir.VectorType(_I32, width)(None)
    )


def _first(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _spread(builder, builder.trunc(count, _I32)))


def _pointer(item: Any, kind: Any) -> Any:
    return _builtin(types.CPointer(item), types.int64)(lambda builder, address: _at(builder, address, kind))


floats, integers = _pointer(types.float32, _F32), _pointer(types.int64, _I64)
flags = _pointer(types.uint8, ir.IntType(8))
memory = _builtin(types.voidptr, types.int64)(lambda builder, address: _at(builder, address, ir.IntType(8)))
splat = _builtin(VECTOR, types.float32)(_spread)
root = _builtin(VECTOR, VECTOR)(lambda builder, x: _llvm(builder, f"sqrt.v{LANES}f32", _VECTOR, x))


@_builtin(types.int64, types.int64)
def stack(builder: Any, size: Any) -> Any:
    """The address of `size` bytes that last as long as the caller."""
    space = builder.alloca(ir.IntType(8), size)
    space.align = 64
    return builder.ptrtoint(space, _I64)


@_builtin(VECTOR, types.int64, types.int64)
def load(builder: Any, address: Any, count: Any) -> Any:
    """The first `count` floats at an address, then zeros."""
    values = (_at(builder, address, _VECTOR), _I32(FLOAT), _first(builder, count), _VECTOR(None))
    return _llvm(builder, f"masked.load.v{LANES}f32.p0", _VECTOR, *values)


@_builtin(types.void, types.int64, types.int64, VECTOR)
def store(builder: Any, address: Any, count: Any, value: Any) -> None:
    values = (value, _at(builder, address, _VECTOR), _I32(FLOAT), _first(builder, count))
    _llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *values)


@_builtin(VECTOR, VECTOR, VECTOR, VECTOR)
def if_negative(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", test, _VECTOR(None)), then, otherwise)


@_builtin(VECTOR, VECTOR, VECTOR)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_builtin(types.float32, VECTOR)
def total(builder: Any, x: Any) -> Any:
    call = _llvm(builder, f"vector.reduce.fadd.v{LANES}f32", _F32, _F32(0), x)
    call.fastmath.add("reassoc")
    return call


@_builtin(VECTOR, VECTOR)
def _as_exponent(builder: Any, x: Any) -> Any:
    """The float whose exponent field is the lowest bits of x."""
    shifted = builder.shl(builder.bitcast(x, ir.VectorType(_I32, LANES)), _spread(builder, _I32(23)))
    return builder.bitcast(shifted, _VECTOR)


def _define_operator(function: Callable, instruction: str) -> None:
    apply = _builtin(VECTOR, VECTOR, VECTOR)(lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"]))

    @overload(function)
    def _(x, y):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the two signatures)
        if x == VECTOR:
            return (lambda x, y: apply(x, y)) if y == VECTOR else (lambda x, y: apply(x, splat(y)))
        return None


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _name), _instruction)

_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves that plus the exponent's bias in the low bits


@kernel
def exp(x: Any) -> Any:
    """To about one unit in the last place. Below -80 it is 0, since denormal numbers are slow."""
    bounded = if_negative(splat(88.0) - x, splat(88.0), x)
    rounded = bounded * 1.4426950408889634 + _ROUNDER
    power = rounded - _ROUNDER
    r = bounded - power * 0.693359375 + power * 2.12194440e-4  # log 2 in two parts, the first exact
    series = ((((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return if_negative(x + 80.0, splat(0.0), series * _as_exponent(rounded))


def make_tile(width: int, dtype: str = "float32", keep: bool = True) -> Any:
    """The one matrix product: `tile(rows, depth, out, start, a, b, ahead)` sets out = start + a @ b.

    out and start are [rows, width], a is [rows, depth] and b is [depth, width] in `dtype`; rows is at most
    TILE_ROWS. Each is (address, row stride), and a also has a column stride. Each step along the depth
    prefetches from the streams in `ahead`, each (address, stride); unless `keep`, past the larger caches.
    Sums are fp32, in order of depth, so a row's result does not depend on the rows beside it.
    """
    vector = ir.VectorType(_F32, width)

    def widened(builder: Any, address: Any) -> Any:
        item = {"float32": _F32, "float16": ir.HalfType(), "bfloat16": ir.IntType(16)}[dtype]
        value = builder.load(_at(builder, address, ir.VectorType(item, width)), align=2)
        if dtype == "bfloat16":
            bits = builder.zext(value, ir.VectorType(_I32, width))
            return builder.bitcast(builder.shl(bits, _spread(builder, _I32(16), width)), vector)
        return builder.fpext(value, vector) if dtype == "float16" else value

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        rows, depth, out, start, a, b, ahead = values

        def address(matrix: Any, *indices: Any) -> Any:
            base, *strides = cgutils.unpack_tuple(builder, matrix)
            for index, stride in zip(indices, strides, strict=True):
                base = builder.add(base, builder.mul(index, stride))
            return base

        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for count in range(1, TILE_ROWS + 1):  # a loop of its own for each height keeps every sum in a register
            switch.add_case(_I64(count), block := builder.append_basic_block())
            builder.position_at_end(block)
            sums = [(_I64(row), cgutils.alloca_once(builder, vector)) for row in range(count)]
            for row, running in sums:
                builder.store(builder.load(_at(builder, address(start, row), vector), align=FLOAT), running)
            with cgutils.for_range(builder, depth) as loop:
                right = widened(builder, address(b, loop.index))
                for stream in cgutils.unpack_tuple(builder, ahead):
                    line = _at(builder, address(stream, loop.index), ir.IntType(8))
                    _llvm(builder, "prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2 if keep else 0), _I32(1))
                for row, running in sums:
                    left = _spread(builder, builder.load(_at(builder, address(a, row, loop.index), _F32)), width)
                    added = _llvm(builder, f"fmuladd.v{width}f32", vector, left, right, builder.load(running))
                    builder.store(added, running)
            for row, running in sums:
                builder.store(builder.load(running), _at(builder, address(out, row), vector), align=FLOAT)
            builder.branch(end)
        builder.position_at_end(end)

    @intrinsic
    def tile(_: Any, rows: Any, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> Any:
        pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
        streams = types.Tuple([pair] * len(ahead))
        return types.void(types.int64, types.int64, pair, pair, triple, pair, streams), emit

    return tile
