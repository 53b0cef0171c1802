"""EAGLE-1 and EAGLE-3 heads: one module each, used by both training and decoding."""

from eagle.heads.architecture import Architecture, derive_architecture
from eagle.heads.base import Head
from eagle.heads.build import build_head, new_head
from eagle.heads.checkpoint import Checkpoint, save_head

__all__ = ["Architecture", "Checkpoint", "Head", "build_head", "derive_architecture", "new_head", "save_head"]
