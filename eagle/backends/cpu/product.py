"""These kernels multiply tokens by packed weights.

The weights stream from memory once, so a small tree costs what one token does.
"""

from typing import Any

from eagle.backends.cpu.simd import (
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
from eagle.backends.cpu.tiles import GROUP, ITEM_BYTES, PANEL, PLANES, TILE_ROWS, make_panel_tile, run_inputs

PREFETCH_DISTANCE = 640  # bytes; the processor's own prefetcher gives up at each page
PREFETCH_PER_TOKEN = 128
BLOCK = 8 * TILE_ROWS  # tokens that stay in the cache while the weights pass by
BYPASS_CACHES = "+sse4a" in FEATURES  # AMD's cores lose no bandwidth when weights bypass the caches, where the head is
INT16_MAX = 32767


def _make_panel_product(dtype: str) -> Any:
    """Return the kernel that multiplies a block of tokens by one panel of weights held in `dtype`."""
    cached_tile = make_panel_tile(dtype, keep=True)
    streaming_tile = make_panel_tile(dtype, keep=not BYPASS_CACHES)
    run_bytes = run_inputs(ITEM_BYTES[dtype]) * PANEL * ITEM_BYTES[dtype]

    @kernel
    def run(job: Any, step: Any, first_token: int, tokens: int, panel: int) -> None:
        panel_bytes = step.panel_bytes  # in each plane
        address = step.b.offset + panel * panel_bytes
        groups = (step.size + GROUP - 1) // GROUP
        scales = step.b.offset + PLANES * step.plane_bytes + panel * groups * PANEL * 2  # they follow the last plane
        weights = (address, step.plane_bytes, scales)
        near = PREFETCH_DISTANCE + PREFETCH_PER_TOKEN * tokens
        tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
        for tile in range(tiles):
            start = first_token + tokens * tile // tiles
            rows = first_token + tokens * (tile + 1) // tiles - start
            out = (locate(job, step.out, start) + panel * PANEL * FLOAT, stride(job, step.out))
            bias = (step.c + panel * PANEL * FLOAT, 0)
            a = (locate(job, step.a, start), stride(job, step.a))
            if tiles == 1 and not step.reused:
                streaming_tile(rows, step.size, out, bias, a, weights, (address + near, run_bytes))
            else:
                # Each of several tiles fetches its share of the next panel.
                distance = near if tiles == 1 else panel_bytes * (tiles + tile) // tiles
                advance = -(-run_bytes // tiles)  # rounded up
                cached_tile(rows, step.size, out, bias, a, weights, (address + distance, advance))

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
