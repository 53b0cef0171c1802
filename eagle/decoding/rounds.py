"""The round itself: draft, verify, commit. It is all tensors, and leaves the rows' text to `Batch`."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.attention import CachedAttention, KVCache, Slots
from eagle.decoding.drafter import Backlog, Drafter
from eagle.decoding.graphs import Graphs
from eagle.decoding.sampling import Sampler
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import TARGET, Tree
from eagle.target import Target


class Given(NamedTuple):
    """What a round starts from."""

    roots: Tensor  # [B]: each row's last token
    slots: Slots  # of the target's cache, which holds all the others
    sampler: Sampler
    depth: int  # the most levels to draft
    backlog: Backlog | None  # None: the head does not draft
    branch: tuple[Tensor, ...] | None  # from prompt lookup


class Found(NamedTuple):
    tree: Tree
    summary: Tensor  # [B, 2 + 2n]: tokens won and nodes drafted, then the path's n choices and n sources
    features: Tensor  # [B, n, taps * H], along the path


def play(
    target: Target,
    cache: KVCache,
    drafter: Drafter | None,
    shape: Shape,
    taps: Sequence[int],
    lap: Callable[[str], None],
    given: Given,
) -> Found:
    tree = Tree.root(given.roots)
    if drafter and given.backlog:
        tree = drafter.draft(given.backlog, tree, shape, given.depth, given.sampler)
    if given.branch:
        tree = tree.graft(*given.branch)
    tree = shape.trim(tree)
    attention = CachedAttention(cache, target.kernel, tree.visible, given.slots)
    lap("draft")

    final, features = target.forward(tree.tokens, attention, taps)
    choices = given.sampler.choose(target.logits(final), tree)
    lap("verify")

    path, won = tree.accept(choices)
    if tree.size > 1:
        cache.compact(given.slots.lengths, path)
        features = features[torch.arange(len(path), device=path.device)[:, None], path]
    drafted = (tree.sources > TARGET).sum(1, keepdim=True)
    return Found(
        tree, torch.cat([won[:, None], drafted, choices.gather(1, path), tree.sources.gather(1, path)], 1), features
    )


class Clock:
    """Where the time goes. On a GPU, `waits` makes each phase's work count towards that phase."""

    def __init__(self, waits: torch.device | None = None) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(("prefill", "draft", "verify", "commit"), 0.0)
        self._waits, self._last = waits, 0.0

    def start(self) -> None:
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        if self._waits:
            torch.cuda.synchronize(self._waits)
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + self._last - before


class Workspace:
    """The caches of one batch. CUDA graphs hold their addresses, so the two are kept and reused together."""

    def __init__(self, target: Target, drafter: Drafter | None) -> None:
        self.target, self.drafter, self.cache = target, drafter, KVCache(target.specs)
        self.caches = [self.cache, drafter.cache] if drafter else [self.cache]
        self.graphs = Graphs(target.device) if target.speed.graphs else None
        self._sizes: list[tuple[int, int]] = []

    def play(self, shape: Shape, taps: Sequence[int], clock: Clock, given: Given) -> Found:
        prepared = partial(play, self.target, self.cache, self.drafter, shape, taps)
        if not self.graphs:
            return prepared(clock.lap, given)
        if (sizes := [(cache.rows, cache.capacity) for cache in self.caches]) != self._sizes:
            self.graphs.clear()
            self._sizes = sizes
        return self.graphs.run((shape.signature(), *taps), partial(prepared, lambda _: None), given)
