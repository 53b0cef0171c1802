"""Speculative decoding: draft a tree, verify it in one pass, commit the accepted path.

This package knows drafters only by their protocol. The ones that exist are in `eagle.methods`.
"""

from eagle.decoding.drafter import DraftBudget, DraftContext, Drafter, grow_tree, register_drafter
from eagle.decoding.sequence import Generation, Round, Sequence, Update, acceptance_length
from eagle.decoding.tree import Tree

__all__ = [
    "DraftBudget",
    "DraftContext",
    "Drafter",
    "Generation",
    "Round",
    "Sequence",
    "Tree",
    "Update",
    "acceptance_length",
    "grow_tree",
    "register_drafter",
]
