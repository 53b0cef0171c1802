"""Choosing the target's next token at every node of a tree.

Sampling is an argmax over logits plus Gumbel noise, and the noise is a function of the row's seed, the
position and the token alone. So a seed gives one text whatever the draft or the batch, and a drafter
that adds the same noise to its own logits tends to propose the very token that will be drawn.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eagle.decoding.sequence import Row
from eagle.decoding.tree import Tree


def derive_seed(*parts: Any) -> int:
    """An independent 31-bit stream for each combination of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def _mix(x: Tensor) -> Tensor:
    """A bijection on int32 in which every input bit affects every output bit (MurmurHash3's constants)."""
    x = (x ^ (x >> 16) & 0xFFFF).mul_(-2048144789)
    x = x.bitwise_xor_((x >> 13) & 0x7FFFF).mul_(-1028477387)
    return x.bitwise_xor_((x >> 16) & 0xFFFF)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise for each (seed, position, token), broadcast together."""
    key = _mix(seeds.int() + _mix(positions.int() + 1))
    bits = _mix(key ^ _mix(~tokens.int())) & 0x7FFFFFFF
    # Large noise comes from small uniforms, where floats keep all 31 bits: rare tokens keep their odds.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


class Sampler:
    """The settings of a batch's rows for one round. Filters apply in the order that transformers uses."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.sampling = any(row.settings.temperature for row in rows)
        self.penalty = self._column("repetition_penalty", 1.0)
        if self.sampling:
            temperatures = self._tensor([row.settings.temperature for row in rows])
            self.noisy = temperatures > 0
            self.temperature = temperatures.where(self.noisy, 1.0)
            self.seeds = self._tensor([row.seed for row in rows])
            self.first = self._tensor([len(row.tokens) for row in rows])  # the position after the root

    def choose(self, logits: Tensor, tree: Tree) -> Tensor:
        """logits [B, S, V] -> the next token after each node [B, S]."""
        if self.penalty is not None:
            penalised = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = penalised.where(self._seen(tree, logits.shape[-1]), logits)
        if not self.sampling:
            return logits.argmax(-1)
        logits = self._scale(logits)
        logits, tokens = self._filter(logits)
        return tokens.expand_as(logits).gather(-1, self._perturb(logits, tokens, tree).argmax(-1, True))[..., 0]

    def steer(self, logits: Tensor, tokens: Tensor, depth: int) -> Tensor:
        """A drafter's logits [B, F, n] for `tokens` [n] below nodes at `depth`, with the target's noise."""
        if not self.sampling:
            return logits
        return self._scale(logits) + gumbel(self.seeds, self.first + depth, tokens) * self.noisy

    def _scale(self, logits: Tensor) -> Tensor:
        # The best logit is moved to 0 first, so that a tiny temperature cannot overflow.
        return (logits - logits.amax(-1, keepdim=True)) / self.temperature.clamp(min=1e-30)

    def _perturb(self, logits: Tensor, tokens: Tensor, tree: Tree) -> Tensor:
        if tokens.dim() > 1:
            return logits + gumbel(self.seeds, self.first + tree.depths[..., None], tokens) * self.noisy
        # Over the whole vocabulary, nodes of one depth share one row of noise.
        depths = torch.arange(tree.height + 1, device=self.device)[:, None]
        noise = gumbel(self.seeds, self.first + depths, tokens) * self.noisy
        return logits + noise[torch.arange(len(noise), device=self.device)[:, None], tree.depths]

    def _filter(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that the filters leave, and their tokens. The best logit of each node is 0."""
        vocab = logits.shape[-1]
        top_k, top_p, min_p = self._column("top_k", 0), self._column("top_p", 1.0), self._column("min_p", 0.0)
        tokens = torch.arange(vocab, device=self.device)
        if top_k is not None:
            most = min(vocab, max(row.settings.top_k for row in self.rows))
            ranks = (top_k.clamp(1, most) - 1).expand(-1, logits.shape[1], -1)
            floor = logits.topk(most).values.gather(-1, ranks)
            logits = logits.masked_fill((logits < floor) & (top_k > 0), -torch.inf)
        if top_p is not None:
            logits, tokens = _nucleus(logits, top_p)
        if min_p is not None:
            logits = logits.masked_fill(logits < min_p.log(), -torch.inf)
        return logits, tokens

    def _seen(self, tree: Tree, vocab: int) -> Tensor:
        """[B, S, V]: the tokens of the row and of the path to each node."""
        seen = torch.zeros(len(self.rows), vocab, dtype=torch.bool, device=self.device)
        for flags, row in zip(seen, self.rows, strict=True):
            flags[list(set(row.tokens))] = True
        path = tree.tokens[:, None].where(tree.visible, tree.tokens[:, :1, None])
        return seen[:, None].repeat(1, tree.size, 1).scatter_(-1, path, True)

    def _column(self, name: str, neutral: float) -> Tensor | None:
        values = [getattr(row.settings, name) for row in self.rows]
        return self._tensor(values) if any(value != neutral for value in values) else None

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, device=self.device)[:, None, None]


def _nucleus(logits: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, up to the one that takes their mass to `top_p`.

    A full sort costs a CPU more than a node does, so it looks at more tokens only until they suffice.
    """
    vocab, total = logits.shape[-1], logits.logsumexp(-1, keepdim=True)
    count = 128 if logits.is_cpu else vocab
    while True:
        best, tokens = logits.topk(min(count, vocab))
        mass = (best - total).exp()
        cumulative = mass.cumsum(-1)
        if count >= vocab or bool((cumulative[..., -1:] >= top_p).all()):
            return best.masked_fill((cumulative - mass >= top_p) & (top_p < 1), -torch.inf), tokens
        count *= 12
