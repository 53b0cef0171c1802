"""Speculative decoding: draft a tree, verify it in one pass, commit the accepted path."""

from eagle.decoding.engine import Engine
from eagle.decoding.sequence import Generation, Round, Update, acceptance_length

__all__ = ["Engine", "Generation", "Round", "Update", "acceptance_length"]
