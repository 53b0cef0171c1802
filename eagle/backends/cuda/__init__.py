"""The GPU's fast path: Triton kernels and CUDA graphs. Only the kernels' own modules import Triton."""

from importlib.util import find_spec

import torch


def has_triton(device: torch.device) -> bool:
    """Triton needs Ampere or later."""
    return (
        device.type == "cuda" and find_spec("triton") is not None and torch.cuda.get_device_capability(device)[0] >= 8
    )
