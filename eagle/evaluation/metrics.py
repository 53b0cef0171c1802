"""Figures computed from generations."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from eagle.decoding import Generation, Round, acceptance_length

LOOP_SPAN, LOOP_REPEATS = 12, 3


def ratio_interval(pairs: Sequence[tuple[float, float]]) -> list[float] | None:
    """A 95% bootstrap interval for the ratio of two sums, resampling their pairs of terms."""
    if len(pairs) < 2:
        return None
    random, terms = np.random.default_rng(0), np.array(pairs)
    totals = np.array([terms[random.integers(len(terms), size=len(terms))].sum(0) for _ in range(2000)])
    return np.percentile(totals[:, 0] / totals[:, 1], [2.5, 97.5]).tolist()


def interval(generations: Sequence[Generation]) -> list[float] | None:
    """That of the acceptance length. Answers are resampled whole, since their rounds are alike."""
    return ratio_interval([(sum(1 + r.accepted for r in g.rounds), len(g.rounds)) for g in generations if g.rounds])


def per_depth(rounds: Sequence[Round], depth: int) -> tuple[list[float], list[float]]:
    """The share of all rounds that accept at least 1, 2, ... tokens; and each as a share of the one before."""
    reached = [sum(round_.accepted >= level for round_ in rounds) for level in range(depth + 1)]
    cumulative = [count / max(reached[0], 1) for count in reached[1:]]
    return cumulative, [count / max(before, 1) for before, count in pairwise(reached)]


def by_context(rounds: Sequence[Round]) -> dict[str, dict[str, float]]:
    """Rounds grouped by the length of their row, in powers of two from 128 tokens."""
    groups: dict[int, list[Round]] = {}
    for round_ in sorted(rounds):
        groups.setdefault(max(7, math.ceil(math.log2(round_.context + 1))), []).append(round_)
    return {
        f"{2 ** (power - 1) * (power > 7)}-{2**power - 1}": {
            "rounds": len(group),
            "acceptance_length": acceptance_length(group),
        }
        for power, group in groups.items()
    }


def loops(tokens: Sequence[int]) -> bool:
    """Whether some span of LOOP_SPAN tokens occurs LOOP_REPEATS times. Such text is easy to draft."""
    spans = Counter(tuple(tokens[start : start + LOOP_SPAN]) for start in range(len(tokens) - LOOP_SPAN + 1))
    return max(spans.values(), default=0) >= LOOP_REPEATS


def acceptance_metrics(generations: Sequence[Generation], depth: int) -> dict[str, Any]:
    rounds = [round_ for generation in generations for round_ in generation.rounds]
    total = max(len(rounds), 1)
    cumulative, conditional = per_depth(rounds, max([depth, *(round_.accepted for round_ in rounds)]))
    return {
        "acceptance_length": acceptance_length(rounds),
        "acceptance_length_interval": interval(generations),
        "acceptance_per_depth": cumulative,
        "conditional_acceptance_per_depth": conditional,
        "head_tokens_per_round": sum(round_.head for round_ in rounds) / total,
        "lookup_tokens_per_round": sum(round_.lookup for round_ in rounds) / total,
        "nodes_per_round": sum(round_.drafted for round_ in rounds) / total,
        "rounds": len(rounds),
        "looping_share": sum(loops(generation.token_ids) for generation in generations) / len(generations),
        "by_context_length": by_context(rounds),
    }
