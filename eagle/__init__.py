"""Distil EAGLE speculative-decoding heads and decode faster with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagle.config import DataConfig, DecodeConfig, HeadConfig, PromptsConfig, TargetConfig, TrackerConfig, TrainConfig

if TYPE_CHECKING:
    from eagle.decoding import register_drafter
    from eagle.engine import Engine
    from eagle.evaluation.compare import evaluate
    from eagle.methods import register_head
    from eagle.training.losses import register_loss
    from eagle.training.run import train

# These are imported on first use, so that `drafthead --help` does not wait for torch.
_HOMES = {
    "Engine": "engine",
    "evaluate": "evaluation.compare",
    "register_drafter": "decoding",
    "register_head": "methods",
    "register_loss": "training.losses",
    "train": "training.run",
}

__all__ = [
    "DataConfig",
    "DecodeConfig",
    "Engine",
    "HeadConfig",
    "PromptsConfig",
    "TargetConfig",
    "TrackerConfig",
    "TrainConfig",
    "evaluate",
    "register_drafter",
    "register_head",
    "register_loss",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eagle' has no attribute {name!r}")
    return getattr(import_module(f"eagle.{_HOMES[name]}"), name)
