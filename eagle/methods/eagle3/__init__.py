"""EAGLE-3: fuses several of the target's layers, and predicts tokens over a draft vocabulary."""

from eagle.methods.eagle3.architecture import Eagle3Architecture
from eagle.methods.eagle3.head import Eagle3

__all__ = ["Eagle3", "Eagle3Architecture"]
