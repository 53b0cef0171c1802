"""Which speed passes to try for a target on this machine. Its head gets the same ones."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from eagle.backends import cpu, cuda
from eagle.backends.fallback import attempt
from eagle.backends.kernels import EAGER_KERNEL
from eagle.config import TargetConfig
from eagle.errors import UserError


@dataclass(frozen=True)
class Tuning:
    """A set of speed passes. The default is the eager path."""

    kernel: str = EAGER_KERNEL
    packed: bool = False  # linear layers are fused, and on a CPU packed
    quantized: bool = False  # packed weights are rounded to 8 bits
    recorded: bool = False  # on a CPU, a whole pass is one call of our kernels
    compiled: bool = False  # each layer goes through torch.compile, unless the pass is recorded
    graphs: bool = False  # on a GPU, a whole round is one CUDA graph


def choose_tuning(
    settings: TargetConfig, kernel: str, model: nn.Module, device: torch.device, run: Callable[[], object]
) -> Tuning:
    """What the `target` settings ask for, as far as it suits the model. `run` makes one pass."""
    weights = list(model.parameters())
    are_plain = all(type(weight) is nn.Parameter and weight.device == device for weight in weights)
    on_one_gpu = are_plain and device.type == "cuda"
    fp32_on_cpu = are_plain and device.type == "cpu" and all(weight.dtype == torch.float32 for weight in weights)
    packed = settings.pack and (on_one_gpu or (fp32_on_cpu and cpu.SUPPORTED))

    is_static = on_one_gpu and _is_static(run)
    if settings.graphs and not is_static:
        raise UserError("target.graphs=true needs a model on one GPU whose pass never waits for its own results")

    recorded = packed and kernel == "native" and settings.compile is not False
    quantized = settings.quantize is not None
    if quantized and not recorded:
        raise UserError(
            "target.quantize=int8 needs the CPU kernels: x86 Linux with AVX2, target.device=cpu, and the defaults of "
            "target.dtype, kernel, pack, compile and device_map"
        )
    compiled = bool(settings.compile)
    if compiled and not recorded and not _has_compiler():
        raise UserError("target.compile=true needs Python's headers and a C++ compiler: g++, or CXX")
    if settings.compile is None and is_static:
        # A stack of matrices is a set of experts, whose routing does not fit in one compiled graph.
        has_experts = any(weight.dim() > 2 for weight in weights)
        compiled = can_compile(device) and not has_experts
    return Tuning(kernel, packed, quantized, recorded, compiled, graphs=is_static and settings.graphs is not False)


def can_compile(device: torch.device) -> bool:
    """Whether `torch.compile` has what it needs for this GPU."""
    return cuda.has_triton(device) and _has_compiler()


def _is_static(run: Callable[[], object]) -> bool:
    with attempt("The target", "CUDA graphs"):
        from eagle.backends.cuda.host_reads import reads_on_host

        return not reads_on_host(run)
    return False


def _has_compiler() -> bool:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return has_headers and shutil.which(os.environ.get("CXX", "g++")) is not None
