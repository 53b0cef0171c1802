"""Everything that makes a pass fast on some hardware, behind one `prepare`.

All use of private torch APIs, of Numba and of libgomp is in this package. Each such use is imported late and checked
against the eager path, which runs instead, with a message, when a newer release has broken it.
"""

from eagle.backends.fallback import TOLERANCE, attempt, relative_error
from eagle.backends.kernels import choose_kernels, fastest_kernel
from eagle.backends.prepare import Pass, Prepared, prepare
from eagle.backends.tuning import Tuning, choose_tuning

__all__ = [
    "TOLERANCE",
    "Pass",
    "Prepared",
    "Tuning",
    "attempt",
    "choose_kernels",
    "choose_tuning",
    "fastest_kernel",
    "prepare",
    "relative_error",
]
