"""Saving heads, loading them strictly, and exporting them. Each method's `Layout` supplies its names and keys."""

from eagle.checkpoints.loading import Checkpoint
from eagle.checkpoints.saving import save_head

__all__ = ["Checkpoint", "save_head"]
