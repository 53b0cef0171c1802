"""The rows being decoded together, their caches, and the round: draft, verify, commit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from eagle.attention import CachedAttention, KVCache
from eagle.config import DecodeConfig
from eagle.decoding.drafter import Drafter
from eagle.decoding.lookup import Lookup
from eagle.decoding.prefixes import Prefixes
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Row, Update
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import PADDING, Tree
from eagle.heads import Head
from eagle.target import Target

PREALLOCATED = 512  # new tokens per row; a row that writes more makes the cache grow


class Batch:
    """Row i of `rows` owns row i of both caches. The target's cache holds all its tokens but the last."""

    def __init__(
        self,
        target: Target,
        head: Head | None,
        shape: Shape,
        settings: DecodeConfig,
        capture: Sequence[int] = (),
        prefixes: Prefixes | None = None,
    ) -> None:
        if capture and shape.depth:
            raise ValueError("features can be kept only from a pass that uses no head")
        if not all(0 <= tap <= target.final for tap in capture):
            raise ValueError(f"the taps {list(capture)} must be from 0 to {target.final}")
        self.target, self.shape, self.settings, self.prefixes = target, shape, settings, prefixes
        self.rows: list[Row] = []
        self.cache = KVCache(target.specs)
        self.drafter = Drafter(head, target, settings.window) if head and shape.depth else None
        self.caches = [self.cache, self.drafter.cache] if self.drafter else [self.cache]
        self.taps = self.drafter.head.arch.taps if self.drafter else capture
        self.lookup = Lookup() if settings.lookup else None
        self.seconds = dict.fromkeys(("prefill", "draft", "verify", "commit"), 0.0)

    def round(self, rows: Sequence[Row]) -> list[Update]:
        """Advance the first rows of the batch by at least one token each."""
        with self._timed("draft"):
            sampler = Sampler(rows, self.target.device)
            tree = self._roots(rows)
            depth = min(self.shape.begin(rows), max(row.room for row in rows) - 1)
            if self.drafter and depth:
                tree = self.drafter.draft(rows, tree, self.shape, depth, sampler)
            if self.lookup:
                tree = self.lookup.graft(tree, rows, self.settings.lookup_tokens)
            tree = self.shape.trim(tree)
            attention = CachedAttention(self.cache, self.target.kernel, tree.visible)

        with self._timed("verify"):
            final, features = self.target.forward(tree.tokens, attention, self.taps)
            choices = sampler.choose(self.target.logits(final), tree)

        with self._timed("commit"):
            path, counts = tree.accept(choices)
            drafted = (tree.sources != PADDING).sum(1) - 1
            columns = (path, choices.gather(1, path), tree.sources.gather(1, path), counts[:, None], drafted[:, None])
            updates, paths, width = [], [], path.shape[1]
            kept = features.gather(1, path[..., None].expand(-1, -1, features.shape[-1])).unbind()
            for slot, (row, found) in enumerate(zip(rows, torch.cat(columns, 1).tolist(), strict=True)):
                *_, count, size = found
                update = row.emit(found[width : width + count], found[2 * width + 1 :], size)
                update.tree, update.slot = tree, slot
                updates.append(update)
                paths.append(found[: len(update.token_ids)])
                if self.taps:
                    self._keep(row, kept[slot][: len(update.token_ids)])
            self.cache.commit(paths)
            self.shape.learn(updates)
            if self.lookup:
                self.lookup.learn(updates)
        return updates

    def add(self, row: Row, rows_expected: int) -> None:
        self.rows.append(row)
        for cache in self.caches:
            cache.reserve(max(rows_expected, len(self.rows)), len(row.tokens) + min(row.room, PREALLOCATED) + 64)
        if self.prefixes:
            self.prefixes.restore(row, self.caches, len(self.rows) - 1)

    def prefill(self, budget: int) -> tuple[int, Update | None]:
        """Feed up to `budget` prompt tokens of the last row. Returns how many, and the first token once known."""
        with self._timed("prefill"):
            slot, row = len(self.rows) - 1, self.rows[-1]
            done = self.cache.lengths[slot]
            chunk = row.tokens[done : done + budget]
            final, features = self.target.prefill(self.cache, slot, chunk, self.taps)
            self._keep(row, features)
            if self.drafter and not self.shape.resting:
                self.drafter.catch_up(row, slot)
            if done + len(chunk) < len(row.tokens):
                return len(chunk), None
            if self.prefixes:
                self.prefixes.keep(row, self.caches, slot)
            choice = Sampler([row], self.target.device).choose(self.target.logits(final[None, -1:]), self._roots([row]))
            return len(chunk), row.emit(choice[0].tolist(), [])

    def remove(self, row: Row) -> None:
        """Keep the rows dense by filling the gap from the end, where a row still in prefill stays."""
        gap, last = self.rows.index(row), len(self.rows) - 1
        if self.prefixes and row.generation.finish_reason in ("end", "stop"):
            self.prefixes.keep(row, self.caches, gap)
        if row.captured:
            row.generation.features, row.captured = torch.cat(row.captured), []
        for source in (last,) if self.rows[last].generation.token_ids else (last - 1, last):
            if source >= gap:
                for cache in self.caches:
                    cache.move(source, gap)
                self.rows[gap], gap = self.rows[source], source
        self.rows.pop()

    def _keep(self, row: Row, features: torch.Tensor) -> None:
        if self.drafter:
            row.unread.append(features)
        elif self.taps:
            row.captured.append(features.cpu())

    def _roots(self, rows: Sequence[Row]) -> Tree:
        return Tree.root(torch.tensor([row.tokens[-1] for row in rows], device=self.target.device))

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.target.device.type == "cuda":
            torch.cuda.synchronize(self.target.device)
        self.seconds[phase] += time.perf_counter() - start
