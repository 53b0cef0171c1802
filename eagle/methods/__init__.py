"""The drafting methods. Each has its settings, module, initialisation, training forward, drafter and tensor names.

Nothing outside this package asks which method it is dealing with. docs/plugins.md shows how to add one.
"""

from eagle.backends import Pass
from eagle.methods import eagle1, eagle3, lookup  # noqa: F401 (importing a method registers it)
from eagle.methods.architecture import Architecture
from eagle.methods.autoregressive import AutoregressiveHead
from eagle.methods.batch import PackedBatch
from eagle.methods.head import DefaultRecipe, Head
from eagle.methods.layout import Layout
from eagle.methods.prepared import HeadDrafter, PreparedHead
from eagle.methods.registry import (
    METHODS,
    build_head,
    derive_architecture,
    describe_head,
    method_of,
    new_head,
    register_head,
)
from eagle.methods.tensors import head_digest

__all__ = [
    "METHODS",
    "Architecture",
    "AutoregressiveHead",
    "DefaultRecipe",
    "Head",
    "HeadDrafter",
    "Layout",
    "PackedBatch",
    "Pass",
    "PreparedHead",
    "build_head",
    "derive_architecture",
    "describe_head",
    "head_digest",
    "method_of",
    "new_head",
    "register_head",
]
