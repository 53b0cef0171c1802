"""Drafts with an autoregressive head, level by level."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle.attention import AttentionMetadata, CacheSpans, upload
from eagle.decoding import DraftBudget, DraftContext, Sequence, Tree, grow_tree
from eagle.decoding.drafter import GraphSize
from eagle.methods.prepared import HeadDrafter, PreparedHead

LONGEST_PENDING = 32  # tokens; a sequence with more is read alone, so that the others are not padded to its length


class PendingFeatures(NamedTuple):
    """The features that the head has not read yet, each with the token after it, padded to one length K."""

    features: Tensor  # [B, K, taps * H]
    tokens: Tensor  # [B, K]
    last: Tensor | None  # [B, 1]: the index of each sequence's last real one; None if none is padded
    before: CacheSpans  # the head's cache before they are read
    after: CacheSpans


@dataclass
class _Progress:
    num_cached: int = 0  # of a sequence's tokens, in the head's cache
    pending: list[Tensor] = field(default_factory=list)  # the features of the target's other cached tokens


class AutoregressiveDrafter(HeadDrafter):
    """Its cache commits only entries that were made from the target's true features."""

    graph_safe = True

    def __init__(self, context: DraftContext, head: PreparedHead) -> None:
        super().__init__(context, head)
        self.cache = context.pool.head_cache
        self.progress: dict[Sequence, _Progress] = {}

    def start(self, sequence: Sequence) -> None:
        self.progress[sequence] = _Progress()

    def observe(self, sequence: Sequence, features: Tensor) -> None:
        self.progress[sequence].pending.append(features)

    def read_ahead(self, sequence: Sequence) -> None:
        """Read the pending features in chunks. The last stays pending, since the next draft starts from it."""
        progress = self.progress[sequence]
        pending = torch.cat(progress.pending)
        if len(pending) == 1:
            return
        for chunk in pending[:-1].split(self.context.settings.prefill_chunk):
            progress.pending = [chunk]
            self._read(self._take_pending([sequence]))
        progress.pending = [pending[-1:].clone()]

    def prepare(self, sequences: list[Sequence], budget: DraftBudget) -> PendingFeatures:
        longest = budget.graph.new_tokens if budget.graph else LONGEST_PENDING
        for sequence in sequences:
            if sequence.num_cached - self.progress[sequence].num_cached > longest:
                self.read_ahead(sequence)
        return self._take_pending(sequences, budget.graph)

    def propose(self, inputs: PendingFeatures, tree: Tree, budget: DraftBudget) -> Tree:
        state, output = self._read(inputs)
        batch_size = len(state)
        each_sequence = torch.arange(batch_size, device=state.device)[:, None]
        # What the frontier sees of the nodes that are in the cache's scratch slots, and those nodes' depths.
        mask = state.new_zeros(batch_size, 1, 0, dtype=torch.bool)
        depths = state.new_zeros(batch_size, 0, dtype=torch.long)

        def next_logits(depth: int, parents: Tensor, tokens: Tensor) -> Tensor:
            nonlocal state, mask, depths
            width = tokens.shape[1]
            itself = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(batch_size, -1, -1)
            mask = torch.cat([mask[each_sequence, parents], itself], -1)
            depths = F.pad(depths, (0, width), value=depth - 1)  # the root is in the cache already
            metadata = AttentionMetadata.masked(inputs.after, mask, depths)
            state, output = self._step(state[each_sequence, parents], tokens, metadata)
            return self.head.logits(output)

        return grow_tree(tree, budget, self.head.vocabulary, self.head.logits(output), next_logits)

    def finish(self, sequence: Sequence) -> None:
        del self.progress[sequence]

    def _step(self, state: Tensor, tokens: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
        """One pass of the head over state [B, S, width] and tokens [B, S]: the next state and the output."""
        end_to_end = state.reshape(1, tokens.numel(), -1), tokens.reshape(1, -1), metadata.positions.view(1, -1)
        state, output = self.head.run("step", *end_to_end, cache=self.cache, metadata=metadata)
        return state.view(*tokens.shape, -1), output.view(*tokens.shape, -1)

    def _read(self, pending: PendingFeatures) -> tuple[Tensor, Tensor]:
        """The state and the output [B, 1, ...] at each sequence's last feature."""
        batch_size, length = pending.tokens.shape
        (state,) = self.head.run("fuse", pending.features.view(1, batch_size * length, -1))
        state, output = self._step(
            state, pending.tokens, AttentionMetadata.causal(pending.before, [length] * batch_size)
        )
        if pending.last is None:
            return state[:, -1:], output[:, -1:]
        each_sequence = torch.arange(batch_size, device=state.device)[:, None]
        return state[each_sequence, pending.last], output[each_sequence, pending.last]

    def _take_pending(self, sequences: list[Sequence], graph: GraphSize | None = None) -> PendingFeatures:
        """Take the sequences' pending features, and count them as read."""
        progresses = [self.progress[sequence] for sequence in sequences]
        pending = [torch.cat(progress.pending) for progress in progresses]
        counts = [len(features) for features in pending]
        batch_size, length = graph or (len(sequences), max(counts))

        def spans() -> CacheSpans:
            lengths = (progress.num_cached for progress in progresses)
            return self.context.pool.spans(sequences, lengths, batch_size if graph else 0)

        before = spans()
        features = pending[0].new_zeros(batch_size, length, pending[0].shape[-1])
        tokens = [[0] * length for _ in range(batch_size)]
        last = [[0] for _ in range(batch_size)]
        for index, (sequence, progress, count) in enumerate(zip(sequences, progresses, counts, strict=True)):
            first_token = progress.num_cached + 1
            features[index, :count] = pending[index]
            tokens[index][:count] = sequence.tokens[first_token : first_token + count]
            last[index] = [count - 1]
            progress.num_cached += count
            progress.pending = []

        device = features.device
        is_padded = graph is not None or min(counts) < length
        return PendingFeatures(
            features, upload(tokens, device), upload(last, device) if is_padded else None, before, spans()
        )
