"""Grows a draft tree with a head, level by level."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eagle.attention import CachedAttention, KVCache, Slots, causal, upload
from eagle.config import DecodeConfig
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Row
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import Tree
from eagle.decoding.tuned import TunedHead


class Backlog(NamedTuple):
    """The features that the head has not read yet, each with the token after it, padded to one length."""

    features: Tensor  # [B, K, taps * H]
    tokens: Tensor  # [B, K]
    last: Tensor | None  # [B, 1]: each row's last real one, unless no row is padded
    before: Slots  # the head's cache rows
    after: Slots


class Drafter:
    """The head and its cache. Only entries made from the target's true features are ever committed."""

    def __init__(self, head: TunedHead, window: int | None = None) -> None:
        self.head, self.target, self.window = head, head.target, window
        self.cache = KVCache(head.module.specs(self.target.dtype, window))

    def draft(self, backlog: Backlog, tree: Tree, shape: Shape, depth: int, sampler: Sampler) -> Tree:
        """Grow up to `depth` levels under the roots."""
        state, output = self.read(backlog)
        frontier = tree.parents  # [B, F]: the nodes whose children come next
        visible = frontier.new_zeros(len(frontier), 1, 0, dtype=torch.bool)  # what they see of the nodes fed so far
        each = torch.arange(len(frontier), device=frontier.device)[:, None]
        for level in range(depth):
            logits = sampler.steer(self.head.logits(output), self.head.vocabulary, level)
            probabilities, ids = logits.softmax(-1).topk(shape.branches)
            scores = (tree.scores.gather(1, frontier)[..., None] * shape.weigh(level, probabilities)).flatten(1)
            tokens, before = self.head.vocabulary.take(ids.flatten(1)), tree.size
            tree = tree.extend(tokens, frontier[..., None].expand_as(ids).flatten(1), scores)
            if level + 1 == depth or (chosen := shape.expand(level, tree, scores)) is None:
                break
            frontier, parents = before + chosen, chosen // shape.branches
            itself = torch.eye(chosen.shape[1], dtype=torch.bool, device=chosen.device).expand(len(chosen), -1, -1)
            visible = torch.cat([visible[each, parents], itself], -1)
            state, output = self.run(state[each, parents], tokens.gather(1, chosen), visible, backlog.after)
        return shape.prune(tree)

    def run(self, state: Tensor, tokens: Tensor, visible: Tensor, slots: Slots | None = None) -> tuple[Tensor, Tensor]:
        """One pass of the head over state [B, S, width] and tokens [B, S]: the next state and the output."""
        return self.head.step(
            CachedAttention(self.cache, self.target.kernel, visible, slots), state, tokens, self.window
        )

    def read(self, backlog: Backlog) -> tuple[Tensor, Tensor]:
        """Returns `run` at each row's last feature."""
        features, tokens, last, before, _ = backlog
        visible = causal(len(tokens), tokens.shape[1], tokens.device)
        state, output = self.run(self.head.fuse(features), tokens, visible, before)
        if last is None:
            return state[:, -1:], output[:, -1:]
        each = torch.arange(len(last), device=last.device)[:, None]
        return state[each, last], output[each, last]

    def take(self, rows: Sequence[Row], first: int = 0, static: tuple[int, int] | None = None) -> Backlog:
        """Take the rows' unread features, and count them as read. `static` is a shape [B, K] to pad to."""
        device, unread = self.target.device, [torch.cat(row.unread) for row in rows]
        counts = [len(features) for features in unread]
        number, size = static or (len(rows), max(counts))
        before = self.cache.slots(first, number, bool(static))
        tokens = [[0] * size for _ in range(number)]
        features = unread[0].new_zeros(number, size, unread[0].shape[-1])
        for slot, (row, count) in enumerate(zip(rows, counts, strict=True)):
            start = self.cache.lengths[first + slot] + 1
            tokens[slot][:count], features[slot, :count] = row.tokens[start : start + count], unread[slot]
            row.unread = []
        self.cache.advance(first, counts)
        last = [[count - 1] for count in counts] + [[0]] * (number - len(rows))
        padded = upload(last, device) if static or min(counts) < size else None
        return Backlog(features, upload(tokens, device), padded, before, self.cache.slots(first, number, bool(static)))

    def catch_up(self, row: Row, slot: int) -> None:
        """Feed one row's backlog in chunks. Its last feature stays unread: the next draft starts from that."""
        backlog = torch.cat(row.unread)
        for start in range(0, len(backlog) - 1, DecodeConfig.prefill_chunk):
            row.unread = [backlog[:-1][start : start + DecodeConfig.prefill_chunk]]
            self.read(self.take([row], slot))
        row.unread = [backlog[-1:]]
