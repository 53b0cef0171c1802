"""This module adds what Numba lacks for kernels: raw addresses, and vectors of floats and of integers."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, overload_method, register_model

FEATURES = (numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
LANES = 16 if "+avx512bw" in FEATURES else 8
FLOAT = 4  # bytes; addresses and strides are all in bytes
CACHE_LINE = 64

INLINED = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False, "forceinline": True}
# This decorator compiles a function that only other kernels call. It is inlined there, and cannot allocate.
kernel: Any = numba.njit(no_cpython_wrapper=True, **INLINED)

F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_VECTOR = ir.VectorType(F32, LANES)
_INT_VECTOR = ir.VectorType(I32, LANES)


class Vector(types.Type):
    """This Numba type holds LANES floats. Its operators take a number on the right too, and its methods are torch's."""


class IntVector(types.Type):
    """The same for 32-bit integers, which wrap around."""


VECTOR = Vector("vector")
INT_VECTOR = IntVector("int_vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
register_model(IntVector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _INT_VECTOR))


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


def call_llvm(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Emit a call to the intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, values)


def as_pointer(builder: Any, address: Any, item_type: Any) -> Any:
    return builder.inttoptr(address, item_type.as_pointer())


def broadcast(builder: Any, value: Any, width: int = LANES) -> Any:
    """Emit a vector of `width` copies of a scalar."""
    zeros = ir.VectorType(value.type, width)(None)
    in_first_lane = builder.insert_element(zeros, value, I32(0))
    source_lanes = ir.VectorType(I32, width)(None)  # all zero
    return builder.shuffle_vector(in_first_lane, zeros, source_lanes)


def _lane_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
    limit = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", lanes, limit)


def _pointer_cast(pointer_type: Any, item_type: Any) -> Any:
    """Return a builtin that turns an address into a pointer, given its Numba type and its items' LLVM type."""

    @_builtin(pointer_type, types.int64)
    def cast(builder: Any, address: Any) -> Any:
        return as_pointer(builder, address, item_type)

    return cast


floats = _pointer_cast(types.CPointer(types.float32), F32)
integers = _pointer_cast(types.CPointer(types.int64), I64)
flags = _pointer_cast(types.CPointer(types.uint8), I8)
memory = _pointer_cast(types.voidptr, I8)


@_builtin(types.float32, types.int64)
def read_float16(builder: Any, address: Any) -> Any:
    return builder.fpext(builder.load(as_pointer(builder, address, ir.HalfType())), F32)


@_builtin(types.float32, types.int64)
def read_bfloat16(builder: Any, address: Any) -> Any:
    bits = builder.zext(builder.load(as_pointer(builder, address, I16)), I32)
    return builder.bitcast(builder.shl(bits, I32(16)), F32)


@_builtin(VECTOR, types.float32)
def splat(builder: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return broadcast(builder, value)


@_builtin(INT_VECTOR, types.int32)
def splat_int(builder: Any, value: Any) -> Any:
    return broadcast(builder, value)


@_builtin(VECTOR, VECTOR)
def root(builder: Any, x: Any) -> Any:
    """Return the square root of each lane."""
    return call_llvm(builder, f"sqrt.v{LANES}f32", _VECTOR, x)


@_builtin(VECTOR, VECTOR)
def nearest(builder: Any, x: Any) -> Any:
    """Return the whole number that is nearest to each lane."""
    return call_llvm(builder, f"rint.v{LANES}f32", _VECTOR, x)


@_builtin(types.int64, types.int64)
def stack(builder: Any, size: Any) -> Any:
    """Return the address of `size` bytes on the stack, which last as long as the caller."""
    space = builder.alloca(I8, size)
    space.align = 64
    return builder.ptrtoint(space, I64)


@_builtin(VECTOR, types.int64, types.int64, VECTOR)
def load_or(builder: Any, address: Any, count: Any, otherwise: Any) -> Any:
    """Return a vector of the first `count` floats at an address, with `otherwise` in any lanes that are left."""
    pointer = as_pointer(builder, address, _VECTOR)
    mask = _lane_mask(builder, count)
    return call_llvm(builder, f"masked.load.v{LANES}f32.p0", _VECTOR, pointer, I32(FLOAT), mask, otherwise)


@kernel
def load(address: int, count: int) -> Any:
    return load_or(address, count, splat(0.0))


@_builtin(INT_VECTOR, types.int64, types.int64)
def load_ids(builder: Any, address: Any, count: Any) -> Any:
    """Return the lower halves of the first `count` 64-bit integers at an address."""
    wide = ir.VectorType(I64, LANES)
    pointer = as_pointer(builder, address, wide)
    mask = _lane_mask(builder, count)
    ids = call_llvm(builder, f"masked.load.v{LANES}i64.p0", wide, pointer, I32(8), mask, wide(None))
    return builder.trunc(ids, _INT_VECTOR)


@_builtin(types.void, types.int64, VECTOR)
def store_int16(builder: Any, address: Any, value: Any) -> None:
    """Write all lanes of `value`, which must be whole numbers that fit, as 16-bit integers."""
    narrow = ir.VectorType(I16, LANES)
    builder.store(builder.fptosi(value, narrow), as_pointer(builder, address, narrow), align=2)


@_builtin(types.void, types.int64, types.int64, VECTOR)
def store(builder: Any, address: Any, count: Any, value: Any) -> None:
    """Write the first `count` lanes of `value` to an address."""
    pointer = as_pointer(builder, address, _VECTOR)
    alignment = I32(FLOAT)
    mask = _lane_mask(builder, count)
    call_llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, alignment, mask)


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
    call = call_llvm(builder, f"vector.reduce.fadd.v{LANES}f32", F32, F32(0), x)
    call.fastmath.add("reassoc")
    return call


@_builtin(types.float32, VECTOR)
def highest(builder: Any, x: Any) -> Any:
    """Return the largest lane."""
    return call_llvm(builder, f"vector.reduce.fmax.v{LANES}f32", F32, x)


@_builtin(types.boolean, VECTOR, VECTOR)
def all_below(builder: Any, x: Any, limit: Any) -> Any:
    is_below = builder.fcmp_ordered("<", x, limit)
    return call_llvm(builder, f"vector.reduce.and.v{LANES}i1", ir.IntType(1), is_below)


@_builtin(INT_VECTOR, VECTOR)
def _bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, _INT_VECTOR)


@_builtin(VECTOR, INT_VECTOR)
def _from_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, _VECTOR)


@_builtin(VECTOR, INT_VECTOR)
def _to_float(builder: Any, x: Any) -> Any:
    return builder.sitofp(x, _VECTOR)


def _define_operator(kind: Any, function: Callable, instruction: str) -> None:
    """Make a Python operator emit an LLVM instruction when a vector of this kind is on its left."""
    spread = splat if kind == VECTOR else splat_int
    flags = ["contract"] if kind == VECTOR else []  # which lets a multiplication and an addition fuse

    @_builtin(kind, kind, kind)
    def apply(builder: Any, x: Any, y: Any) -> Any:
        return getattr(builder, instruction)(x, y, flags=flags)

    @overload(function, jit_options=INLINED)
    def _(x, y):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares the two signatures)
        if x != kind:
            return None
        if y == kind:
            return lambda x, y: apply(x, y)
        return lambda x, y: apply(x, spread(y))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(VECTOR, getattr(operator, _name), _instruction)
for _name in ("add", "sub", "mul", "xor", "and_"):
    _define_operator(INT_VECTOR, getattr(operator, _name), _name)
_define_operator(INT_VECTOR, operator.lshift, "shl")
_define_operator(INT_VECTOR, operator.rshift, "ashr")

LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves that plus the exponent's bias in the low bits
_ROOT_HALF_BITS = 0x3F3504F3


@kernel
def _scaled_exp(r: Any, power: Any) -> Any:
    """Return e**r * 2**power, for a small r and a whole power. Below 2**-115 it is 0, as denormal numbers are slow."""
    series = ((((((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return if_negative(power + 115.0, splat(0.0), series * _from_bits(_bits(power + _ROUNDER) << 23))


@kernel
def exp(x: Any) -> Any:
    """Return e**x to about one unit in the last place."""
    bounded = if_negative(splat(88.0) - x, splat(88.0), x)
    power = nearest(bounded * LOG2_E)
    return _scaled_exp(bounded - power * 0.693359375 + power * 2.12194440e-4, power)  # log 2 in two parts, one exact


@kernel
def exp2_below(x: Any, ceiling: Any) -> Any:
    """Return 2**(x - ceiling), for a whole `ceiling`. Another ceiling changes only the result's exponent."""
    power = nearest(x)
    return _scaled_exp((x - power) * (1 / LOG2_E), power - ceiling)


@kernel
def _log(x: Any) -> Any:
    """With x = m * 2**power and m near 1, log m is a short series in (m - 1) / (m + 1)."""
    power = (_bits(x) - _ROOT_HALF_BITS) >> 23
    m = _from_bits(_bits(x) - (power << 23))
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0
    return _to_float(power) * (1 / LOG2_E) + s * series


@kernel
def _log1p(x: Any) -> Any:
    """The second term puts back what rounding took from 1 + x."""
    rounded = x + 1.0
    return _log(rounded) + (x - (rounded - 1.0)) / rounded


_method = partial(overload_method, jit_options=INLINED)
_method(IntVector, "float")(lambda x: lambda x: _to_float(x))
_method(Vector, "neg")(lambda x: lambda x: x * -1.0)
_method(Vector, "log")(lambda x: lambda x: _log(x))
_method(Vector, "log1p")(lambda x: lambda x: _log1p(x))
_method(Vector, "clamp_max")(lambda x, limit: lambda x, limit: if_negative(x - limit, x, splat(limit)))
