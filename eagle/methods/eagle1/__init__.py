"""EAGLE-1: predicts the target's next final state, which the target's output layer turns into logits."""

from eagle.methods.eagle1.head import Eagle1

__all__ = ["Eagle1"]
