"""Prompt lookup: when a sequence's last tokens occurred before, propose what followed them then."""

from itertools import accumulate
from operator import mul
from typing import NamedTuple

from torch import Tensor

from eagle.attention import upload
from eagle.decoding import DraftBudget, DraftContext, Drafter, Sequence, Tree, register_drafter

SHORTEST_MATCH = 3  # tokens
LONGEST_MATCH = 16  # longer matches are trusted no further
LATEST_MATCHES = 8  # that are compared
PRIOR_TRIES = 4.0


class _Proposal(NamedTuple):
    match_length: int
    tokens: list[int]
    position: int  # of the first of them in its sequence


class _NgramIndex:
    """Where each run of SHORTEST_MATCH tokens of a growing sequence ended."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], list[int]] = {}
        self._indexed = SHORTEST_MATCH

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """The length and the end of the longest earlier match of the sequence's last tokens, or (0, 0)."""
        for end in range(self._indexed, len(tokens)):
            self._ends.setdefault(tuple(tokens[end - SHORTEST_MATCH : end]), []).append(end)
        self._indexed = max(self._indexed, len(tokens))

        def length_at(end: int) -> int:
            length = SHORTEST_MATCH
            while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
                length += 1
            return length

        ends = self._ends.get(tuple(tokens[-SHORTEST_MATCH:]), [])[-LATEST_MATCHES:]
        return max(((length_at(end), end) for end in ends), default=(0, 0))


@register_drafter("lookup")
class PromptLookup(Drafter):
    """Adds one branch to each tree, scored by how often a match of that length has continued."""

    graph_safe = True

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._indexes: dict[Sequence, _NgramIndex] = {}
        self._proposals: dict[Sequence, _Proposal] = {}
        self._tries = [PRIOR_TRIES] * (LONGEST_MATCH + 1)  # by the length of the match
        self._hits = [PRIOR_TRIES * length / (length + 3) for length in range(LONGEST_MATCH + 1)]

    def start(self, sequence: Sequence) -> None:
        self._indexes[sequence] = _NgramIndex()

    def observe(self, sequence: Sequence, features: Tensor) -> None:
        """Count how far the latest proposal was right. Each right token makes the match one longer."""
        proposal = self._proposals.pop(sequence, None)
        if proposal is None:
            return
        pairs = zip(proposal.tokens, sequence.tokens[proposal.position :], strict=False)
        for length, (proposed, written) in enumerate(pairs, proposal.match_length):
            self._tries[min(length, LONGEST_MATCH)] += 1
            if proposed != written:
                break
            self._hits[min(length, LONGEST_MATCH)] += 1

    def prepare(self, sequences: list[Sequence], budget: DraftBudget) -> tuple[Tensor, Tensor] | None:
        """The tokens and scores for `Tree.graft`, if the sequences have matches that are worth it."""
        self._proposals = {sequence: self._find(sequence) for sequence in sequences}
        proposals = list(self._proposals.values())
        size = max(len(proposal.tokens) for proposal in proposals)
        if not size:
            return None
        if budget.graph:
            size = self.context.settings.lookup_tokens
            proposals += [_Proposal(0, [], 0)] * (budget.graph.batch_size - len(proposals))
        branches = [proposal.tokens + [-1] * (size - len(proposal.tokens)) for proposal in proposals]
        scores = [self._path_scores(proposal.match_length, size) for proposal in proposals]
        if not budget.shape.could_pay(scores):
            return None
        device = self.context.target.device
        return upload(branches, device), upload(scores, device)

    def propose(self, inputs: tuple[Tensor, Tensor], tree: Tree, budget: DraftBudget) -> Tree:
        return tree.graft(*inputs)

    def finish(self, sequence: Sequence) -> None:
        del self._indexes[sequence]
        self._proposals.pop(sequence, None)

    def _find(self, sequence: Sequence) -> _Proposal:
        count = min(self.context.settings.lookup_tokens, sequence.tokens_left - 1)
        length, end = self._indexes[sequence].match(sequence.tokens)
        followed = sequence.tokens[end : end + count] if length else []
        # A match that runs into the sequence's end is a repetition, which goes on with the same period.
        return _Proposal(length, (followed * count)[:count], len(sequence.tokens))

    def _path_scores(self, match_length: int, size: int) -> list[float]:
        lengths = (min(match_length + step, LONGEST_MATCH) for step in range(size))
        return list(accumulate((self._hits[length] / self._tries[length] for length in lengths), mul))
