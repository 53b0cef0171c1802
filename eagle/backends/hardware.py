"""Names the machine that something is timed on."""

import platform
import re
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    """Return the GPU's name, or the CPU's name with its vector instructions and torch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_cpu_name()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor() or platform.machine()
