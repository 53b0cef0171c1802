"""Choosing the target's next token at every node of a tree.

Sampling is an argmax over logits plus Gumbel noise, and the noise is a function of the sequence's seed, the position
and the token alone. So a seed gives one text whatever the draft or the batch, and a drafter that adds the same noise to
its own logits tends to propose the very token that will be drawn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.attention import upload
from eagle.decoding.noise import gumbel
from eagle.decoding.sequence import Sequence
from eagle.decoding.tree import Tree
from eagle.target import Target

HOST = "cpu"  # the device on which Python can look at a value for free


def argmax(x: Tensor) -> Tensor:
    """Along the last dimension. On a CPU, NumPy's is vectorised and twenty times as fast as torch's."""
    if x.device.type == HOST:
        return torch.from_numpy(x.numpy().argmax(-1))
    return x.argmax(-1)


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
        temperature = setting("temperature", 0.0)
        if temperature is None:
            return cls(penalty, seen)
        return cls(
            penalty,
            seen,
            temperature,
            seeds=column([sequence.seed for sequence in sequences]),
            next_positions=column([len(sequence.tokens) for sequence in sequences]),
            top_k=setting("top_k", 0),
            largest_k=min(target.vocab_size, max(sequence.settings.top_k for sequence in sequences)),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
        )

    def choose(self, logits: Tensor, tree: Tree) -> Tensor:
        """The target's logits [B, S, V] -> its next token after each node [B, S]."""
        logits = self._penalise(logits, tree)
        if self.temperature is None:
            return argmax(logits)
        logits, tokens = self._filter(self._scale(logits))
        drawn = argmax(self._perturb(logits, tokens, tree))
        return tokens.expand_as(logits).gather(-1, drawn[..., None])[..., 0]

    def steer(self, logits: Tensor, tokens: Tensor, depth: int) -> Tensor:
        """A drafter's logits [B, F, n] for `tokens` [n] below nodes at `depth`, with the target's noise added."""
        if self.temperature is None:
            return logits
        return self._scale(logits) + self._noise(depth, tokens)

    def _penalise(self, logits: Tensor, tree: Tree) -> Tensor:
        penalty = self.repetition_penalty
        if penalty is None or self.seen is None:
            return logits
        path_tokens = tree.tokens[:, None].where(tree.mask, tree.tokens[:, :1, None])
        seen = self.seen[:, None].repeat(1, tree.size, 1).scatter_(-1, path_tokens, True)
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(seen, penalised, logits)

    def _noise(self, depths: Tensor | int, tokens: Tensor) -> Tensor:
        return gumbel(self.seeds, self.next_positions + depths, tokens) * (self.temperature > 0)

    def _scale(self, logits: Tensor) -> Tensor:
        # The best logit is moved to 0 first, so that a tiny temperature cannot overflow.
        temperature = self.temperature.where(self.temperature > 0, 1.0).clamp(min=1e-30)
        return (logits - logits.amax(-1, keepdim=True)).div_(temperature)

    def _perturb(self, logits: Tensor, tokens: Tensor, tree: Tree) -> Tensor:
        if tokens.dim() > 1:
            return logits + self._noise(tree.depths[..., None], tokens)
        # Over the whole vocabulary, the nodes of one depth share their noise.
        depths = torch.arange(tree.height + 1, device=logits.device)
        noise_by_depth = self._noise(depths[:, None], tokens)
        each_sequence = torch.arange(len(logits), device=logits.device)[:, None]
        return logits + noise_by_depth[each_sequence, tree.depths]

    def _filter(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that the filters leave, and their tokens. The best logit of each node is 0."""
        tokens = torch.arange(logits.shape[-1], device=logits.device)
        if self.top_k is not None:
            ranks = (self.top_k.clamp(1, self.largest_k) - 1).expand(-1, logits.shape[1], -1)
            kth_best = logits.topk(self.largest_k).values.gather(-1, ranks)
            logits = logits.masked_fill((logits < kth_best) & (self.top_k > 0), -torch.inf)
        if self.top_p is not None:
            logits, tokens = _nucleus(logits, self.top_p)
        if self.min_p is not None:
            logits = logits.masked_fill(logits < self.min_p.log(), -torch.inf)
        return logits, tokens


def _seen_tokens(sequences: list[Sequence], target: Target) -> Tensor:
    seen = torch.zeros(len(sequences), target.vocab_size, dtype=torch.bool)
    for flags, sequence in zip(seen, sequences, strict=True):
        flags[list(set(sequence.tokens))] = True
    return seen.to(target.device, non_blocking=True)


def _nucleus(logits: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and ids of the likeliest tokens, up to the one that takes their mass to `top_p`.

    A full sort costs a CPU more than a node does, so there it looks at more tokens only until they suffice.
    """
    vocab_size = logits.shape[-1]
    lse = logits.logsumexp(-1, keepdim=True)
    count = 128 if logits.device.type == HOST else vocab_size
    while True:
        best, tokens = logits.topk(min(count, vocab_size))
        mass = (best - lse).exp()
        cumulative = mass.cumsum(-1)
        if count >= vocab_size or bool((cumulative[..., -1:] >= top_p).all()):
            is_outside = (cumulative - mass >= top_p) & (top_p < 1)
            return best.masked_fill(is_outside, -torch.inf), tokens
        count *= 12
