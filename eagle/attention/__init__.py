"""Attention for targets and heads: the KV cache, what a pass attends to, and the dense definition.

Neither a target nor a head computes attention itself. A pass is given one `Attend` for each layer, so the same
module serves prefill, tree verification, drafting and training. The fast kernels are in `eagle.backends`.
"""

from eagle.attention.allocator import Extent, SlotAllocator
from eagle.attention.cache import WARM_BYTES, KVCache
from eagle.attention.cached import CachedAttention, Kernel
from eagle.attention.metadata import AttentionMetadata, CacheSpans, Span, upload
from eagle.attention.spec import Attend, Attention, LayerSpec
from eagle.attention.unroll import UnrollAttention

__all__ = [
    "WARM_BYTES",
    "Attend",
    "Attention",
    "AttentionMetadata",
    "CacheSpans",
    "CachedAttention",
    "Extent",
    "KVCache",
    "Kernel",
    "LayerSpec",
    "SlotAllocator",
    "Span",
    "UnrollAttention",
    "upload",
]
