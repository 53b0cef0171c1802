"""This module computes acceptance figures, and their confidence intervals, from generations."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from eagle.decoding import Generation, Round, acceptance_length

LOOP_SPAN = 12  # tokens
LOOP_REPEATS = 3
BOOTSTRAP_RESAMPLES = 2000
FIRST_CONTEXT_POWER = 7  # contexts below 2**7 tokens form one group


def ratio_interval(pairs: Sequence[tuple[float, float]]) -> list[float] | None:
    """Return a 95% bootstrap interval for the ratio of two sums, or None if there are fewer than two pairs.

    Each pair holds a term of the numerator and one of the denominator, which are resampled together.
    """
    if len(pairs) < 2:
        return None
    rng = np.random.default_rng(0)
    terms = np.array(pairs)
    sums = []
    for _ in range(BOOTSTRAP_RESAMPLES):
        chosen = rng.integers(len(terms), size=len(terms))
        sums.append(terms[chosen].sum(0))
    numerators, denominators = np.array(sums).T
    return np.percentile(numerators / denominators, [2.5, 97.5]).tolist()


def interval(generations: Sequence[Generation]) -> list[float] | None:
    """Return a 95% interval for the acceptance length. Answers are resampled whole, since their rounds are alike."""
    pairs = []
    for generation in generations:
        if generation.rounds:
            tokens = sum(1 + round_.accepted for round_ in generation.rounds)
            pairs.append((tokens, len(generation.rounds)))
    return ratio_interval(pairs)


def per_depth(rounds: Sequence[Round], depth: int) -> tuple[list[float], list[float]]:
    """Return the cumulative and the conditional acceptance rates at depths 1 to `depth`.

    The cumulative rate at depth k is the share of all rounds that accept at least k tokens. The conditional rate
    is their share of the rounds that accept at least k - 1.
    """
    reached = []
    for level in range(depth + 1):
        reached.append(sum(round_.accepted >= level for round_ in rounds))
    cumulative = [count / max(len(rounds), 1) for count in reached[1:]]
    conditional = [count / max(previous, 1) for previous, count in pairwise(reached)]
    return cumulative, conditional


def by_context(rounds: Sequence[Round]) -> dict[str, dict[str, float]]:
    """Group the rounds by the length of their sequence (0-127, 128-255, 256-511, ...), and summarise each group."""
    groups: dict[int, list[Round]] = {}
    for round_ in sorted(rounds):
        power = max(FIRST_CONTEXT_POWER, math.ceil(math.log2(round_.context + 1)))
        groups.setdefault(power, []).append(round_)

    summaries = {}
    for power, group in groups.items():
        shortest = 0 if power == FIRST_CONTEXT_POWER else 2 ** (power - 1)
        longest = 2**power - 1
        summaries[f"{shortest}-{longest}"] = {"rounds": len(group), "acceptance_length": acceptance_length(group)}
    return summaries


def loops(tokens: Sequence[int]) -> bool:
    """Return whether some span of LOOP_SPAN tokens occurs LOOP_REPEATS times. Such text is easy to draft."""
    starts = range(len(tokens) - LOOP_SPAN + 1)
    spans = Counter(tuple(tokens[start : start + LOOP_SPAN]) for start in starts)
    return max(spans.values(), default=0) >= LOOP_REPEATS


def acceptance_metrics(generations: Sequence[Generation], depth: int) -> dict[str, Any]:
    """Return the acceptance figures of metrics.json. Those per depth go past `depth` if some round accepted more."""
    rounds = [round_ for generation in generations for round_ in generation.rounds]
    divisor = max(len(rounds), 1)
    most_accepted = max((round_.accepted for round_ in rounds), default=0)
    cumulative, conditional = per_depth(rounds, max(depth, most_accepted))
    return {
        "acceptance_length": acceptance_length(rounds),
        "acceptance_length_interval": interval(generations),
        "acceptance_per_depth": cumulative,
        "conditional_acceptance_per_depth": conditional,
        "head_tokens_per_round": sum(round_.head for round_ in rounds) / divisor,
        "lookup_tokens_per_round": sum(round_.lookup for round_ in rounds) / divisor,
        "nodes_per_round": sum(round_.drafted for round_ in rounds) / divisor,
        "rounds": len(rounds),
        "looping_share": sum(loops(generation.token_ids) for generation in generations) / len(generations),
        "by_context_length": by_context(rounds),
    }
