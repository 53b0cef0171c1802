"""Choosing the target's next token at every node of a tree.

Sampling is an argmax over logits plus Gumbel noise, and the noise is a function of the sequence's seed, the position
and the token alone. So a seed gives one text whatever the draft or the batch, and a drafter that adds the same noise to
its own logits tends to propose the very token that will be drawn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.attention import upload
from eagle.backends.sampling import argmax, likeliest, nucleus_floor, perturb, scale
from eagle.decoding.sequence import Sequence
from eagle.decoding.tree import Tree
from eagle.target import Target

NO_NOISE = -1  # the seed of a greedy sequence


class Sampler(NamedTuple):
    """The settings of a batch's sequences for one round. Each is [B, 1, 1], or None where no sequence uses it.

    The filters apply in the order that transformers uses.
    """

    repetition_penalty: Tensor | None = None
    seen: Tensor | None = None  # [B, V]: the tokens that the penalty applies to
    temperature: Any = None  # None if every sequence is greedy, and then so is the rest
    seeds: Any = None
    next_positions: Any = None  # the position after each root
    top_k: Tensor | None = None
    largest_k: int = 0
    top_p: Tensor | None = None
    min_p: Tensor | None = None

    @classmethod
    def of(cls, sequences: list[Sequence], target: Target) -> "Sampler":
        def column(values: list) -> Tensor:
            return upload([[[value]] for value in values], target.device)

        def setting(name: str, neutral: float) -> Tensor | None:
            values = [getattr(sequence.settings, name) for sequence in sequences]
            return column(values) if any(value != neutral for value in values) else None

        penalty = setting("repetition_penalty", 1.0)
        seen = None if penalty is None else _seen_tokens(sequences, target)
        temperatures = [sequence.settings.temperature for sequence in sequences]
        if not any(temperatures):
            return cls(penalty, seen)
        return cls(
            penalty,
            seen,
            temperature=column([max(float(temperature or 1), 1e-30) for temperature in temperatures]),
            seeds=column([sequence.seed if sequence.settings.temperature else NO_NOISE for sequence in sequences]),
            next_positions=column([len(sequence.tokens) for sequence in sequences]),
            top_k=setting("top_k", 0),
            largest_k=min(target.vocab_size, max(sequence.settings.top_k for sequence in sequences)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
        )

    def choose(self, logits: Tensor, tree: Tree) -> Tensor:
        """The target's logits [B, S, V] -> its next token after each node [B, S]. It may overwrite them."""
        logits = self._penalise(logits, tree)
        if self.temperature is None:
            return argmax(logits)
        logits = scale(logits, self.temperature)
        tokens = torch.arange(logits.shape[-1], device=logits.device)
        positions = self.next_positions + tree.depths[..., None]
        return argmax(perturb(logits, self._floor(logits), tokens, self.seeds, positions))

    def steer(self, logits: Tensor, tokens: Tensor, depth: int) -> Tensor:
        """A drafter's logits [B, F, n] for `tokens` [n] below nodes at `depth`, with the target's noise added."""
        if self.temperature is None:
            return logits
        no_floor = logits.new_full((), -torch.inf)
        scaled = scale(logits.clone(), self.temperature)
        return perturb(scaled, no_floor, tokens, self.seeds, self.next_positions + depth)

    def _penalise(self, logits: Tensor, tree: Tree) -> Tensor:
        penalty = self.repetition_penalty
        if penalty is None or self.seen is None:
            return logits
        path_tokens = tree.tokens[:, None].where(tree.mask, tree.tokens[:, :1, None])
        seen = self.seen[:, None].repeat(1, tree.size, 1).scatter_(-1, path_tokens, True)
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(seen, penalised, logits)

    def _floor(self, logits: Tensor) -> Tensor:
        """The lowest logit that the filters leave at each node, whose best logit is 0. Equal ones all stay."""
        floor = logits.new_full((), -torch.inf)
        if self.top_k is not None:
            ranks = (self.top_k.clamp(1, self.largest_k) - 1).expand(-1, logits.shape[1], -1)
            _, best_tokens = likeliest(logits, self.largest_k)
            floor = torch.where(self.top_k > 0, logits.gather(-1, best_tokens.gather(-1, ranks)), floor)
        if self.top_p is not None:
            floor = nucleus_floor(logits, floor, self.top_p)
        if self.min_p is not None:
            floor = floor.maximum(self.min_p.log())
        return floor


def _seen_tokens(sequences: list[Sequence], target: Target) -> Tensor:
    seen = torch.zeros(len(sequences), target.vocab_size, dtype=torch.bool)
    for flags, sequence in zip(seen, sequences, strict=True):
        flags[list(set(sequence.tokens))] = True
    return seen.to(target.device, non_blocking=True)
