"""The innermost loops of all matrix products, each of which keeps a tile of sums in registers.

A matrix is given as a tuple of its address and a stride for each index. Sums are made in order of depth, so a row's
result does not depend on the rows beside it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.simd import (
    CACHE_LINE,
    F32,
    FEATURES,
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    LANES,
    as_pointer,
    broadcast,
    call_llvm,
)

TILE_ROWS = 12 if LANES == 16 else 6  # a tile's sums must fit in the registers: 32 with AVX-512, 16 with AVX2
PANEL = 2 * LANES  # outputs whose weights lie together
GROUP = 64  # 8-bit weights of one output that share a scale
GROUP_BYTES = (GROUP + 2) * PANEL  # a panel's weights for one group, and then their scales in bf16
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES

_FLOATS = ir.VectorType(F32, LANES)
_SUMS = ir.VectorType(I32, LANES)
_PAIRS = ir.VectorType(I16, 2 * LANES)
_MATRIX = types.UniTuple(types.int64, 2)


def make_tile(width: int, dtype: str = "float32", keep: bool = True, most_rows: int = TILE_ROWS) -> Any:
    """Return the product in fp32 arithmetic: `tile(rows, depth, out, start, a, b, ahead)`.

    It sets out = start + a @ b. out and start are [rows, width], a is [rows, depth] and b is [depth, width] in
    `dtype`; rows is at most `most_rows`. Only a has a column stride.

    Each step along the depth prefetches from the streams in `ahead`, each (address, stride). Unless `keep` is set,
    what it prefetches bypasses the larger caches.
    """

    def emit(builder: Any, height: int, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> None:
        sums = [_variables(builder, _load_row(builder, start, I64(row), width)) for row in range(height)]
        with cgutils.for_range(builder, depth) as loop:
            b_row = _load_row(builder, b, loop.index, width, dtype)
            for stream in cgutils.unpack_tuple(builder, ahead):
                _prefetch(builder, _address(builder, stream, loop.index), keep)
            for row in range(height):
                a_value = broadcast(builder, _load(builder, _address(builder, a, I64(row), loop.index), F32))
                for variable, b_values in zip(sums[row], b_row, strict=True):
                    builder.store(_multiply_add(builder, a_value, b_values, builder.load(variable)), variable)
        for row in range(height):
            _store_row(builder, out, I64(row), [builder.load(variable) for variable in sums[row]])

    @intrinsic
    def tile(_: Any, rows: Any, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> Any:
        streams = types.Tuple([_MATRIX] * len(ahead))
        matrices = (_MATRIX, _MATRIX, types.UniTuple(types.int64, 3), _MATRIX)
        return types.void(types.int64, types.int64, *matrices, streams), _for_each_height(emit, most_rows)

    return tile


def make_integer_tile(keep: bool) -> Any:
    """Return the product in integer arithmetic: `tile(rows, groups, out, start, a, b, ahead)`, for one panel.

    Each row of a is what a QUANTIZE step writes. b is the address of the panel, in which each group is
    [GROUP / 2, PANEL, 2] weights and their scales. Within a group the sums are exact. `ahead` is one stream, which
    advances by its stride for each cache line of weights.
    """
    pairs_per_line = CACHE_LINE // (2 * PANEL)
    lines = GROUP // 2 // pairs_per_line

    def emit_group(builder: Any, height: int, group: Any, a: Any, weights: Any, ahead: Any) -> list[list[Any]]:
        """The integer sums of one group, for each row."""
        sums = [_variables(builder, [_SUMS(None)] * 2) for _ in range(height)]
        with cgutils.for_range(builder, I64(lines)) as loop:
            line = _offset(builder, loop.index, group, lines)
            _prefetch(builder, _address(builder, ahead, line), keep)
            for pair in range(pairs_per_line):
                first = builder.add(_offset(builder, weights, loop.index, CACHE_LINE), I64(pair * 2 * PANEL))
                halves = (first, builder.add(first, I64(PANEL)))
                b_row = [builder.sext(_load(builder, at, ir.VectorType(I8, PANEL)), _PAIRS) for at in halves]
                column = _offset(builder, I64(pair * 4), line, pairs_per_line * 4)
                for row in range(height):
                    a_pair = _load(builder, builder.add(_address(builder, a, I64(row)), column), I32)
                    a_pairs = builder.bitcast(broadcast(builder, a_pair), _PAIRS)
                    for variable, b_pairs in zip(sums[row], b_row, strict=True):
                        builder.store(_add_pair_products(builder, builder.load(variable), a_pairs, b_pairs), variable)
        return [[builder.load(variable) for variable in row_sums] for row_sums in sums]

    def emit(builder: Any, height: int, groups: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> None:
        totals = [_variables(builder, [_FLOATS(None)] * 2) for _ in range(height)]
        with cgutils.for_range(builder, groups) as loop:
            weights = _offset(builder, b, loop.index, GROUP_BYTES)
            sums = emit_group(builder, height, loop.index, a, weights, ahead)
            scales = _load_bfloat16(builder, builder.add(weights, I64(GROUP * PANEL)))
            for row in range(height):
                for variable, own_sums, scale in zip(totals[row], sums[row], scales, strict=True):
                    as_floats = builder.sitofp(own_sums, _FLOATS)
                    builder.store(_multiply_add(builder, as_floats, scale, builder.load(variable)), variable)
        for row in range(height):
            scale_address = _offset(builder, _address(builder, a, I64(row)), groups, 2 * GROUP)
            scale = broadcast(builder, _load(builder, scale_address, F32))
            terms = zip(totals[row], _load_row(builder, start, I64(row), PANEL), strict=True)
            results = [_multiply_add(builder, builder.load(variable), scale, bias) for variable, bias in terms]
            _store_row(builder, out, I64(row), results)

    @intrinsic
    def tile(_: Any, rows: Any, groups: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> Any:
        signature = types.void(types.int64, types.int64, _MATRIX, _MATRIX, _MATRIX, types.int64, _MATRIX)
        return signature, _for_each_height(emit, TILE_ROWS)

    return tile


def _for_each_height(emit: Callable[..., None], most_rows: int) -> Callable[..., None]:
    """A loop of its own for each number of rows keeps every sum in a register."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        rows, *operands = values
        end = builder.append_basic_block()
        switch = builder.switch(rows, end)
        for height in range(1, most_rows + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(height), block)
            builder.position_at_end(block)
            emit(builder, height, *operands)
            builder.branch(end)
        builder.position_at_end(end)

    return generate


def _variables(builder: Any, values: list[Any]) -> list[Any]:
    variables = [cgutils.alloca_once(builder, value.type) for value in values]
    for variable, value in zip(variables, values, strict=True):
        builder.store(value, variable)
    return variables


def _offset(builder: Any, address: Any, index: Any, stride: int) -> Any:
    return builder.add(address, builder.mul(index, I64(stride)))


def _address(builder: Any, matrix: Any, *indices: Any) -> Any:
    address, *strides = cgutils.unpack_tuple(builder, matrix)
    for index, stride in zip(indices, strides, strict=True):
        address = builder.add(address, builder.mul(index, stride))
    return address


def _load(builder: Any, address: Any, item_type: Any) -> Any:
    return builder.load(as_pointer(builder, address, item_type), align=1)


def _load_row(builder: Any, matrix: Any, row: Any, width: int, dtype: str = "float32") -> list[Any]:
    """`width` numbers in `dtype`, as vectors of fp32."""
    address = _address(builder, matrix, row)
    if dtype == "bfloat16":
        return _load_bfloat16(builder, address)
    if dtype == "float16":
        halves = ir.VectorType(ir.HalfType(), LANES)
        places = (builder.add(address, I64(2 * first)) for first in range(0, width, LANES))
        return [builder.fpext(_load(builder, place, halves), _FLOATS) for place in places]
    return [_load(builder, builder.add(address, I64(FLOAT * first)), _FLOATS) for first in range(0, width, LANES)]


def _load_bfloat16(builder: Any, address: Any) -> list[Any]:
    """PANEL numbers that lie as [LANES, 2]. A bf16 is the upper half of an fp32, so each vector takes one operation."""
    pairs = _load(builder, address, _SUMS)
    first = builder.shl(pairs, broadcast(builder, I32(16)))
    second = builder.and_(pairs, broadcast(builder, I32(-(2**16))))
    return [builder.bitcast(first, _FLOATS), builder.bitcast(second, _FLOATS)]


def _store_row(builder: Any, matrix: Any, row: Any, vectors: list[Any]) -> None:
    address = _address(builder, matrix, row)
    for at, vector in enumerate(vectors):
        place = _offset(builder, address, I64(at), FLOAT * LANES)
        builder.store(vector, as_pointer(builder, place, _FLOATS), align=FLOAT)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"fma.v{LANES}f32", _FLOATS, a, b, c)


def _add_pair_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each sum gains the products of its two pairs of 16-bit integers. With VNNI that is one instruction."""
    if HAS_VNNI:
        operands = (builder.bitcast(pairs, _SUMS) for pairs in (a, b))
        return call_llvm(builder, f"x86.avx512.vpdpwssd.{32 * LANES}", _SUMS, sums, *operands)
    name = "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd"
    added = builder.add(sums, call_llvm(builder, name, _SUMS, a, b))
    # An empty instruction keeps LLVM from regrouping the additions, which would need more registers than there are.
    return builder.asm(ir.FunctionType(_SUMS, [_SUMS]), "", "=v,0", [added], side_effect=False)


def _prefetch(builder: Any, address: Any, keep: bool) -> None:
    """One cache line. Unless `keep` is set, it bypasses the larger caches."""
    for_reading = I32(0)
    locality = I32(2 if keep else 0)
    data_cache = I32(1)
    call_llvm(
        builder, "prefetch.p0", ir.VoidType(), as_pointer(builder, address, I8), for_reading, locality, data_cache
    )
