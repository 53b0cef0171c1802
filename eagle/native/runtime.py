"""Runs a table of steps on all threads, in one call."""

import ctypes
import hashlib
import logging
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from eagle.native.arithmetic import calculate
from eagle.native.attention import SCRATCH, attend, remember
from eagle.native.product import multiply
from eagle.native.simd import memory, stack
from eagle.native.steps import JOB, STEP, Op

log = logging.getLogger(__name__)

_barrier = types.ExternalFunction("GOMP_barrier", types.void())
_thread = types.ExternalFunction("omp_get_thread_num", types.int32())
_threads = types.ExternalFunction("omp_get_num_threads", types.int32())


def _compile(sources: str) -> Any:
    """Numba's disk cache notices changes to this file and to captured values only, so it is given `sources`."""

    def work(address: int) -> None:
        _ = sources
        job = numba.carray(memory(address), 1, JOB)[0]
        steps = numba.carray(memory(job.steps), job.count, STEP)
        thread, threads, scratch, at = _thread(), _threads(), stack(SCRATCH), 0
        while at < job.count:
            end = at + 1
            if steps[at].op == Op.PRODUCT:
                multiply(job, steps[at], thread, threads)
            elif steps[at].op == Op.ATTEND:
                attend(job, steps[at], thread, threads, scratch)
            else:  # each token goes through all steps up to the next of those two, while it is in the cache
                while end < job.count and steps[end].op < Op.PRODUCT:
                    end += 1
                for token in range(job.tokens * thread // threads, job.tokens * (thread + 1) // threads):
                    for index in range(at, end):
                        if steps[index].op == Op.REMEMBER:
                            remember(job, steps[index], token)
                        else:
                            calculate(job, steps[index], token)
            at = end
            _barrier()

    signature = types.void(types.int64)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(work)
    except (RuntimeError, OSError) as error:  # no folder is writable, or the cache's own files cannot be used
        log.warning("The CPU kernels are compiled at each start; set NUMBA_CACHE_DIR to a writable folder (%s)", error)
        return numba.cfunc(signature, error_model="numpy")(work)


_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_work = _compile(hashlib.sha256(_sources).hexdigest())
_parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(("GOMP_parallel", ctypes.CDLL(None)))


def empty(*shape: int) -> Tensor:
    """For kernels to write to, whatever torch's default dtype and device have been set to."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class Rows(NamedTuple):
    """What attention steps need to know of a pass over a cache."""

    caches: array  # the addresses of each layer's keys and values [rows, kv_heads, capacity, d]
    capacity: int
    first: int
    lengths: Tensor  # [B]
    visible: Tensor  # [B, S, W], contiguous


def launch(steps: np.ndarray, tokens: int, tensors: Sequence[Tensor], rows: Rows | None = None) -> None:
    """`tensors` are the regions from FRAMES on: each is fp32 and contiguous, with an equal part for each token."""
    if not tokens:
        return
    regions = array("q", (0, 0))
    for tensor in tensors:
        regions.extend((tensor.data_ptr(), tensor.nbytes // tokens))
    job = array("q", (steps.ctypes.data, len(steps), tokens, regions.buffer_info()[0]))
    if rows:
        job.extend((rows.caches.buffer_info()[0], rows.capacity, rows.first, rows.lengths.data_ptr()))
        job.extend((rows.visible.data_ptr(), *rows.visible.shape[1:]))
    _parallel(_work.address, job.buffer_info()[0], torch.get_num_threads(), 0)
