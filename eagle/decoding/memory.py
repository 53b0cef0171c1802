"""How much memory a device has free."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUPS = Path("/sys/fs/cgroup")
THREAD_ADDRESSES = 2**29  # that the stacks and heaps of a server's threads reserve, without using the memory


def free_memory(device: torch.device) -> int:
    """In bytes. For a CPU it is the least that the machine, a container and the address-space limit leave."""
    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available]
    free += [limit - used.rss for limit in _cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            unmapped = address_space - used.vms
            free.append(max(unmapped - THREAD_ADDRESSES, unmapped // 4))
    return max(0, min(free))


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control group and of those above it, as Docker and Slurm set them."""
    limits = []
    with suppress(OSError):  # not Linux
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):  # version 2 and version 1
                continue
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                file = CGROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    limits.append(int(limit))
    return limits
