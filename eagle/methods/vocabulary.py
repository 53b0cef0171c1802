"""The frequent tokens, to which a head can keep its drafts (FR-Spec, arXiv 2502.14856)."""

import base64

import numpy as np
import torch
from torch import Tensor

from eagle.errors import UserError
from eagle.target import Target


def default_draft_vocab_size(vocab_size: int) -> int:
    """How many tokens a draft vocabulary has by default."""
    a_sixth = vocab_size // 6 // 64 * 64
    return min(max(a_sixth, 4096), 32000, vocab_size)


def most_frequent(token_counts: Tensor, size: int) -> Tensor:
    """[size] ids, ascending. Unseen tokens fill up in id order, which for most tokenizers is by frequency."""
    return token_counts.argsort(descending=True, stable=True)[:size].sort().values


def frequent_tokens(target: Target, token_counts: Tensor | None = None, earlier: Tensor | None = None) -> Tensor:
    """The tokens with the highest counts [V], then the `earlier` frequent ones, the end tokens and the lowest ids."""
    counts = torch.zeros(target.vocab_size) if token_counts is None else token_counts.float()
    counts[[token for token in target.end_tokens if token < len(counts)]] += 0.25
    if earlier is not None:
        counts[earlier] += 0.5
    return most_frequent(counts, default_draft_vocab_size(len(counts)))


def encode_tokens(ids: Tensor) -> str:
    """A set of ids as one line for a config: a bit for each id, the first in a byte's highest, in base 64."""
    return base64.b64encode(np.packbits(ids.bincount().numpy()).tobytes()).decode()


def decode_tokens(text: str, vocab_size: int) -> Tensor:
    try:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(text, validate=True), np.uint8))
    except (TypeError, ValueError) as error:
        raise UserError(f"its frequent_tokens are not base 64: {error}") from error
    ids = torch.from_numpy(bits).nonzero()[:, 0]
    if len(ids) != default_draft_vocab_size(vocab_size) or ids[-1] >= vocab_size:
        raise UserError(f"its frequent_tokens are not {default_draft_vocab_size(vocab_size)} ids below {vocab_size}")
    return ids
