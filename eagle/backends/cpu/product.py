"""This kernel multiplies tokens by packed weights.

The weights stream from memory once, so a small tree costs what one token does.
"""

from typing import Any

from eagle.backends.cpu.simd import FEATURES, FLOAT, LANES, TILE_ROWS, kernel, make_tile
from eagle.backends.cpu.steps import locate, stride

PANEL = 2 * LANES  # outputs whose weights lie together, as [inputs, PANEL]
DTYPES = ("bfloat16", "float16", "float32")
CACHE_LINE = 64  # bytes
PREFETCH_DISTANCE = 6144  # bytes; the processor's own prefetcher gives up at each page
BLOCK = 8 * TILE_ROWS  # tokens that stay in the cache while the weights pass by
BYPASS_CACHES = "+sse4a" in FEATURES  # AMD's cores lose no bandwidth when weights bypass the caches, where the head is


def _make_panel_product(dtype: str) -> Any:
    """Return the kernel that multiplies a block of tokens by one panel of weights held in `dtype`."""
    row_bytes = PANEL * (4 if dtype == "float32" else 2)  # one input's weights in a panel
    cached_tile = make_tile(PANEL, dtype)
    streaming_tile = make_tile(PANEL, dtype, keep=not BYPASS_CACHES)
    # A tile prefetches one stream, (address, stride), for each cache line in a row of the panel.
    if row_bytes > CACHE_LINE:
        streams = kernel(lambda address, advance: ((address, advance), (address + CACHE_LINE, advance)))
    else:
        streams = kernel(lambda address, advance: ((address, advance),))

    @kernel
    def run(job: Any, step: Any, first_token: int, tokens: int, panel: int) -> None:
        weights = step.b.offset + panel * step.size * row_bytes
        tiles = (tokens + TILE_ROWS - 1) // TILE_ROWS
        for tile in range(tiles):
            start = first_token + tokens * tile // tiles
            stop = first_token + tokens * (tile + 1) // tiles
            # Each matrix is an address and its strides, as `make_tile` describes.
            out = (locate(job, step.out, start) + panel * PANEL * FLOAT, stride(job, step.out))
            bias = (step.c + panel * PANEL * FLOAT, 0)
            a = (locate(job, step.a, start), stride(job, step.a), FLOAT)
            b = (weights, row_bytes)
            if tiles == 1 and not step.reused:
                ahead = streams(weights + PREFETCH_DISTANCE, row_bytes)
                streaming_tile(stop - start, step.size, out, bias, a, b, ahead)
            else:
                # Each of several tiles fetches its share of the next panel.
                distance = PREFETCH_DISTANCE if tiles == 1 else step.size * row_bytes * (tiles + tile) // tiles
                advance = -(-row_bytes // tiles)  # rounded up
                ahead = streams(weights + distance, advance)
                cached_tile(stop - start, step.size, out, bias, a, b, ahead)

    return run


_bfloat16_product, _float16_product, _float32_product = map(_make_panel_product, DTYPES)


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
            if step.dtype == 0:  # an index into DTYPES
                _bfloat16_product(job, step, first_token, tokens, panel)
            elif step.dtype == 1:
                _float16_product(job, step, first_token, tokens, panel)
            else:
                _float32_product(job, step, first_token, tokens, panel)
