"""The rows being decoded together: what each round is given, and what becomes of its results."""

from collections.abc import Sequence

import torch

from eagle.attention import upload
from eagle.config import DecodeConfig
from eagle.decoding.graphs import padded_rows
from eagle.decoding.lookup import Lookup
from eagle.decoding.prefixes import Prefixes
from eagle.decoding.rounds import Clock, Given, Workspace
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Row, Update
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import Tree

PREALLOCATED = 512  # new tokens per row; a row that writes more makes the cache grow
LONG_BACKLOG = 32  # unread tokens; a row with more is fed alone, so that the others are not padded to its length


class Batch:
    """Row i of `rows` owns row i of both caches. The target's cache holds all its tokens but the last."""

    def __init__(
        self,
        workspace: Workspace,
        shape: Shape,
        settings: DecodeConfig,
        capture: Sequence[int] = (),
        prefixes: Prefixes | None = None,
    ) -> None:
        self.target = target = workspace.target
        if capture and shape.depth:
            raise ValueError("features can be kept only from a pass that uses no head")
        if not all(0 <= tap <= target.final for tap in capture):
            raise ValueError(f"the taps {list(capture)} must be from 0 to {target.final}")
        self.workspace, self.shape, self.settings, self.prefixes = workspace, shape, settings, prefixes
        self.cache, self.caches, self.drafter = workspace.cache, workspace.caches, workspace.drafter
        self.rows: list[Row] = []
        self.rounds = 0
        self.taps = self.drafter.head.arch.taps if self.drafter else capture
        self.lookup = Lookup() if settings.lookup else None
        self.static = workspace.graphs is not None
        self.clock = Clock(target.device if target.device.type == "cuda" and not self.static else None)

    def round(self, rows: Sequence[Row]) -> list[Update]:
        """Advance the first rows of the batch by at least one token each."""
        self.clock.start()
        self.rounds += 1
        tree, summary, features = self.workspace.play(self.shape, self.taps, self.clock, self._given(rows))
        results, width, updates = summary.tolist(), features.shape[1], []  # the only wait for a GPU
        self.clock.lap("graph" if self.static else "commit")
        for slot, (row, (won, drafted, *path)) in enumerate(zip(rows, results, strict=False)):
            update = row.emit(path[:won], path[width + 1 :], drafted)
            update.tree, update.slot = tree, slot
            updates.append(update)
        counts = [len(update.token_ids) for update in updates]
        self.cache.advance(0, counts)
        if self.taps:
            for row, kept, count in zip(rows, features if self.drafter else features.cpu(), counts, strict=False):
                self._keep(row, kept[:count])
        self.shape.learn(updates)
        if self.lookup:
            self.lookup.learn(updates)
        self.clock.lap("commit")
        return updates

    def _given(self, rows: Sequence[Row]) -> Given:
        """In a graph every size is fixed. Rows that only fill it up write nothing but scratch slots."""
        depth, device = self.shape.begin(rows), self.target.device
        looked_up = self.settings.lookup_tokens if self.lookup else 0
        filled, static, backlog, branch = list(rows), None, None, None
        if self.static:
            filled += [rows[-1]] * (padded_rows(len(rows)) - len(rows))
            static = len(filled), max(self.shape.depth, looked_up) + 1
            for cache in self.caches:
                cache.reserve(len(filled), max(cache.lengths) + self.shape.scratch + 2 * static[1])
        else:
            depth = min(depth, max(row.room for row in rows) - 1)
        if self.drafter and depth:
            for slot, row in enumerate(rows):
                unread = self.cache.lengths[slot] - self.drafter.cache.lengths[slot]
                if unread > (static[1] if static else LONG_BACKLOG):
                    self.drafter.catch_up(row, slot)
            backlog = self.drafter.take(rows, 0, static)
        if self.lookup and (proposed := self.lookup.propose(filled, looked_up, self.static)):
            branch = tuple(upload(part, device) for part in proposed)
        roots, slots = upload([row.tokens[-1] for row in filled], device), self.cache.slots(0, len(filled), self.static)
        return Given(roots, slots, Sampler.of(filled, self.target), depth, backlog, branch)

    def add(self, row: Row, rows_expected: int) -> None:
        slot, rows = len(self.rows), min(padded_rows(rows_expected), self.settings.batch_size)
        self.rows.append(row)
        for cache in self.caches:
            room = len(row.tokens) + min(row.room, PREALLOCATED) + 64
            if self.static:  # growing costs every graph, and the row may hold what another batch left
                cache.reserve(padded_rows(rows), 1 << (room + self.shape.scratch).bit_length())
                cache.move(slot, slot)
            cache.reserve(rows, room)
        if self.prefixes:
            self.prefixes.restore(row, self.caches, slot)

    def prefill(self, budget: int) -> tuple[int, Update | None]:
        """Feed up to `budget` prompt tokens of the last row. Returns how many, and the first token once known."""
        self.clock.start()
        slot, row, first = len(self.rows) - 1, self.rows[-1], None
        done = self.cache.lengths[slot]
        chunk = row.tokens[done : done + budget]
        final, features = self.target.prefill(self.cache, slot, chunk, self.taps)
        self._keep(row, features)
        if self.drafter and not self.shape.resting:
            self.drafter.catch_up(row, slot)
        if done + len(chunk) == len(row.tokens):
            if self.prefixes:
                self.prefixes.keep(row, self.caches, slot)
            root = Tree.root(upload(chunk[-1:], self.target.device))
            choice = Sampler.of([row], self.target).choose(self.target.logits(final[None, -1:]), root)
            first = row.emit(choice[0].tolist(), [])
        self.clock.lap("prefill")
        return len(chunk), first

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
