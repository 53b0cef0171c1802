"""The innermost loops of all matrix products, each of which keeps a tile of sums in registers.

A matrix is given as a tuple of its address and a stride for each index. Sums are made in order of depth, so a row's
result does not depend on the rows beside it.

Packed weights are dealt out to several planes in turn, which lie far apart. A core reads memory about a fifth faster
from four places at once than from one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from eagle.backends.cpu.instructions import (
    FLOATS,
    INTEGER_PAIRS,
    INTEGERS,
    add_pair_products,
    advance,
    element,
    keep_in_order,
    load_at,
    load_bfloat16,
    load_row,
    multiply_add,
    new_variables,
    prefetch,
    store_row,
)
from eagle.backends.cpu.simd import CACHE_LINE, F32, FLOAT, I8, I32, I64, LANES, broadcast

TILE_ROWS = 12 if LANES == 16 else 6  # a tile's sums must fit in the registers: 32 with AVX-512, 16 with AVX2
PANEL = 2 * LANES  # outputs whose weights lie together
GROUP = 64  # 8-bit weights of one output that share a scale
PLANES = 4
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1}

_PAIR = types.UniTuple(types.int64, 2)


class _PanelOperands(NamedTuple):
    """A panel tile's arguments after `rows`, as LLVM values."""

    inputs: Any
    out: Any
    bias: Any
    a: Any
    weights: Any
    ahead: Any


def make_tile(width: int, most_rows: int = TILE_ROWS) -> Any:
    """Return the product of fp32 matrices: `tile(rows, depth, out, start, a, b, ahead)`.

    It sets out = start + a @ b. out and start are [rows, width], a is [rows, depth] and b is [depth, width]. Only a has
    a column stride. Each step along the depth prefetches from the two streams in `ahead`, each (address, stride).
    """

    def emit(builder: Any, height: int, depth: Any, out: Any, start: Any, a: Any, b: Any, ahead: Any) -> None:
        with _sums(builder, height, width, start, out) as sums, cgutils.for_range(builder, depth) as loop:
            for stream in cgutils.unpack_tuple(builder, ahead):
                prefetch(builder, element(builder, stream, loop.index), keep=True)
            column = [element(builder, a, I64(row), loop.index) for row in range(height)]
            _add_outer_product(builder, sums, column, load_row(builder, element(builder, b, loop.index), width))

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

    def emit(builder: Any, height: int, *values: Any) -> None:
        if dtype == "int8":
            _integer_product(builder, height, _PanelOperands(*values), keep)
        else:
            _float_product(builder, height, _PanelOperands(*values), keep, dtype)

    @intrinsic
    def tile(_: Any, rows: Any, inputs: Any, out: Any, bias: Any, a: Any, weights: Any, ahead: Any) -> Any:
        signature = types.void(types.int64, types.int64, _PAIR, _PAIR, _PAIR, types.UniTuple(types.int64, 3), _PAIR)
        return signature, _for_each_height(emit, TILE_ROWS)

    return tile


def run_inputs(item_bytes: int) -> int:
    """How many of a panel's inputs lie together in a plane: those of a cache line, and at least one."""
    return max(1, CACHE_LINE // (PANEL * item_bytes))


def _each_run(builder: Any, turn: Any, item_bytes: int, operands: _PanelOperands, keep: bool) -> Iterator[tuple]:
    """One turn through the planes, with its prefetches. Yields each run's first input and its address."""
    address, plane_bytes, _ = cgutils.unpack_tuple(builder, operands.weights)
    inputs = run_inputs(item_bytes)
    run_bytes = inputs * PANEL * item_bytes
    for plane in range(PLANES):
        for line in range(0, run_bytes, CACHE_LINE):
            wanted = builder.add(element(builder, operands.ahead, turn), I64(line))
            prefetch(builder, advance(builder, wanted, plane_bytes, plane), keep)
        first_input = advance(builder, I64(plane * inputs), turn, PLANES * inputs)
        yield first_input, advance(builder, advance(builder, address, turn, run_bytes), plane_bytes, plane)


def _float_product(builder: Any, height: int, operands: _PanelOperands, keep: bool, dtype: str) -> None:
    inputs, out, bias, a, weights, _ = operands
    item_bytes = ITEM_BYTES[dtype]
    run = run_inputs(item_bytes)

    def add_input(index: Any, address: Any) -> None:
        column = [advance(builder, element(builder, a, I64(row)), index, FLOAT) for row in range(height)]
        _add_outer_product(builder, sums, column, load_row(builder, address, PANEL, dtype), in_order=True)

    with _sums(builder, height, PANEL, bias, out) as sums:
        turns = builder.udiv(inputs, I64(PLANES * run))
        with cgutils.for_range(builder, turns) as loop:
            for first, address in _each_run(builder, loop.index, item_bytes, operands, keep):
                for step in range(run):
                    add_input(builder.add(first, I64(step)), builder.add(address, I64(step * PANEL * item_bytes)))
        # The inputs of a last turn that is not full.
        start, plane_bytes, _ = cgutils.unpack_tuple(builder, weights)
        with cgutils.for_range(builder, builder.urem(inputs, I64(PLANES * run))) as loop:
            plane = builder.add(start, builder.mul(builder.udiv(loop.index, I64(run)), plane_bytes))
            in_plane = advance(builder, builder.urem(loop.index, I64(run)), turns, run)
            index = advance(builder, loop.index, turns, PLANES * run)
            add_input(index, advance(builder, plane, in_plane, PANEL * item_bytes))


def _integer_product(builder: Any, height: int, operands: _PanelOperands, keep: bool) -> None:
    """Each row of a is what a QUANTIZE step writes. A run is [pairs of inputs, PANEL, 2]. A group's sums are exact."""
    inputs, out, bias, a, weights, _ = operands
    run = run_inputs(1)
    turns = GROUP // (PLANES * run)  # in a group

    def add_pair(sums: list[list[Any]], first_input: Any, address: Any) -> None:
        halves = (address, builder.add(address, I64(PANEL)))
        b_row = [builder.sext(load_at(builder, half, ir.VectorType(I8, PANEL)), INTEGER_PAIRS) for half in halves]
        for row, own_sums in enumerate(sums):
            a_pair = load_at(builder, advance(builder, element(builder, a, I64(row)), first_input, 2), I32)
            a_pairs = builder.bitcast(broadcast(builder, a_pair), INTEGER_PAIRS)
            for variable, b_pairs in zip(own_sums, b_row, strict=True):
                new_sum = add_pair_products(builder, builder.load(variable), a_pairs, b_pairs)
                builder.store(keep_in_order(builder, new_sum), variable)

    def group_sums(group: Any) -> list[list[Any]]:
        sums = [new_variables(builder, [INTEGERS(None)] * 2) for _ in range(height)]
        with cgutils.for_range(builder, I64(turns)) as loop:
            turn = advance(builder, loop.index, group, turns)
            for first, address in _each_run(builder, turn, 1, operands, keep):
                for step in range(0, run, 2):
                    add_pair(sums, builder.add(first, I64(step)), builder.add(address, I64(step * PANEL)))
        return [[builder.sitofp(builder.load(variable), FLOATS) for variable in own_sums] for own_sums in sums]

    groups = builder.udiv(builder.add(inputs, I64(GROUP - 1)), I64(GROUP))
    totals = [new_variables(builder, [FLOATS(None)] * 2) for _ in range(height)]
    with cgutils.for_range(builder, groups) as loop:
        scales_address = advance(builder, builder.extract_value(weights, 2), loop.index, 2 * PANEL)
        prefetch(builder, builder.add(scales_address, I64(4 * CACHE_LINE)), keep)
        sums = group_sums(loop.index)
        scales = load_bfloat16(builder, scales_address)
        for own_totals, own_sums in zip(totals, sums, strict=True):
            for variable, group_sum, scale in zip(own_totals, own_sums, scales, strict=True):
                builder.store(multiply_add(builder, group_sum, scale, builder.load(variable)), variable)

    for row in range(height):
        scale_address = advance(builder, element(builder, a, I64(row)), groups, 2 * GROUP)
        scale = broadcast(builder, load_at(builder, scale_address, F32))
        terms = zip(totals[row], load_row(builder, element(builder, bias, I64(row)), PANEL), strict=True)
        results = [multiply_add(builder, builder.load(total), scale, own_bias) for total, own_bias in terms]
        store_row(builder, out, I64(row), results)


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
    sums = [new_variables(builder, load_row(builder, element(builder, start, row), width)) for row in rows]
    yield sums
    for row, own_sums in zip(rows, sums, strict=True):
        store_row(builder, out, row, [builder.load(variable) for variable in own_sums])


def _add_outer_product(
    builder: Any, sums: list[list[Any]], column: list[Any], b_row: list[Any], in_order: bool = False
) -> None:
    """`column` is the address of one float for each row."""
    for own_sums, address in zip(sums, column, strict=True):
        a_value = broadcast(builder, load_at(builder, address, F32))
        for variable, b_values in zip(own_sums, b_row, strict=True):
            new_sum = multiply_add(builder, a_value, b_values, builder.load(variable))
            builder.store(keep_in_order(builder, new_sum) if in_order else new_sum, variable)
