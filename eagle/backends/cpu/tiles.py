"""The innermost loops of all matrix products, each of which keeps a tile of sums in registers.

A matrix is given as a tuple of its address and a stride for each index. Sums are made in order of depth, so a row's
result does not depend on the rows beside it.

Packed weights are dealt out to several planes in turn, which lie far apart. A core reads memory about a fifth faster
from four places at once than from one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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
PLANES = 4
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1}
HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES

_FLOATS = ir.VectorType(F32, LANES)
_SUMS = ir.VectorType(I32, LANES)
_PAIRS = ir.VectorType(I16, 2 * LANES)
_PAIR = types.UniTuple(types.int64, 2)


def make_tile(width: int, most_rows: int = TILE_ROWS) -> Any:
    """Return the product of fp32 matrices: `tile(rows, depth, out, start, a, b, ahead)`.

    It sets out = start + a @ b. out and start are [rows, width], a is [rows, depth] and b is [depth, width]. Only a has
    a column stride. Each step along the depth prefetches from the two streams in `ahead`, each (address, stride).
    """

    def emit(builder: Any, height: int, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> None:
        with _sums(builder, height, width, start, out) as sums, cgutils.for_range(builder, depth) as loop:
            for stream in cgutils.unpack_tuple(builder, ahead):
                _prefetch(builder, _address(builder, stream, loop.index), keep=True)
            column = [_address(builder, a, I64(row), loop.index) for row in range(height)]
            _add_outer_product(builder, sums, column, _load_row(builder, _address(builder, b, loop.index), width))

    @intrinsic
    def tile(_: Any, rows: Any, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> Any:
        operands = (_PAIR, _PAIR, types.UniTuple(types.int64, 3), _PAIR, types.UniTuple(_PAIR, 2))
        return types.void(types.int64, types.int64, *operands), _for_each_height(emit, most_rows)

    return tile


def make_panel_tile(dtype: str, keep: bool) -> Any:
    """Return the product with a panel in `dtype`: `tile(rows, inputs, out, bias, a, weights, ahead)`.

    `weights` is the panel's address in the first plane, the bytes from one plane to the next, and the address of its
    scales if it has any. `ahead` is where to prefetch in the first plane, and how far that moves with each turn through
    the planes. Unless `keep` is set, what is prefetched bypasses the larger caches.
    """
    emit = _emit_integer_product if dtype == "int8" else _emit_float_product

    @intrinsic
    def tile(_: Any, rows: Any, inputs: Any, out: Any, bias: Any, a: Any, weights: Any, ahead: Any) -> Any:
        signature = types.void(types.int64, types.int64, _PAIR, _PAIR, _PAIR, types.UniTuple(types.int64, 3), _PAIR)
        return signature, _for_each_height(partial(emit, dtype, keep), TILE_ROWS)

    return tile


def run_inputs(item_bytes: int) -> int:
    """How many of a panel's inputs lie together in a plane: those of a cache line, and at least one."""
    return max(1, CACHE_LINE // (PANEL * item_bytes))


def _each_run(
    builder: Any, turn: Any, item_bytes: int, weights: Any, ahead: Any, keep: bool
) -> Iterator[tuple[Any, Any]]:
    """One turn through the planes, with its prefetches. Yields each run's first input and its address."""
    address, plane_bytes, _ = cgutils.unpack_tuple(builder, weights)
    inputs = run_inputs(item_bytes)
    run_bytes = inputs * PANEL * item_bytes
    for plane in range(PLANES):
        for line in range(0, run_bytes, CACHE_LINE):
            wanted = builder.add(_address(builder, ahead, turn), I64(line))
            _prefetch(builder, _offset(builder, wanted, plane_bytes, plane), keep)
        first_input = _offset(builder, I64(plane * inputs), turn, PLANES * inputs)
        yield first_input, _offset(builder, _offset(builder, address, turn, run_bytes), plane_bytes, plane)


def _emit_float_product(
    dtype: str,
    keep: bool,
    builder: Any,
    height: int,
    inputs: Any,
    out: Any,
    bias: Any,
    a: Any,
    weights: Any,
    ahead: Any,
) -> None:
    """The arithmetic is fp32."""
    item_bytes = ITEM_BYTES[dtype]
    run = run_inputs(item_bytes)

    def add_input(index: Any, address: Any) -> None:
        column = [_offset(builder, _address(builder, a, I64(row)), index, FLOAT) for row in range(height)]
        _add_outer_product(builder, sums, column, _load_row(builder, address, PANEL, dtype), in_order=True)

    with _sums(builder, height, PANEL, bias, out) as sums:
        turns = builder.udiv(inputs, I64(PLANES * run))
        with cgutils.for_range(builder, turns) as loop:
            for first, address in _each_run(builder, loop.index, item_bytes, weights, ahead, keep):
                for step in range(run):
                    add_input(builder.add(first, I64(step)), builder.add(address, I64(step * PANEL * item_bytes)))
        # The inputs of a last turn that is not full.
        start, plane_bytes, _ = cgutils.unpack_tuple(builder, weights)
        with cgutils.for_range(builder, builder.urem(inputs, I64(PLANES * run))) as loop:
            plane = builder.add(start, builder.mul(builder.udiv(loop.index, I64(run)), plane_bytes))
            in_plane = _offset(builder, builder.urem(loop.index, I64(run)), turns, run)
            add_input(
                _offset(builder, loop.index, turns, PLANES * run), _offset(builder, plane, in_plane, PANEL * item_bytes)
            )


def _emit_integer_product(
    _dtype: str,
    keep: bool,
    builder: Any,
    height: int,
    inputs: Any,
    out: Any,
    bias: Any,
    a: Any,
    weights: Any,
    ahead: Any,
) -> None:
    """Each row of a is what a QUANTIZE step writes. A run is [pairs of inputs, PANEL, 2]. A group's sums are exact."""
    run = run_inputs(1)
    turns = GROUP // (PLANES * run)  # in a group

    def add_pair(sums: list[list[Any]], first_input: Any, address: Any) -> None:
        halves = (address, builder.add(address, I64(PANEL)))
        b_row = [builder.sext(_load(builder, half, ir.VectorType(I8, PANEL)), _PAIRS) for half in halves]
        for row, own_sums in enumerate(sums):
            a_pair = _load(builder, _offset(builder, _address(builder, a, I64(row)), first_input, 2), I32)
            a_pairs = builder.bitcast(broadcast(builder, a_pair), _PAIRS)
            for variable, b_pairs in zip(own_sums, b_row, strict=True):
                new_sum = _add_pair_products(builder, builder.load(variable), a_pairs, b_pairs)
                builder.store(_in_order(builder, new_sum), variable)

    def group_sums(group: Any) -> list[list[Any]]:
        sums = [_variables(builder, [_SUMS(None)] * 2) for _ in range(height)]
        with cgutils.for_range(builder, I64(turns)) as loop:
            for first, address in _each_run(
                builder, _offset(builder, loop.index, group, turns), 1, weights, ahead, keep
            ):
                for step in range(0, run, 2):
                    add_pair(sums, builder.add(first, I64(step)), builder.add(address, I64(step * PANEL)))
        return [[builder.sitofp(builder.load(variable), _FLOATS) for variable in own_sums] for own_sums in sums]

    groups = builder.udiv(builder.add(inputs, I64(GROUP - 1)), I64(GROUP))
    totals = [_variables(builder, [_FLOATS(None)] * 2) for _ in range(height)]
    with cgutils.for_range(builder, groups) as loop:
        scales_address = _offset(builder, builder.extract_value(weights, 2), loop.index, 2 * PANEL)
        _prefetch(builder, builder.add(scales_address, I64(4 * CACHE_LINE)), keep)
        sums = group_sums(loop.index)
        scales = _load_bfloat16(builder, scales_address)
        for own_totals, own_sums in zip(totals, sums, strict=True):
            for variable, group_sum, scale in zip(own_totals, own_sums, scales, strict=True):
                builder.store(_multiply_add(builder, group_sum, scale, builder.load(variable)), variable)

    for row in range(height):
        scale = broadcast(
            builder, _load(builder, _offset(builder, _address(builder, a, I64(row)), groups, 2 * GROUP), F32)
        )
        terms = zip(totals[row], _load_row(builder, _address(builder, bias, I64(row)), PANEL), strict=True)
        _store_row(
            builder, out, I64(row), [_multiply_add(builder, builder.load(total), scale, b) for total, b in terms]
        )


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


@contextmanager
def _sums(builder: Any, height: int, width: int, start: Any, out: Any) -> Iterator[list[list[Any]]]:
    """Variables for each row, which begin as `start` and end in `out`."""
    rows = [I64(row) for row in range(height)]
    sums = [_variables(builder, _load_row(builder, _address(builder, start, row), width)) for row in rows]
    yield sums
    for row, own_sums in zip(rows, sums, strict=True):
        _store_row(builder, out, row, [builder.load(variable) for variable in own_sums])


def _add_outer_product(
    builder: Any, sums: list[list[Any]], column: list[Any], b_row: list[Any], in_order: bool = False
) -> None:
    """`column` is the address of one float for each row."""
    for own_sums, address in zip(sums, column, strict=True):
        a_value = broadcast(builder, _load(builder, address, F32))
        for variable, b_values in zip(own_sums, b_row, strict=True):
            new_sum = _multiply_add(builder, a_value, b_values, builder.load(variable))
            builder.store(_in_order(builder, new_sum) if in_order else new_sum, variable)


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


def _load_row(builder: Any, address: Any, width: int, dtype: str = "float32") -> list[Any]:
    """`width` numbers in `dtype`, as vectors of fp32."""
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
    return builder.add(sums, call_llvm(builder, name, _SUMS, a, b))


def _in_order(builder: Any, value: Any) -> Any:
    """An empty instruction. Without it LLVM reorders an unrolled tile, so that sums spill or wait for each other."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0,~{memory}", [value], side_effect=True)


def _prefetch(builder: Any, address: Any, keep: bool) -> None:
    """One cache line. Unless `keep` is set, it bypasses the larger caches."""
    for_reading = I32(0)
    locality = I32(2 if keep else 0)
    data_cache = I32(1)
    call_llvm(
        builder, "prefetch.p0", ir.VoidType(), as_pointer(builder, address, I8), for_reading, locality, data_cache
    )
