"""Grows a draft tree with a head, level by level."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle.attention import CachedAttention, KVCache, causal
from eagle.config import DecodeConfig
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Row
from eagle.decoding.shapes import Shape
from eagle.decoding.tree import Tree
from eagle.heads import Head
from eagle.target import Target, compiling, packing

LONG_BACKLOG = 32  # unread tokens; a row with more is fed alone, so that the others are not padded to its length


def tune_head(head: Head, target: Target) -> Head:
    """A copy of the head for decoding, in the target's dtype and with the speed passes that the target has.

    Packed weights are rounded to 16 bits, which can change a draft but never the output.
    """
    head = copy.deepcopy(head, {id(module): module for module in head.shared.values()})
    head.to(target.device, target.dtype).requires_grad_(False).attach(target)
    if "lm_head" in head.shared:
        head.shared["lm_head"] = target.decoding_output

    @torch.inference_mode()
    def run(size: int = 2) -> None:
        width = len(head.arch.taps) * head.arch.target_hidden_size
        state = head.fuse(torch.zeros(1, size, width, dtype=target.dtype, device=target.device))
        drafter = Drafter(head, target)
        tokens = torch.zeros(1, size, dtype=torch.long, device=target.device)
        head.logits(drafter.run(state, tokens, causal(1, size, target.device))[1])

    if target.decoding_output is not target.output:
        packing.pack_linears(head, run, lossy=True)
    if "compiled layers" in (target.tuning or ()):
        compiling.compile_modules([head], run)
    return head


class Drafter:
    """The head and its cache. Only entries made from the target's true features are ever committed."""

    def __init__(self, head: Head, target: Target, window: int | None = None) -> None:
        self.head, self.target = head, target
        self.cache = KVCache(head.specs(target.dtype, window))
        self.vocabulary = head.target_ids()

    def run(self, state: Tensor, tokens: Tensor, visible: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
        """One pass of the head over state [B, S, width] and tokens [B, S]: the next state and the output."""
        attention = CachedAttention(self.cache, self.target.kernel, visible, first)
        attend = compiling.OpaqueAttention(attention)
        state, output = self.head(
            state.reshape(1, tokens.numel(), -1), tokens.reshape(1, -1), attention.positions.view(1, -1), attend
        )
        return state.view(*tokens.shape, -1), output.view(*tokens.shape, -1)

    def read(self, rows: Sequence[Row], first: int = 0) -> tuple[Tensor, Tensor]:
        """Feed each row's unread features, each with the token after it. Returns `run` at the last one."""
        self.cache.reserve(first + len(rows), 0)
        device, lengths = self.target.device, self.cache.lengths[first:]
        features = [torch.cat(row.unread) for row in rows]
        counts = [len(unread) for unread in features]
        size = max(counts)
        tokens = [
            row.tokens[length + 1 : length + 1 + count] + [0] * (size - count)
            for row, length, count in zip(rows, lengths, counts, strict=False)
        ]
        state = self.head.fuse(pad_sequence(features, batch_first=True))
        state, output = self.run(state, torch.tensor(tokens, device=device), causal(len(rows), size, device), first)
        self.cache.advance(first, counts)
        for row in rows:
            row.unread = []
        if min(counts) == size:
            return state[:, -1:], output[:, -1:]
        last = (torch.arange(len(rows), device=device)[:, None], torch.tensor(counts, device=device)[:, None] - 1)
        return state[last], output[last]

    def catch_up(self, row: Row, slot: int) -> None:
        """Feed one row's backlog in chunks. Its last feature stays unread: the next draft starts from that."""
        backlog = torch.cat(row.unread)
        for start in range(0, len(backlog) - 1, DecodeConfig.prefill_chunk):
            row.unread = [backlog[:-1][start : start + DecodeConfig.prefill_chunk]]
            self.read([row], slot)
        row.unread = [backlog[-1:]]

    def draft(self, rows: Sequence[Row], tree: Tree, shape: Shape, depth: int, sampler: Sampler) -> Tree:
        """Grow up to `depth` levels under the roots."""
        for slot, row in enumerate(rows):
            if len(row.tokens) - self.cache.lengths[slot] > LONG_BACKLOG:
                self.catch_up(row, slot)
        state, output = self.read(rows)
        frontier = tree.parents  # [B, F]: the nodes whose children come next
        visible = frontier.new_zeros(len(rows), 1, 0, dtype=torch.bool)  # what they see of the nodes fed so far
        each = torch.arange(len(rows), device=frontier.device)[:, None]
        for level in range(depth):
            logits = self.head.logits(output).float()
            if not self.head.arch.own_output:
                logits = self.target.finish_logits(logits)
            probabilities, ids = sampler.steer(logits, self.vocabulary, level).softmax(-1).topk(shape.branches)
            scores = (tree.scores.gather(1, frontier)[..., None] * shape.weigh(level, probabilities)).flatten(1)
            tokens, before = self.vocabulary[ids.flatten(1)], tree.size
            tree = tree.extend(tokens, frontier.repeat_interleave(shape.branches, 1), scores)
            if level + 1 == depth or (chosen := shape.expand(level, tree, scores)) is None:
                break
            frontier, parents = before + chosen, chosen // shape.branches
            itself = torch.eye(chosen.shape[1], dtype=torch.bool, device=chosen.device).expand(len(rows), -1, -1)
            visible = torch.cat([visible[each, parents], itself], -1)
            state, output = self.run(state[each, parents], tokens.gather(1, chosen), visible)
        return shape.prune(tree)
