"""Runs a table of steps on all threads, in one call."""

import ctypes
import hashlib
import logging
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from eagle.attention import AttentionMetadata
from eagle.backends import noise
from eagle.backends.cpu.arithmetic import calculate
from eagle.backends.cpu.attention import SCRATCH, attend, write_kv
from eagle.backends.cpu.choosing import choose
from eagle.backends.cpu.graphs import run_launch
from eagle.backends.cpu.product import multiply, quantize
from eagle.backends.cpu.simd import kernel, memory, stack
from eagle.backends.cpu.steps import JOB, STEP, Op

log = logging.getLogger(__name__)

# The kernels run on torch's own OpenMP threads, since a second pool would fight those for the cores. A missing libgomp
# must raise here: a symbol that is missing when LLVM links would end the process.
_process = ctypes.CDLL(None)
_parallel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(("GOMP_parallel", _process))
_barrier = types.ExternalFunction(_process.GOMP_barrier.__name__, types.void())
_thread = types.ExternalFunction(_process.omp_get_thread_num.__name__, types.int32())
_threads = types.ExternalFunction(_process.omp_get_num_threads.__name__, types.int32())


@kernel
def _run_token_steps(job: Any, steps: Any, first: int, thread: int, threads: int) -> int:
    """Run the steps from `first` up to the next that works across tokens, and return that one's index.

    Each token goes through all of them while it is in the processor's cache.
    """
    end = first + 1
    while end < job.count and steps[end].op < Op.PRODUCT:
        end += 1
    for token in range(job.tokens * thread // threads, job.tokens * (thread + 1) // threads):
        for index in range(first, end):
            step = steps[index]
            if step.op <= Op.EMBED:
                calculate(job, step, token)
            elif step.op == Op.QUANTIZE:
                quantize(job, step, token)
            elif step.op == Op.WRITE_KV:
                write_kv(job, step, token)
            else:
                choose(job, step, token)
    return end


def _compile(sources: str) -> Any:
    """Numba's disk cache notices changes only to this file and to captured values, so it is given `sources`."""

    def work(address: int) -> None:
        _ = sources
        job = numba.carray(memory(address), 1, JOB)[0]
        steps = numba.carray(memory(job.steps), job.count, STEP)
        thread = _thread()
        threads = _threads()
        scratch = stack(SCRATCH)
        index = 0
        while index < job.count:
            if steps[index].op == Op.PRODUCT:
                multiply(job, steps[index], thread, threads)
                index += 1
            elif steps[index].op == Op.ATTEND:
                attend(job, steps[index], thread, threads, scratch)
                index += 1
            else:
                index = _run_token_steps(job, steps, index, thread, threads)
            _barrier()

    signature = types.void(types.int64)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(work)
    except (RuntimeError, OSError) as error:  # no folder is writable, or the cache's own files cannot be used
        log.warning("The CPU kernels are compiled at each start; set NUMBA_CACHE_DIR to a writable folder (%s)", error)
        return numba.cfunc(signature, error_model="numpy")(work)


_sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(noise.__file__)]
_work = _compile(hashlib.sha256(b"".join(path.read_bytes() for path in _sources)).hexdigest())


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor for kernels to write to, whatever torch's default dtype and device have been set to."""
    return torch.empty(shape, dtype=dtype, device="cpu")


class CacheAccess(NamedTuple):
    """What the attention steps of a job need."""

    addresses: array  # of each layer's keys and values [kv_heads, slots, d]
    slots: int
    metadata: AttentionMetadata


def launch(steps: np.ndarray, tokens: int, tensors: Sequence[Tensor], cache: CacheAccess | None = None) -> None:
    """Run the steps. `tensors` are the regions from FRAMES on.

    Each is contiguous and split evenly by token, or is a matrix with a contiguous row for each token.
    """
    if not tokens:
        return
    regions = array("q", (0, 0))
    for tensor in tensors:
        stride = tensor.nbytes // tokens if tensor.is_contiguous() else tensor.stride(0) * tensor.itemsize
        regions.extend((tensor.data_ptr(), stride))
    job = array("q", (steps.ctypes.data, len(steps), tokens, _address(regions)))
    bounds = array("q")

    if cache:
        metadata = cache.metadata
        if metadata.bounds[-1] != tokens:
            raise RuntimeError(f"a pass over {tokens} tokens was given attention metadata for {metadata.bounds[-1]}")
        bounds.extend(metadata.bounds)
        job.extend((_address(cache.addresses), cache.slots, len(metadata.counts), _address(bounds)))
        job.extend((metadata.spans.starts.data_ptr(), metadata.spans.lengths.data_ptr(), metadata.block_size))
        job.extend(0 if tensor is None else tensor.data_ptr() for tensor in (metadata.mask, metadata.depths))
    call = partial(_parallel, _work.address, _address(job), torch.get_num_threads(), 0)
    run_launch(call, tensors, kept=(steps, regions, job, bounds, cache))


def _address(values: array) -> int:
    return values.buffer_info()[0]
