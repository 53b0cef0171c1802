"""These kernels multiply tokens by packed weights.

The weights stream from memory once, so a small tree costs what one token does.
"""

from typing import Any

from eagle.backends.cpu.simd import (
    CACHE_LINE,
    FEATURES,
    FLOAT,
    LANES,
    floats,
    highest,
    kernel,
    larger,
    load,
    nearest,
    splat,
    store_int16,
    total,
)
from eagle.backends.cpu.steps import BFLOAT16, FLOAT16, FLOAT32, locate, stride
from eagle.backends.cpu.tiles import GROUP, GROUP_BYTES, PANEL, TILE_ROWS, make_integer_tile, make_tile

PREFETCH_DISTANCE = 1024  # bytes for each token; the processor's own prefetcher gives up at each page
BLOCK = 8 * TILE_ROWS  # tokens that stay in the cache while the weights pass by
BYPASS_CACHES = "+sse4a" in FEATURES  # AMD's cores lose no bandwidth when weights bypass the caches, where the head is
INT16_MAX = 32767


def _float_tile(dtype: str, row_bytes: int, keep: bool) -> Any:
    """A tile that is called as the integer one is. It prefetches one stream for each cache line in a row of weights."""
    tile = make_tile(PANEL, dtype, keep)
    if row_bytes > CACHE_LINE:
        streams = kernel(lambda address, advance: ((address, advance), (address + CACHE_LINE, advance)))
    else:
        streams = kernel(lambda address, advance: ((address, advance),))

    @kernel
    def run(rows: int, depth: int, out: Any, bias: Any, a: Any, weights: int, ahead: Any) -> None:
        tile(rows, depth, out, bias, (a[0], a[1], FLOAT), (weights, row_bytes), streams(ahead[0], ahead[1]))

    return run


def _make_panel_product(dtype: str) -> Any:
    """Return the kernel that multiplies a block of tokens by one panel of weights held in `dtype`."""
    # A panel is a run of units, each for `unit_inputs` inputs. A tile prefetches once for each `fetch_bytes` of them.
    if dtype == "int8":
        unit_inputs = GROUP
        unit_bytes = GROUP_BYTES
        fetch_bytes = GROUP_BYTES * CACHE_LINE // (GROUP * PANEL)
        cached_tile, streaming_tile = (make_integer_tile(keep) for keep in (True, not BYPASS_CACHES))
    else:
        unit_inputs = 1
        unit_bytes = fetch_bytes = PANEL * (4 if dtype == "float32" else 2)
        cached_tile, streaming_tile = (_float_tile(dtype, unit_bytes, keep) for keep in (True, not BYPASS_CACHES))

    @kernel
    def run(job: Any, step: Any, first_token: int, tokens: int, panel: int) -> None:
        units = (step.size + unit_inputs - 1) // unit_inputs
        panel_bytes = units * unit_bytes
        weights = step.b.offset + panel * panel_bytes
        tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
        ahead = PREFETCH_DISTANCE * tokens
        for tile in range(tiles):
            start = first_token + tokens * tile // tiles
            stop = first_token + tokens * (tile + 1) // tiles
            out = (locate(job, step.out, start) + panel * PANEL * FLOAT, stride(job, step.out))
            bias = (step.c + panel * PANEL * FLOAT, 0)
            a = (locate(job, step.a, start), stride(job, step.a))
            if tiles == 1 and not step.reused:
                streaming_tile(stop - start, units, out, bias, a, weights, (weights + ahead, fetch_bytes))
            else:
                # Each of several tiles fetches its share of the next panel.
                distance = ahead if tiles == 1 else panel_bytes * (tiles + tile) // tiles
                advance = -(-fetch_bytes // tiles)  # rounded up
                cached_tile(stop - start, units, out, bias, a, weights, (weights + distance, advance))

    return run


_bfloat16_product = _make_panel_product("bfloat16")
_float16_product = _make_panel_product("float16")
_float32_product = _make_panel_product("float32")
_int8_product = _make_panel_product("int8")


@kernel
def multiply(job: Any, step: Any, thread: int, threads: int) -> None:
    """Run this thread's share of the panels of a PRODUCT step: out [tokens, outputs] = a [tokens, inputs] @ b + c."""
    panels = step.rows // PANEL
    blocks = (job.tokens + BLOCK - 1) // BLOCK
    for block in range(blocks):
        first_token = job.tokens * block // blocks
        tokens = job.tokens * (block + 1) // blocks - first_token
        first_panel = panels * thread // threads
        stop_panel = panels * (thread + 1) // threads
        for panel in range(first_panel, stop_panel):
            if step.dtype == BFLOAT16:
                _bfloat16_product(job, step, first_token, tokens, panel)
            elif step.dtype == FLOAT16:
                _float16_product(job, step, first_token, tokens, panel)
            elif step.dtype == FLOAT32:
                _float32_product(job, step, first_token, tokens, panel)
            else:
                _int8_product(job, step, first_token, tokens, panel)


@kernel
def quantize(job: Any, step: Any, token: int) -> None:
    """Round one token's input to 16-bit integers. Eight bits would not do: a few inputs dwarf the rest."""
    source = locate(job, step.a, token)
    out = locate(job, step.out, token)
    largest = splat(1e-30)
    not_finite = splat(0.0)  # becomes NaN, and so does the product
    for index in range(0, step.size, LANES):
        x = load(source + index * FLOAT, step.size - index)
        largest = larger(larger(x, x * -1.0), largest)
        not_finite = not_finite + x * 0.0
    limit = highest(largest)
    padded_size = (step.size + GROUP - 1) // GROUP * GROUP
    for index in range(0, padded_size, LANES):
        x = load(source + index * FLOAT, step.size - index)
        store_int16(out + 2 * index, nearest(x * (INT16_MAX / limit)))
    floats(out + 2 * padded_size)[0] = limit / INT16_MAX + total(not_finite)
