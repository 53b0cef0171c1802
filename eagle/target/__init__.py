"""A stock transformers model behind one small interface."""

from eagle.target.lazy import LazyTarget
from eagle.target.loading import load_target, read_config
from eagle.target.model import Target

__all__ = ["LazyTarget", "Target", "load_target", "read_config"]
