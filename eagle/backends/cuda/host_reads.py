"""Finds out whether a pass waits for its own results, which a CUDA graph cannot replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def reads_on_host(run: Callable[[], object]) -> bool:
    """Whether Python reads a computed value during `run`."""
    with _HostReadWatcher() as watcher:
        run()
    return watcher.found


class _HostReadWatcher(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # under inference mode, composite operations arrive whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result

        result = func(*args, **kwargs)
        depends_on_values = not DEPENDS_ON_VALUES.isdisjoint(func.tags)
        if func.overloadpacket == torch.ops.aten.index:  # only a mask makes the size of its result depend on values
            depends_on_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        from_gpu = any(getattr(argument, "is_cuda", False) for argument in args)
        copied_to_host = from_gpu and isinstance(result, Tensor) and result.is_cpu
        self.found |= depends_on_values or copied_to_host
        return result
