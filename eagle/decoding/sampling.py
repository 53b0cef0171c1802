"""Choosing the target's next token at every node of a tree.

Sampling is an argmax over logits plus Gumbel noise, and the noise is a function of the row's seed, the
position and the token alone. So a seed gives one text whatever the draft or the batch, and a drafter
that adds the same noise to its own logits tends to propose the very token that will be drawn.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle.attention import upload
from eagle.decoding.sequence import Row
from eagle.decoding.tree import Tree
from eagle.target import Target

HOST = "cpu"  # where Python can look at a value for free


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


def argmax(x: Tensor) -> Tensor:
    """Along the last dimension. On a CPU, NumPy's is vectorised and twenty times as fast as torch's."""
    return torch.from_numpy(x.numpy().argmax(-1)) if x.device.type == HOST else x.argmax(-1)


class Sampler(NamedTuple):
    """The settings of a batch's rows for one round, each [B, 1, 1], or None where no row uses it.

    Filters apply in the order that transformers uses.
    """

    penalty: Tensor | None = None
    seen: Tensor | None = None  # [B, V], for the penalty
    temperature: Any = None  # with `seeds` and `first`, None where every row is greedy
    seeds: Any = None
    first: Any = None  # the position after the root
    top_k: Tensor | None = None
    largest_k: int = 0
    top_p: Tensor | None = None
    min_p: Tensor | None = None

    @classmethod
    def of(cls, rows: Sequence[Row], target: Target) -> "Sampler":
        def tensor(values: list) -> Tensor:
            return upload([[[value]] for value in values], target.device)

        def column(name: str, neutral: float) -> Tensor | None:
            values = [getattr(row.settings, name) for row in rows]
            return tensor(values) if any(value != neutral for value in values) else None

        seen = None
        if (penalty := column("repetition_penalty", 1.0)) is not None:
            seen = torch.zeros(len(rows), target.vocab_size, dtype=torch.bool)
            for flags, row in zip(seen, rows, strict=True):
                flags[list(set(row.tokens))] = True
            seen = seen.to(target.device, non_blocking=True)
        if (temperature := column("temperature", 0.0)) is None:
            return cls(penalty, seen)
        seeds, first = tensor([row.seed for row in rows]), tensor([len(row.tokens) for row in rows])
        top_k = column("top_k", 0), min(target.vocab_size, max(row.settings.top_k for row in rows))
        return cls(penalty, seen, temperature, seeds, first, *top_k, column("top_p", 1.0), column("min_p", 0.0))

    def choose(self, logits: Tensor, tree: Tree) -> Tensor:
        """logits [B, S, V] -> the next token after each node [B, S]."""
        if self.penalty is not None and self.seen is not None:
            path = tree.tokens[:, None].where(tree.visible, tree.tokens[:, :1, None])
            seen = self.seen[:, None].repeat(1, tree.size, 1).scatter_(-1, path, True)
            logits = torch.where(logits < 0, logits * self.penalty, logits / self.penalty).where(seen, logits)
        if self.temperature is None:
            return argmax(logits)
        logits, tokens = self._filter(self._scale(logits))
        return tokens.expand_as(logits).gather(-1, argmax(self._perturb(logits, tokens, tree))[..., None])[..., 0]

    def steer(self, logits: Tensor, tokens: Tensor, depth: int) -> Tensor:
        """A drafter's logits [B, F, n] for `tokens` [n] below nodes at `depth`, with the target's noise."""
        return logits if self.temperature is None else self._scale(logits) + self._noise(depth, tokens)

    def _noise(self, depths: Tensor | int, tokens: Tensor) -> Tensor:
        return gumbel(self.seeds, self.first + depths, tokens) * (self.temperature > 0)

    def _scale(self, logits: Tensor) -> Tensor:
        # The best logit is moved to 0 first, so that a tiny temperature cannot overflow.
        temperature = self.temperature.where(self.temperature > 0, 1.0).clamp(min=1e-30)
        return (logits - logits.amax(-1, keepdim=True)).div_(temperature)

    def _perturb(self, logits: Tensor, tokens: Tensor, tree: Tree) -> Tensor:
        if tokens.dim() > 1:
            return logits + self._noise(tree.depths[..., None], tokens)
        # Over the whole vocabulary, nodes of one depth share one row of noise.
        noise = self._noise(torch.arange(tree.height + 1, device=logits.device)[:, None], tokens)
        return logits + noise[torch.arange(len(noise), device=logits.device)[:, None], tree.depths]

    def _filter(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that the filters leave, and their tokens. The best logit of each node is 0."""
        tokens = torch.arange(logits.shape[-1], device=logits.device)
        if self.top_k is not None:
            ranks = (self.top_k.clamp(1, self.largest_k) - 1).expand(-1, logits.shape[1], -1)
            floor = logits.topk(self.largest_k).values.gather(-1, ranks)
            logits = logits.masked_fill((logits < floor) & (self.top_k > 0), -torch.inf)
        if self.top_p is not None:
            logits, tokens = _nucleus(logits, self.top_p)
        if self.min_p is not None:
            logits = logits.masked_fill(logits < self.min_p.log(), -torch.inf)
        return logits, tokens


def _nucleus(logits: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, up to the one that takes their mass to `top_p`.

    A full sort costs a CPU more than a node does, so it looks at more tokens only until they suffice.
    """
    vocab, total = logits.shape[-1], logits.logsumexp(-1, keepdim=True)
    count = 128 if logits.device.type == HOST else vocab
    while True:
        best, tokens = logits.topk(min(count, vocab))
        mass = (best - total).exp()
        cumulative = mass.cumsum(-1)
        if count >= vocab or bool((cumulative[..., -1:] >= top_p).all()):
            return best.masked_fill((cumulative - mass >= top_p) & (top_p < 1), -torch.inf), tokens
        count *= 12
