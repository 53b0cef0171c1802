"""The CPU's fast path: Numba kernels, and a recorder that turns a model's own pass into one call of them.

Between two matrix products the weights have pushed the interpreter out of the processor's caches, so a pass
driven from Python takes twice as long as its arithmetic. Only the other modules here import Numba, which a
GPU machine therefore need not have.
"""

import ctypes
import platform
from collections.abc import Iterable

import torch
from torch import Tensor, nn

# The kernels run on torch's own OpenMP threads: a second pool would fight it for the cores.
AVAILABLE = (
    platform.system() == "Linux"
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(ctypes.CDLL(None), "GOMP_parallel")
)
HEAD_DIMS = range(16, 513, 16)  # that the attention kernel takes


def supports(weights: Iterable[Tensor]) -> bool:
    """Whether the kernels run here, and every weight is a plain fp32 tensor in this CPU's memory."""
    return AVAILABLE and all(type(w) is nn.Parameter and w.is_cpu and w.dtype == torch.float32 for w in weights)
