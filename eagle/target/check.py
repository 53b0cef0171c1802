"""The load-time proof that our pass over a model computes what its own forward pass does."""

from typing import TYPE_CHECKING

import torch

from eagle.attention import CachedAttention, KVCache

if TYPE_CHECKING:
    from eagle.target.model import Target

PREFIX = 20
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


class Reference:
    """The stock model's logits for two texts that part after a common prefix."""

    @torch.inference_mode()
    def __init__(self, target: "Target") -> None:
        size = min(PREFIX, target.max_positions - 2)
        tokens = (torch.arange(size + 4, device=target.device) * 37 + 11) % min(target.config.vocab_size, 997)
        self.prefix, self.nodes = tokens[:size], tokens[size:].view(2, 2)
        texts = torch.cat([self.prefix.expand(2, -1), self.nodes], 1)
        if target.config.to_dict().get("attn_logit_softcapping"):
            target.model.set_attn_implementation("eager")  # transformers' sdpa path leaves the cap out
        self.logits = target.model(texts, use_cache=False).logits[:, size:].float().flatten(0, 1)
        self.vocab_size = self.logits.shape[-1]
        # All that older stores and heads record of their target.
        sample = self.logits[:, :: max(1, self.vocab_size // 8)][:, :8]
        self.fingerprint = [round(value, 3) for value in sample.flatten().tolist()]

    @torch.inference_mode()
    def check(self, target: "Target") -> None:
        """Run the prefix into a cache and both endings as one tree."""
        cache = KVCache(target.specs)
        target.prefill(cache, 0, self.prefix.tolist())
        chain = torch.ones(2, 2, dtype=torch.bool, device=target.device).tril()
        attention = CachedAttention(cache, target.kernel, torch.block_diag(chain, chain)[None])
        logits = target.logits(target.forward(self.nodes.view(1, -1), attention)[0])[0]
        error = ((logits - self.logits).norm() / self.logits.norm()).item()
        if not error <= TOLERANCE[target.dtype]:
            raise ValueError(
                f"its cached tree logits on kernel {target.kernel} differ from its own forward pass by {error:.1%}"
            )
