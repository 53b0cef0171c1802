"""Tokens times packed weights. The weights stream from memory once, so a small tree costs what one token does."""

from typing import Any

from eagle.native.simd import FEATURES, FLOAT, LANES, TILE_ROWS, kernel, make_tile
from eagle.native.steps import locate, stride

PANEL = 2 * LANES  # outputs whose weights lie together, as [inputs, PANEL]
DTYPES = ("bfloat16", "float16", "float32")
AHEAD = 6144  # bytes; the processor's own prefetcher gives up at each page
BLOCK = 8 * TILE_ROWS  # tokens that stay in the cache while the weights pass by
STREAMS = "+sse4a" in FEATURES  # AMD's cores lose no bandwidth when weights bypass the caches, where the head is


def _product(dtype: str) -> Any:
    line = PANEL * (4 if dtype == "float32" else 2)
    kept, streamed = make_tile(PANEL, dtype), make_tile(PANEL, dtype, keep=not STREAMS)
    streams = kernel((lambda at, pace: ((at, pace), (at + 64, pace))) if line > 64 else lambda at, pace: ((at, pace),))

    @kernel
    def run(job: Any, step: Any, first: int, tokens: int, panel: int) -> None:
        weights, tiles = step.b.offset + panel * step.size * line, (tokens + TILE_ROWS - 1) // TILE_ROWS
        for number in range(tiles):
            start, stop = first + tokens * number // tiles, first + tokens * (number + 1) // tiles
            out = (locate(job, step.out, start) + panel * PANEL * FLOAT, stride(job, step.out))
            bias, a = (step.c + panel * PANEL * FLOAT, 0), (locate(job, step.a, start), stride(job, step.a), FLOAT)
            if tiles == 1 and not step.reused:
                streamed(stop - start, step.size, out, bias, a, (weights, line), streams(weights + AHEAD, line))
            else:  # each of several tiles fetches its share of the next panel
                ahead = weights + (AHEAD if tiles == 1 else step.size * line * (tiles + number) // tiles)
                kept(stop - start, step.size, out, bias, a, (weights, line), streams(ahead, -(-line // tiles)))

    return run


_bfloat16, _float16, _float32 = map(_product, DTYPES)


@kernel
def multiply(job: Any, step: Any, thread: int, threads: int) -> None:
    panels, blocks = step.rows // PANEL, (job.tokens + BLOCK - 1) // BLOCK
    for block in range(blocks):
        first = job.tokens * block // blocks
        tokens = job.tokens * (block + 1) // blocks - first
        for panel in range(panels * thread // threads, panels * (thread + 1) // threads):
            if step.dtype == 0:
                _bfloat16(job, step, first, tokens, panel)
            elif step.dtype == 1:
                _float16(job, step, first, tokens, panel)
            else:
                _float32(job, step, first, tokens, panel)
