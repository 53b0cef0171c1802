"""Trying a faster way, and saying so when it does not work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# How far two right implementations may lie apart, relative to the size of their result.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


@contextmanager
def attempt(who: str, what: str) -> Iterator[ExitStack]:
    """If the block fails in any way, the callbacks on the yielded stack undo it, and a warning gives the cause."""
    try:
        with ExitStack() as undo:
            yield undo
            undo.pop_all()
    except Exception as error:  # a change in a private API can raise anything
        cause = str(error).strip().partition("\n")[0]
        log.warning("%s runs without %s, which is slower: %s (%s)", who, what, cause, type(error).__name__)


def relative_error(found: Tensor, expected: Tensor) -> float:
    difference = (found.float() - expected.float()).norm()
    return (difference / expected.float().norm().clamp(min=1e-30)).item()


def check_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise ArithmeticError(f"its result has the shape {list(found.shape)}, not {list(expected.shape)}")
    if not expected.numel():
        return
    error = relative_error(found, expected)
    if not error <= tolerance:
        raise ArithmeticError(f"its result differs from the eager one by {error:.1%}")
