"""A program is a table of steps, each applied to every token of a pass. A job is one run of it."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any

import numpy as np

from eagle.native.simd import integers, kernel


class Op(IntEnum):
    # These work within one token, on `rows` runs of `size` floats.
    COPY = auto()
    FILL = auto()  # from one float a row
    SUM = auto()  # to one float a row
    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    LARGER = auto()
    RSQRT = auto()
    SIGMOID = auto()
    ERF = auto()
    COS = auto()
    SIN = auto()
    EMBED = auto()  # row a of the table b, which has `rows` rows
    REMEMBER = auto()  # keys a and values b, `rows` heads of them, into the cache
    # These work across tokens.
    PRODUCT = auto()  # a [size] times the packed matrix b of `rows` outputs, plus c
    ATTEND = auto()  # the queries a, `group` to each of `rows` key heads; c: the sinks


# A token's operand is at `offset` from where its region holds that token; its runs are `stride` apart.
OPERAND = np.dtype([("region", "i4"), ("stride", "i4"), ("offset", "i8")])
CONSTANTS, FRAMES, ARGUMENTS = range(3)  # regions: all of memory; each token's temporaries; the call's tensors

STEP = np.dtype(
    [(name, "i4") for name in ("op", "rows", "size", "dtype", "reused", "layer", "group", "window")]
    + [("scale", "f4"), ("softcap", "f4"), ("c", "i8"), ("out", OPERAND), ("a", OPERAND), ("b", OPERAND)],
    align=True,
)

# `regions` is the address of (address, stride between tokens) pairs, and `caches` that of each layer's
# (keys, values). The rest is a `Layout`: `visible` is [rows, nodes, block], and the rows start at `first`.
JOB_FIELDS = (
    "steps",
    "count",
    "tokens",
    "regions",
    "caches",
    "capacity",
    "first",
    "lengths",
    "visible",
    "nodes",
    "block",
)
JOB = np.dtype([(name, "i8") for name in JOB_FIELDS])


@kernel
def stride(job: Any, operand: Any) -> int:
    """From one token's operand to the next's."""
    return integers(job.regions)[2 * operand.region + 1]


@kernel
def locate(job: Any, operand: Any, token: int) -> int:
    return integers(job.regions)[2 * operand.region] + token * stride(job, operand) + operand.offset


def table(steps: Sequence[dict[str, Any]]) -> np.ndarray:
    """Fields that a step leaves out are zero."""
    blank = dict.fromkeys(STEP.names or (), 0) | dict.fromkeys(("out", "a", "b"), (0, 0, 0))
    return np.array([tuple((blank | step).values()) for step in steps], STEP)
