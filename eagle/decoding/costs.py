"""What the parts of a round cost on this machine."""

import time
from collections.abc import Callable

import numpy as np
import torch

from eagle.attention import CachedAttention, KVCache, causal
from eagle.decoding.drafter import Backlog, Drafter
from eagle.decoding.sampling import Sampler, argmax
from eagle.decoding.shapes import DynamicTree
from eagle.decoding.tree import Tree
from eagle.decoding.tuned import TunedHead
from eagle.ranks import Ranks
from eagle.target import Target

SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
WIDE = 12  # nodes in the wider of the two levels that are timed
PATIENCE = 0.3  # seconds for repeating the passes, since the first answer waits for them


class Costs:
    """Seconds, measured once and interpolated.

    A verification costs what its tokens cost the layers, however they are split into rows, plus attention:
    for each cached token, a price to read it and a price per node that looks at it.
    """

    @torch.inference_mode()
    def __init__(self, target: Target, head: TunedHead | None, batch_size: int) -> None:
        self._target = target
        cache = KVCache(target.specs)

        def verify(rows: int, size: int, context: int = 0) -> Callable[[], object]:
            tokens = torch.arange(rows * size, device=target.device).view(rows, size) % target.vocab_size

            def run() -> None:
                cache.reserve(rows, 0)
                cache.lengths = [context] * cache.rows
                attention = CachedAttention(cache, target.kernel, causal(rows, size, target.device))
                argmax(target.logits(target.forward(tokens, attention)[0]))

            return run

        # Past a few times the price of one token, passes are bound by arithmetic and the curve is a line.
        sizes, times = [], list[float]()
        for size in SIZES:
            sizes.append(size)
            times += self._time([verify(*_split(size, batch_size))], 1 + (size == 1))
            if size >= 16 and times[-1] > 3 * times[0]:
                break
        self.sizes, repeats = np.array(sizes), int(np.clip(PATIENCE / sum(times), 2, 5))
        passes = self._time([verify(*_split(size, batch_size)) for size in sizes], repeats)
        self.passes = np.maximum.accumulate(np.minimum(passes, times))

        # Enough cached tokens to outgrow the processor's caches, as a real batch does.
        rows = min(batch_size, 16)
        context, wide = min(max(1024 // rows, 384), target.max_positions // 2), max(2, 8 // rows)
        cache = KVCache(target.specs)
        jobs = [verify(rows, size, cached) for size in (1, wide) for cached in (0, context)]
        short, long, wide_short, wide_long = self._time(jobs, repeats + 1)
        self.per_node = max(0.0, (wide_long - wide_short) - (long - short)) / (wide - 1) / (rows * context)
        self.per_read = max(0.0, (long - short) / (rows * context) - self.per_node)

        self.levels, self.waking = np.zeros(2), 0.0
        if head:
            # A round's first level is slower: the target's pass has pushed the head out of the processor's caches.
            drafts = [self._draft(head, *shape) for shape in ((1, 2), (1, 2), (3, 1), (3, WIDE))]
            _, first, one, *three = self._time([verify(1, 1), *drafts], 7)
            self.levels = np.maximum.accumulate(np.maximum(np.array(three) - one, 0) / 2)
            self.waking = max(0.0, first - self.levels[0])
        # The head's attention is the target's, with fewer layers.
        self.head_share = head.arch.layers / len(target.specs) if head else 0.0

    def verify(self, rows: int, sizes: np.ndarray, context: int) -> np.ndarray:
        """A target pass over `rows` trees of each of these sizes, with `context` tokens in the longest row."""
        tokens = rows * sizes
        beyond = np.maximum(tokens - self.sizes[-1], 0) * self._slope()
        return np.interp(tokens, self.sizes, self.passes) + beyond + self._attention(rows, sizes, context)

    def level(self, rows: int, size: int, context: int) -> float:
        """One level of the head over `size` nodes of each row."""
        one, many = self.levels
        attention = self._attention(rows, np.array(size), context) * self.head_share
        return float(one + (many - one) * (rows * size - 1) / (WIDE - 1) + attention)

    def _slope(self) -> float:
        return (self.passes[-1] - self.passes[-3]) / (self.sizes[-1] - self.sizes[-3])

    def _attention(self, rows: int, sizes: np.ndarray, context: int) -> np.ndarray:
        return rows * context * (self.per_read + self.per_node * sizes)

    def _draft(self, head: TunedHead, depth: int, branches: int) -> Callable[[], object]:
        """All that a round of one row does beside the target's pass."""
        target, drafter = self._target, Drafter(head)
        shape, cache = DynamicTree(depth, min(branches, len(head.vocabulary)), 8), KVCache(target.specs)
        cache.reserve(1, shape.nodes)
        width = len(head.arch.taps) * head.arch.target_hidden_size
        features = torch.ones(1, 2, width, dtype=target.dtype, device=target.device)
        tokens, slots = torch.zeros(1, 2, dtype=torch.long, device=target.device), drafter.cache.slots(0, 1)

        def run() -> None:
            backlog = Backlog(features, tokens, None, slots, slots)
            tree = drafter.draft(backlog, Tree.root(tokens[:, 0]), shape, depth, Sampler())
            cache.compact(slots.lengths, tree.accept(tree.tokens)[0])

        return run

    def _time(self, jobs: list[Callable[[], object]], repeats: int) -> list[float]:
        """The jobs take turns, so that a busy moment does not fall on one alone. The low median counts."""
        times = np.zeros((repeats, len(jobs)))
        for repeat, index in np.ndindex(times.shape):
            start = time.perf_counter()
            jobs[index]()
            if self._target.device.type == "cuda":
                torch.cuda.synchronize(self._target.device)
            times[repeat, index] = time.perf_counter() - start
        # Ranks that share a target must choose the same trees, so they must believe the same costs.
        mine = np.sort(times, 0)[(repeats - 1) // 3].tolist()
        ranks = self._target.settings.tensor_parallel
        return [total / ranks for total in Ranks().total(mine)] if ranks > 1 else mine


def _split(tokens: int, batch_size: int) -> tuple[int, int]:
    """Rows and nodes per row for a pass of this many tokens, with as many rows as the batch allows."""
    rows = max(count for count in range(1, min(tokens, batch_size) + 1) if tokens % count == 0)
    return rows, tokens // rows
