"""A process's peak memory in MiB, on Linux."""

import ctypes
import re
from pathlib import Path


def peak(process: int | str = "self") -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def reset_peak() -> float:
    """Freed memory is first handed back, or a later peak could hide inside it."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()
