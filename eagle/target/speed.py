"""Which speed passes suit a target on this machine. Its head gets the same ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from eagle import native
from eagle.attention import LayerSpec, describe_kernel
from eagle.target.compiling import has_compiler

if TYPE_CHECKING:
    from eagle.target.model import Target


@dataclass(frozen=True)
class Speed:
    packed: bool = False  # linear layers are fused, and on a CPU packed
    recorded: bool = False  # on a CPU, a whole pass is one call of our kernels
    compiled: bool = False  # each layer goes through torch.compile
    graphs: bool = False  # on a GPU, a whole round is one CUDA graph

    @classmethod
    def choose(cls, target: "Target", run: Callable[[], object]) -> "Speed":
        """From `target.pack`, `compile` and `graphs`. `run` makes a pass."""
        settings, weights = target.settings, list(target.model.parameters())
        on_one_gpu = all(type(w) is nn.Parameter and w.is_cuda and w.device == target.device for w in weights)
        packed = settings.pack and (on_one_gpu or native.supports(weights))
        static = on_one_gpu and not reads_on_host(run)
        if settings.graphs and not static:
            raise ValueError("target.graphs=true needs a model on one GPU whose pass never waits for its own results")
        recorded = packed and settings.compile is not False and describe_kernel(target.kernel, target.specs) == "native"
        compiled = not recorded and bool(settings.compile)
        if compiled and not has_compiler():
            raise ValueError("target.compile=true needs Python's headers and a C++ compiler: g++, or CXX")
        if settings.compile is None and static:
            # A stack of matrices is a set of experts, whose routing does not fit in one compiled graph.
            compiled = has_compiler() and find_spec("triton") is not None and all(w.dim() < 3 for w in weights)
        return cls(packed, recorded, compiled, static and settings.graphs is not False)

    def describe(self) -> list[str]:
        names = {"recorded passes": self.recorded, "compiled layers": self.compiled, "CUDA graphs": self.graphs}
        return [name for name, used in names.items() if used]

    def replayed(
        self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], specs: Sequence[LayerSpec] = ()
    ) -> Callable[..., Sequence[Tensor]]:
        """`function(attend, *inputs)` itself, or its recording on `examples` of one token."""
        if not self.recorded:
            return function
        from eagle.native.program import Program

        return Program(function, examples, specs)


class _HostReads(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # under inference mode, composite operations arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, tags = func(*args, **kwargs), set(func.tags)
        if func.overloadpacket == torch.ops.aten.index and all(i is None or i.dtype != torch.bool for i in args[1]):
            tags.clear()  # only a mask makes the size of its result depend on values
        copied_back = isinstance(result, Tensor) and result.is_cpu and any(getattr(a, "is_cuda", False) for a in args)
        self.found |= copied_back or bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
        return result


def reads_on_host(run: Callable[[], object]) -> bool:
    """Whether Python waits for a computed value, which a CUDA graph cannot replay."""
    with _HostReads() as watcher:
        run()
    return watcher.found
