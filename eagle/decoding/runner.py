"""Runs the passes that the scheduler asks for: it turns sequences into tensors, and the results back into tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CacheSpans, upload
from eagle.backends.cuda.graphs import padded_batch_size
from eagle.backends.graphs import Graphs
from eagle.decoding.drafter import DraftBudget, DraftContext, Drafter, GraphSize
from eagle.decoding.launcher import Launcher
from eagle.decoding.policy import RoundReport, SizePolicy
from eagle.decoding.prefixes import PrefixCache
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Sequence, Update
from eagle.decoding.step import DraftInput
from eagle.decoding.tree import Tree
from eagle.errors import UserError

GAIN_STEP = 3  # on a CPU, the tokens that a head reads are padded to a multiple of this, so that rounds share graphs


class Runner:
    """The target, its drafters and their caches, for one continuous batch.

    `capture` names the taps whose features go into each `Generation`.
    """

    def __init__(
        self,
        context: DraftContext,
        policy: SizePolicy,
        head_drafter: Drafter | None,
        other_drafters: list[Drafter],
        graphs: Graphs | None = None,
        capture: Iterable[int] = (),
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.target, self.settings, self.pool = context
        self.policy = policy
        self.head_drafter = head_drafter
        self.drafters = [head_drafter, *other_drafters] if head_drafter else other_drafters
        self.capture = tuple(capture)
        self.prefixes = prefixes
        self.taps = tuple(dict.fromkeys([*self.capture, *(tap for each in self.drafters for tap in each.taps)]))
        if not all(0 <= tap <= self.target.final_tap for tap in self.taps):
            raise UserError(f"the taps {list(self.taps)} must be from 0 to {self.target.final_tap}")
        self._keeps_features = bool(self.capture or (prefixes and self.taps))
        self.rounds = 0
        self._longest_gain = 1  # the most tokens that the latest round gave a sequence
        self.launcher = Launcher(self.target, self.pool.target_cache, self.drafters, self.taps, graphs)
        self.clock = self.launcher.clock

    def add(self, sequence: Sequence) -> bool:
        """Admit the sequence, if the cache has room for it."""
        if not self.pool.allocate(sequence):
            return False
        for drafter in self.drafters:
            drafter.start(sequence)
        return True

    def remove(self, sequence: Sequence) -> None:
        if self.prefixes and sequence.generation.finish_reason in ("end", "stop"):
            self.prefixes.keep(sequence, self.pool.target_cache)
        if self.capture and sequence.features:
            sequence.generation.features = self._at_taps(torch.cat(sequence.features), self.capture)
        sequence.features = []
        for drafter in self.drafters:
            drafter.finish(sequence)
        self.pool.free(sequence)

    def restore_prefix(self, sequence: Sequence) -> None:
        """Before a sequence's first chunk, take what the prefix cache knows of its prompt."""
        if self.prefixes and not sequence.num_cached:
            features = self.prefixes.restore(sequence, self.pool.target_cache)
            if features is not None:
                self._observe(sequence, features.to(self.target.device) if self.drafters else features)

    def prefill(self, chunks: dict[Sequence, int]) -> list[Update]:
        """One pass over so many prompt tokens of each sequence. Each prompt that it completes gets its first token."""
        self.clock.start()
        sequences = list(chunks)
        counts = list(chunks.values())
        tokens = [token for each, count in chunks.items() for token in each.tokens[each.num_cached :][:count]]
        spans = self.pool.spans(sequences, (sequence.num_cached for sequence in sequences))
        metadata = AttentionMetadata.causal(spans, counts)
        final, features = self.target.forward(
            upload(tokens, self.target.device), self.pool.target_cache, metadata, self.taps
        )

        last_tokens: dict[Sequence, int] = {}  # of the completed prompts, as indices among the pass's tokens
        for sequence, own_features, end in zip(sequences, features.split(counts), metadata.bounds[1:], strict=True):
            sequence.num_cached += len(own_features)
            self._observe(sequence, own_features)
            if not self.policy.paused:
                for drafter in self.drafters:
                    drafter.read_ahead(sequence)
            if not sequence.num_uncached:
                last_tokens[sequence] = end - 1
        updates = self._first_tokens(list(last_tokens), final[list(last_tokens.values())]) if last_tokens else []
        self.clock.end_phase("prefill")
        return updates

    def decode(self, sequences: list[Sequence]) -> list[Update]:
        """One round, which gives each sequence at least one token."""
        self.clock.start()
        self.rounds += 1
        inputs, spans = self._inputs(sequences)
        draft, tree, verified, draft_seconds = self.launcher.run_round(inputs, spans)
        summaries = verified.summary.tolist()  # a CUDA graph's only wait for the GPU
        verify_seconds = self.clock.end_phase("graph" if draft_seconds is None else "verify")

        features = verified.features if self.drafters else verified.features.cpu()
        path_size = features.shape[1]
        updates = []
        for index, sequence in enumerate(sequences):
            path_length, drafted, *path = summaries[index]
            update = sequence.emit(path[:path_length], path[path_size + 1 :], drafted)
            update.tree = tree
            update.tree_index = index
            updates.append(update)
            sequence.num_cached += len(update.token_ids)
            if self.drafters or self._keeps_features:
                self._observe(sequence, features[index, : len(update.token_ids)])
        self._longest_gain = max(len(update.token_ids) for update in updates)
        seconds = (draft_seconds or 0) + verify_seconds + self.clock.end_phase("commit")
        self.policy.learn(RoundReport(draft, tree.size, updates, seconds, draft_seconds))
        self.clock.end_phase("commit")
        return updates

    def _inputs(self, sequences: list[Sequence]) -> tuple[DraftInput, CacheSpans]:
        shape = self.policy.plan(sequences)
        depth = shape.depth
        graph = None
        if self.launcher.in_cuda_graphs:
            # Every size is fixed, and the sequences that fill the batch up write only to the pool's padding.
            new_tokens = max(self.policy.max_depth, self.settings.lookup_tokens if self.settings.lookup else 0) + 1
            graph = GraphSize(padded_batch_size(len(sequences)), new_tokens)
        elif (tokens_left := max(sequence.tokens_left for sequence in sequences)) <= depth:
            depth = tokens_left - 1
        elif self.launcher.replays(len(sequences)):
            graph = GraphSize(len(sequences), self._longest_gain + -self._longest_gain % GAIN_STEP)
        padded = sequences + [sequences[-1]] * (graph.batch_size - len(sequences) if graph else 0)

        budget = DraftBudget(shape, depth, self.pool.budget.scratch, Sampler.of(padded, self.target), graph)
        prepared = tuple(
            None if drafter is self.head_drafter and not depth else drafter.prepare(sequences, budget)
            for drafter in self.drafters
        )
        roots = upload([sequence.tokens[-1] for sequence in padded], self.target.device)
        lengths = (sequence.num_cached for sequence in sequences)
        return DraftInput(roots, budget, prepared), self.pool.spans(sequences, lengths, len(padded) if graph else 0)

    def _first_tokens(self, sequences: list[Sequence], final: Tensor) -> list[Update]:
        """`final` [B, H] is the state of each prompt's last token."""
        if self.prefixes:
            for sequence in sequences:
                self.prefixes.keep(sequence, self.pool.target_cache)
        roots = Tree.root(upload([sequence.tokens[-1] for sequence in sequences], self.target.device))
        choices = Sampler.of(sequences, self.target).choose(self.target.logits(final[:, None]), roots)
        return [sequence.emit(choice, []) for sequence, choice in zip(sequences, choices.tolist(), strict=True)]

    def _observe(self, sequence: Sequence, features: Tensor) -> None:
        if self._keeps_features:
            sequence.features.append(features.cpu())
        for drafter in self.drafters:
            drafter.observe(sequence, self._at_taps(features, drafter.taps))

    def _at_taps(self, features: Tensor, taps: tuple[int, ...]) -> Tensor:
        """The features at all of `self.taps` [n, ...] -> those at some of them."""
        if taps == self.taps:
            return features
        if not taps:
            return features[:, :0]
        by_tap = dict(zip(self.taps, features.chunk(len(self.taps), -1), strict=True))
        return torch.cat([by_tap[tap] for tap in taps], -1)
