"""The load-time proof that our pass over a model computes what its own forward pass does."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CacheSpans, KVCache, Span
from eagle.backends import TOLERANCE, relative_error
from eagle.backends.flash import PAGE_SLOTS
from eagle.errors import UserError

if TYPE_CHECKING:
    from eagle.target.model import Target

PREFIX_TOKENS = 20


def probe_tokens(count: int, vocab_size: int, device: torch.device) -> Tensor:
    """[count]: fixed, varied token ids. Saved fingerprints were computed from these."""
    return (torch.arange(count, device=device) * 37 + 11) % min(vocab_size, 997)


class Reference:
    """The stock model's logits for two texts that share a prefix, and then have two tokens each of their own."""

    @torch.inference_mode()
    def __init__(self, target: "Target") -> None:
        prefix_length = min(PREFIX_TOKENS, target.max_positions - 2)
        tokens = probe_tokens(prefix_length + 4, target.config.vocab_size, target.device)
        self.prefix = tokens[:prefix_length]
        self.endings = tokens[prefix_length:].view(2, 2)
        texts = torch.cat([self.prefix.expand(2, -1), self.endings], 1)
        if target.config.to_dict().get("attn_logit_softcapping"):
            target.model.set_attn_implementation("eager")  # transformers' sdpa path leaves the cap out
        self.logits = target.model(texts, use_cache=False).logits[:, prefix_length:].float().flatten(0, 1)
        self.vocab_size = self.logits.shape[-1]
        # This is all that older stores and heads record of their target.
        sample = self.logits[:, :: max(1, self.vocab_size // 8)][:, :8]
        self.fingerprint = [round(value, 3) for value in sample.flatten().tolist()]

    @torch.inference_mode()
    def check(self, target: "Target") -> None:
        """Run the prefix into a cache, and then both endings as one tree."""
        device = target.device
        length = len(self.prefix)
        cache = KVCache(target.specs, PAGE_SLOTS)
        empty = CacheSpans.of([Span(0, 0, cache.slots)], device)
        target.forward(self.prefix, cache, AttentionMetadata.causal(empty, [length]))

        chain = torch.ones(2, 2, dtype=torch.bool, device=device).tril()
        mask = torch.block_diag(chain, chain)[None]
        filled = CacheSpans.of([Span(0, length, cache.slots)], device)
        final, _ = target.forward(
            self.endings.flatten(), cache, AttentionMetadata.masked(filled, mask, mask.sum(-1) - 1)
        )
        error = relative_error(target.logits(final), self.logits)
        if not error <= TOLERANCE[target.dtype]:
            raise UserError(f"its cached tree logits differ from its own forward pass by {error:.1%}")
