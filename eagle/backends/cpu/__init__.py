"""The CPU's fast path: Numba kernels, and a recorder that turns a model's own pass into one call of them.

Between two matrix products the weights have pushed the interpreter out of the processor's caches, so a pass driven from
Python takes twice as long as its arithmetic. Only the other modules here import Numba, which a GPU machine therefore
need not have.
"""

import platform

import torch

SUPPORTED = platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
HEAD_DIMS = range(16, 513, 16)  # that the attention kernel takes
