"""Measures `RoundCosts`, by running the parts of a round in the way that the backend will run them."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from eagle.attention import AttentionMetadata, CacheSpans, KVCache, Span
from eagle.backends import attempt
from eagle.backends.graphs import Graphs
from eagle.backends.sampling import argmax
from eagle.config import DecodeConfig
from eagle.decoding.costs import WIDE_LEVEL, RoundCosts
from eagle.decoding.drafter import DraftBudget, DraftContext, DraftHead, GraphSize
from eagle.decoding.launcher import MOST_REPLAYED_TOKENS
from eagle.decoding.pool import CacheBudget, CachePool
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Sequence
from eagle.decoding.shapes import DynamicTree
from eagle.decoding.tree import Tree
from eagle.ranks import Ranks
from eagle.target import Target

PASS_TOKENS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
PATIENCE = 0.3  # seconds for repeating the passes, since the first answer waits for them
DRAFT_SLOTS = 512

Job = Callable[[], object]


@torch.inference_mode()
def measure_costs(
    target: Target, head: DraftHead | None, batch_size: int, budget: CacheBudget, graphs: Graphs | None
) -> RoundCosts:
    argmax(torch.zeros(1, device=target.device))  # a first call checks its kernel, which no graph should capture
    timer = _Timer(target, budget, graphs)
    costs, repeats = timer.passes(batch_size)
    timer.add_attention(costs, batch_size, repeats + 1)
    if head:
        timer.add_drafts(costs, head)
    return costs


class _Timer:
    def __init__(self, target: Target, budget: CacheBudget, graphs: Graphs | None) -> None:
        self.target = target
        self.budget = budget
        self.graphs = graphs
        self._short_cache = KVCache(target.specs, max(PASS_TOKENS))

    def passes(self, batch_size: int) -> tuple[RoundCosts, int]:
        """The costs of passes over an empty cache, and how many repeats of a timing there is patience for."""
        jobs = []
        first_seconds: list[float] = []
        for tokens in PASS_TOKENS:
            jobs.append(self._verification(*_split(tokens, batch_size), self._short_cache))
            first_seconds += self._time(jobs[-1:], repeats=2 if tokens == 1 else 1)
            # Past a few times the price of one token, passes are bound by arithmetic and the curve is a line.
            if tokens >= 16 and first_seconds[-1] > 3 * first_seconds[0]:
                break
        repeats = int(np.clip(PATIENCE / sum(first_seconds), 2, 5))
        seconds = np.minimum(self._time(jobs, repeats), first_seconds)
        return RoundCosts(list(PASS_TOKENS[: len(jobs)]), seconds.tolist()), repeats

    def add_attention(self, costs: RoundCosts, batch_size: int, repeats: int) -> None:
        """It uses enough cached tokens to outgrow the processor's caches, as a real batch does."""
        sequences = min(batch_size, 16)
        context = min(max(1024 // sequences, 384), self.target.max_positions // 2)
        wide = max(2, 8 // sequences)
        extent = self._aligned(context + wide)
        cache = KVCache(self.target.specs, extent * max(1, min(sequences, self.budget.slots // extent)))
        for layer in cache.layers:
            layer.zero_()  # an unwritten slot takes no memory, and would be read at no cost
        jobs = [self._verification(sequences, nodes, cache, cached) for nodes in (1, wide) for cached in (0, context)]
        narrow_empty, narrow_full, wide_empty, wide_full = self._time(jobs, repeats)

        cached_tokens = sequences * context
        narrow_attention = narrow_full - narrow_empty
        wide_attention = wide_full - wide_empty
        costs.per_cached_token_and_node = max(0.0, wide_attention - narrow_attention) / (wide - 1) / cached_tokens
        costs.per_cached_token = max(0.0, narrow_attention / cached_tokens - costs.per_cached_token_and_node)

    def add_drafts(self, costs: RoundCosts, head: DraftHead) -> None:
        deep = min(3, head.max_depth or 3)
        shapes = ((1, 2), (1, 2), (deep, 1), (deep, WIDE_LEVEL))
        jobs = [self._verification(1, 1, self._short_cache), *(self._draft(head, *shape) for shape in shapes)]
        _, after_target, one_level, narrow, wide = self._time(jobs, repeats=7)
        more_levels = max(deep - 1, 1)
        costs.narrow_level = max(narrow - one_level, 0) / more_levels
        costs.wide_level = max((wide - one_level) / more_levels, costs.narrow_level)
        costs.first_level_extra = max(0.0, after_target - costs.narrow_level)
        costs.head_attention_share = len(head.specs) / len(self.target.specs)

    def _verification(self, sequences: int, nodes: int, cache: KVCache, context: int = 0) -> Job:
        """Where the cache is too small for all of them, sequences share slots: only the time matters here."""
        target = self.target
        extent = self._aligned(context + nodes)
        starts = [index % (cache.slots // extent) * extent for index in range(sequences)]
        spans = CacheSpans.of([Span(start, context, extent) for start in starts], target.device)
        if self.graphs:
            spans = spans.static(nodes)
        tokens = torch.arange(sequences * nodes, device=target.device).view(sequences, nodes) % target.vocab_size

        def run() -> object:
            final, _ = target.forward(tokens, cache, AttentionMetadata.causal(spans, [nodes] * sequences))
            return argmax(target.logits(final))

        is_replayed = target.device.type != "cpu" or tokens.numel() <= MOST_REPLAYED_TOKENS
        return self._as_backend_runs(run) if is_replayed else run

    def _draft(self, head: DraftHead, depth: int, branches: int) -> Job:
        """The draft of one sequence."""
        target = self.target
        shape = DynamicTree(depth, min(branches, len(head.vocabulary)), nodes=8)
        budget = replace(self.budget, scratch=shape.scratch)
        caches = KVCache(target.specs, DRAFT_SLOTS), KVCache(head.specs, DRAFT_SLOTS)
        pool = CachePool(*caches, budget, padded=self.graphs is not None)
        settings = DecodeConfig(max_new_tokens=1)
        drafter = head.drafter(DraftContext(target, settings, pool))

        sequence = Sequence(0, [0, 0, 0], settings, 0, target)
        pool.allocate(sequence)
        drafter.start(sequence)
        sequence.num_cached = 2
        width = len(drafter.taps) * target.config.hidden_size
        drafter.observe(sequence, torch.ones(2, width, dtype=target.dtype, device=target.device))
        allowed = DraftBudget(shape, depth, shape.scratch, Sampler(), GraphSize(1, 2) if self.graphs else None)
        inputs = drafter.prepare([sequence], allowed)
        roots = torch.zeros(1, dtype=torch.long, device=target.device)

        def run() -> object:
            return drafter.propose(inputs, Tree.root(roots), allowed).tokens

        return self._as_backend_runs(run)

    def _as_backend_runs(self, job: Job) -> Job:
        if self.graphs:
            with attempt("The timing of decode=auto", "graphs"):
                replay = partial(self.graphs.run, job, lambda _: job(), ())
                replay()  # which captures it
                return replay
            self.graphs = None
        return job

    def _aligned(self, slots: int) -> int:
        return slots + -slots % self.budget.alignment

    def _time(self, jobs: list[Job], repeats: int) -> list[float]:
        """The jobs take turns, so that a busy moment does not fall on one alone. A low median counts."""
        seconds = np.zeros((repeats, len(jobs)))
        for repeat, index in np.ndindex(seconds.shape):
            start = time.perf_counter()
            jobs[index]()
            if self.target.device.type == "cuda":
                torch.cuda.synchronize(self.target.device)
            seconds[repeat, index] = time.perf_counter() - start
        own = np.sort(seconds, 0)[(repeats - 1) // 3].tolist()
        # Ranks that share a target must choose the same trees, so they must believe the same costs.
        ranks = self.target.settings.tensor_parallel
        return [total / ranks for total in Ranks().total(own)] if ranks > 1 else own


def _split(tokens: int, batch_size: int) -> tuple[int, int]:
    """A pass of this many tokens as (sequences, nodes of each), with as many sequences as the batch allows."""
    sequences = max(count for count in range(1, min(tokens, batch_size) + 1) if tokens % count == 0)
    return sequences, tokens // sequences
