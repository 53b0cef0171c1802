"""Distil EAGLE speculative-decoding heads and decode faster with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eagle.config import DataConfig, DecodeConfig, HeadConfig, PromptsConfig, TargetConfig, TrackerConfig, TrainConfig

if TYPE_CHECKING:
    from eagle.decoding.engine import Engine
    from eagle.evaluation.compare import evaluate
    from eagle.training.run import train

# Imported on first use, so that `drafthead --help` does not wait for torch.
_HOMES = {"Engine": "decoding.engine", "evaluate": "evaluation.compare", "train": "training.run"}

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
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eagle' has no attribute {name!r}")
    return getattr(import_module(f"eagle.{_HOMES[name]}"), name)
