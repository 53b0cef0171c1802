"""The data that the kernels run on. A recorded pass is a table of steps, and a job is one run of that table."""

from collections.abc import Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from eagle.backends.cpu.simd import integers, kernel


class Op(IntEnum):
    # These work within one token, on `rows` runs of `size` floats.
    COPY = auto()
    FILL = auto()  # from one float for each run
    SUM = auto()  # to one float for each run
    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    LARGER = auto()
    RSQRT = auto()
    SIGMOID = auto()
    ERF = auto()
    COS = auto()
    SIN = auto()
    EMBED = auto()  # entry a of the table b, which has `rows` entries in `dtype`
    QUANTIZE = auto()  # a [size] becomes whole groups of 16-bit integers, followed by their one scale
    WRITE_KV = auto()  # the key a and the value b, each of `rows` heads, go into the cache
    # For these a token is a row of `size` logits, and the operands are the tensors of their launch.
    RANK = auto()
    SCALE = auto()
    NUCLEUS = auto()
    PERTURB = auto()
    # These work across tokens.
    PRODUCT = auto()  # a [size] times the packed matrix b of `rows` outputs, plus the bias c
    ATTEND = auto()  # the queries a, with `group` of them to each of `rows` key heads; c holds the sinks


DTYPES = ("bfloat16", "float16", "float32", "int8")  # of weights, by a step's `dtype`
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(len(DTYPES))

# A token's operand lies at `offset` from where its region holds that token. Its runs are `stride` apart.
OPERAND = np.dtype([("region", "i4"), ("stride", "i4"), ("offset", "i8")])

# The regions: all of memory, each token's temporaries, and then one for each tensor of the call.
CONSTANTS, FRAMES, ARGUMENTS = range(3)

_INTEGER_FIELDS = ("op", "rows", "size", "dtype", "reused", "layer", "group", "window", "panel_bytes")
STEP = np.dtype(
    [(name, "i4") for name in _INTEGER_FIELDS]
    + [("scale", "f4"), ("softcap", "f4"), ("c", "i8"), ("plane_bytes", "i8")]
    + [("out", OPERAND), ("a", OPERAND), ("b", OPERAND)],
    align=True,
)

_JOB_FIELDS = (
    "steps",  # the address of the table
    "count",  # of its steps
    "tokens",
    "regions",  # the address of a pair for each region: its address, and the stride between its tokens
    # Only a job that attends has the rest. From `sequences` on, they are those of `AttentionMetadata`.
    "caches",  # the address of a pair for each layer: the addresses of its keys and its values
    "slots",  # of the cache
    "sequences",
    "bounds",
    "starts",
    "lengths",
    "block_size",
    "mask",  # 0 in a causal pass
    "depths",
)
JOB = np.dtype([(name, "i8") for name in _JOB_FIELDS])


@kernel
def stride(job: Any, operand: Any) -> int:
    """The bytes from one token's operand to the next token's."""
    return integers(job.regions)[2 * operand.region + 1]


@kernel
def locate(job: Any, operand: Any, token: int) -> int:
    """The address of a token's operand."""
    return integers(job.regions)[2 * operand.region] + token * stride(job, operand) + operand.offset


@kernel
def argument(job: Any, index: int, token: int) -> int:
    """The address of a token's part of one of the launch's tensors."""
    region = FRAMES + index
    return integers(job.regions)[2 * region] + token * integers(job.regions)[2 * region + 1]


def dtype_index(dtype: object) -> int:
    return DTYPES.index(str(dtype).removeprefix("torch."))


def table(steps: Sequence[dict[str, Any]]) -> np.ndarray:
    """The steps as the kernels read them. A field that a step leaves out is zero."""
    blank = dict.fromkeys(STEP.names or (), 0) | dict.fromkeys(("out", "a", "b"), (0, 0, 0))
    return np.array([tuple((blank | step).values()) for step in steps], STEP)


@lru_cache(1024)
def single_step(**step: Any) -> np.ndarray:
    """A table of this one step, which reads the first tensor of its launch and writes the second."""
    return table([step | {"a": (FRAMES, 0, 0), "out": (FRAMES + 1, 0, 0)}])
