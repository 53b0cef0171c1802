"""Acceptance length on held-out answers, without running the target."""

from itertools import pairwise

from eagle.training.batches import Loader, fill_batches
from eagle.training.objective import Objective


def replay(correct: list[list[bool]], labelled: list[int]) -> tuple[int, int]:
    """The tokens and rounds that chain decoding would take over the answers whose tokens lie at `labelled`.

    `correct[k][m]` says whether labelled token m is drafted rightly at depth k + 1. A round starts only where the last
    one ended. An average over every position would overstate acceptance, since rounds start at hard tokens.
    """
    depth = len(correct)
    answer_starts = [m for m in range(len(labelled)) if m == 0 or labelled[m] != labelled[m - 1] + 1]
    tokens = 0
    rounds = 0
    for start, end in pairwise([*answer_starts, len(labelled)]):
        position = start + 1  # prefill writes an answer's first token
        tokens += end - position
        while position < end:
            accepted = 0
            while accepted < min(depth, end - position - 1) and correct[accepted][position + accepted]:
                accepted += 1
            position += accepted + 1
            rounds += 1
    return tokens, rounds


def heldout_acceptance(objective: Objective, loader: Loader, depth: int, batch_tokens: int) -> float | None:
    """With a greedy chain of `depth`. It is None if nothing is held out."""
    split = loader.store.heldout
    tokens = 0
    rounds = 0
    for indices in fill_batches(range(len(split)), split.lengths, batch_tokens):
        batch = loader.load(split, indices)
        batch_tokens_written, batch_rounds = replay(objective.correct(batch, depth).tolist(), batch.labelled.tolist())
        tokens += batch_tokens_written
        rounds += batch_rounds
    return tokens / rounds if rounds else None
