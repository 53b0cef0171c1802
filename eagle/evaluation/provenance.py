"""This module names the machine and the code that a result was measured with."""

import json
import platform
import re
import shutil
import subprocess
from importlib.metadata import distributions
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


def commit() -> str | None:
    """Return the commit of the running code, or None if it is unknown.

    In a checkout, "-dirty" follows it if there are changes. A package installed from a git URL gives that commit.
    """
    root = Path(__file__).resolve().parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.stdout.strip() or None
    installed = next(iter(distributions(name="drafthead")), None)
    if installed is None:
        return None
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
