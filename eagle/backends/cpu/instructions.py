"""The LLVM instructions that tiles are made of. Each function emits some with its `builder`."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from eagle.backends.cpu.simd import F32, FEATURES, FLOAT, I8, I16, I32, I64, LANES, as_pointer, broadcast, call_llvm

HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES

FLOATS = ir.VectorType(F32, LANES)
INTEGERS = ir.VectorType(I32, LANES)
INTEGER_PAIRS = ir.VectorType(I16, 2 * LANES)


def new_variables(builder: Any, values: list[Any]) -> list[Any]:
    variables = [cgutils.alloca_once(builder, value.type) for value in values]
    for variable, value in zip(variables, values, strict=True):
        builder.store(value, variable)
    return variables


def advance(builder: Any, address: Any, index: Any, stride: int) -> Any:
    return builder.add(address, builder.mul(index, I64(stride)))


def element(builder: Any, matrix: Any, *indices: Any) -> Any:
    """An address in `matrix`, which is a tuple of its own address and a stride for each index."""
    address, *strides = cgutils.unpack_tuple(builder, matrix)
    for index, stride in zip(indices, strides, strict=True):
        address = builder.add(address, builder.mul(index, stride))
    return address


def load_at(builder: Any, address: Any, item_type: Any) -> Any:
    return builder.load(as_pointer(builder, address, item_type), align=1)


def load_row(builder: Any, address: Any, width: int, dtype: str = "float32") -> list[Any]:
    """`width` numbers in `dtype`, as vectors of fp32."""
    if dtype == "bfloat16":
        return load_bfloat16(builder, address)
    if dtype == "float16":
        halves = ir.VectorType(ir.HalfType(), LANES)
        places = (builder.add(address, I64(2 * first)) for first in range(0, width, LANES))
        return [builder.fpext(load_at(builder, place, halves), FLOATS) for place in places]
    return [load_at(builder, builder.add(address, I64(FLOAT * first)), FLOATS) for first in range(0, width, LANES)]


def load_bfloat16(builder: Any, address: Any) -> list[Any]:
    """Numbers that lie as [LANES, 2]. A bf16 is the upper half of an fp32, so each vector takes one operation."""
    pairs = load_at(builder, address, INTEGERS)
    first = builder.shl(pairs, broadcast(builder, I32(16)))
    second = builder.and_(pairs, broadcast(builder, I32(-(2**16))))
    return [builder.bitcast(first, FLOATS), builder.bitcast(second, FLOATS)]


def store_row(builder: Any, matrix: Any, row: Any, vectors: list[Any]) -> None:
    address = element(builder, matrix, row)
    for at, vector in enumerate(vectors):
        place = advance(builder, address, I64(at), FLOAT * LANES)
        builder.store(vector, as_pointer(builder, place, FLOATS), align=FLOAT)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fma.v{LANES}f32", FLOATS, a, b, c)


def add_pair_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each sum gains the products of its two pairs of 16-bit integers. With VNNI that is one instruction."""
    if HAS_VNNI:
        operands = (builder.bitcast(pairs, INTEGERS) for pairs in (a, b))
        return call_llvm(builder, f"x86.avx512.vpdpwssd.{32 * LANES}", INTEGERS, sums, *operands)
    name = "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd"
    return builder.add(sums, call_llvm(builder, name, INTEGERS, a, b))


def keep_in_order(builder: Any, value: Any) -> Any:
    """An empty instruction. Without it LLVM reorders an unrolled tile, so that sums spill or wait for each other."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0,~{memory}", [value], side_effect=True)


def prefetch(builder: Any, address: Any, keep: bool) -> None:
    """One cache line. Unless `keep` is set, it bypasses the larger caches."""
    for_reading = I32(0)
    locality = I32(2 if keep else 0)
    data_cache = I32(1)
    line = as_pointer(builder, address, I8)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), line, for_reading, locality, data_cache)
