"""Names the machine and the code in reports."""

import json
import platform
import re
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def commit() -> str | None:
    """Of the checkout that this runs from, with "-dirty" if it has changes; or of the git URL that was installed."""
    root = Path(__file__).resolve().parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    origin = next((found.read_text("direct_url.json") for found in distributions(name="drafthead")), None)
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
