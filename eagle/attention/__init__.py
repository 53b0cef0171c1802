"""Attention for targets and heads: the KV cache, its kernels and the training unroll.

Neither a target nor a head computes attention itself. Each layer calls the `Attend` that the pass
was given, so one module serves prefill, tree verification, drafting and training.
"""

from eagle.attention.cache import KVCache
from eagle.attention.cached import CachedAttention
from eagle.attention.kernels import KERNELS, choose_kernel, describe_kernel
from eagle.attention.layout import Attend, LayerSpec, Slots, causal, upload
from eagle.attention.unroll import UnrollAttention

__all__ = [
    "KERNELS",
    "Attend",
    "CachedAttention",
    "KVCache",
    "LayerSpec",
    "Slots",
    "UnrollAttention",
    "causal",
    "choose_kernel",
    "describe_kernel",
    "upload",
]
