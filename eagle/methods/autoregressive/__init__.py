"""What EAGLE-1 and EAGLE-3 share: a small transformer that drafts level by level, with a cache of its own."""

from eagle.methods.autoregressive.architecture import TransformerArchitecture
from eagle.methods.autoregressive.head import AutoregressiveHead

__all__ = ["AutoregressiveHead", "TransformerArchitecture"]
