"""Acceptance length on held-out answers, without running the target."""

from eagle.training.batches import Loader, fill
from eagle.training.objective import Objective


def replay(correct: list[list[bool]], rows: list[int]) -> tuple[int, int]:
    """The tokens and rounds that chain decoding would take over answers that lie at `rows`.

    `correct[k][m]` says whether token m is drafted rightly at depth k + 1. Rounds start only where the last
    one ended: an average over every position would overstate acceptance, as rounds start at hard tokens.
    """
    ends = [m for m in range(1, len(rows) + 1) if m == len(rows) or rows[m] != rows[m - 1] + 1]
    tokens = rounds = 0
    for start, end in zip([0, *ends], ends, strict=False):
        at = start + 1  # prefill writes an answer's first token
        tokens += end - at
        while at < end:
            accepted = 0
            while accepted < min(len(correct), end - at - 1) and correct[accepted][at + accepted]:
                accepted += 1
            at += accepted + 1
            rounds += 1
    return tokens, rounds


def heldout_acceptance(objective: Objective, loader: Loader, depth: int, batch_tokens: int) -> float | None:
    split, tokens, rounds = loader.store.heldout, 0, 0
    for indices in fill(range(len(split)), split.lengths, batch_tokens):
        batch = loader.load(split, indices)
        written, taken = replay(objective.correct(batch, depth).tolist(), batch.labelled.tolist())
        tokens, rounds = tokens + written, rounds + taken
    return tokens / rounds if rounds else None
