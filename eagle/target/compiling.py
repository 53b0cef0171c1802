"""`torch.compile` on each layer, which fuses the arithmetic between its matrix products.

Attention and packed products stay outside the compiled code, as operators that it calls blindly. One graph
then serves every layer, batch size, tree and cache, and nothing recompiles while decoding.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from eagle.attention import Attend

_library = torch.library.Library("drafthead", "DEF")
_library.define("linear(Tensor x, Tensor handle, int width) -> Tensor")
_library.define("attend(Tensor query, Tensor key, Tensor value, Tensor handle) -> Tensor")
_library.impl("linear", lambda x, handle, width: handle.function(x).contiguous(), "CompositeExplicitAutograd")
_library.impl("attend", lambda q, k, v, handle: handle.function(q, k, v), "CompositeExplicitAutograd")
torch.library.register_fake("drafthead::linear", lambda x, handle, width: x.new_empty(*x.shape[:-1], width))
torch.library.register_fake("drafthead::attend", lambda q, k, v, handle: q.new_empty(q.shape))


def _make_handle(function: Callable[..., Tensor]) -> Tensor:
    """An empty tensor that carries a function into a graph, whose inputs can only be tensors."""
    handle = torch.empty(0)
    vars(handle)["function"] = function
    return handle


class OpaqueAttention:
    """An `Attend` that compiled code can call."""

    def __init__(self, attend: Attend) -> None:
        self.attend, self.handle = attend, _make_handle(attend)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.drafthead.attend(query, key, value, self.handle)
        return self.attend(query, key, value)


def _opaque_linear(handle: Tensor, width: int, x: Tensor) -> Tensor:
    return torch.ops.drafthead.linear(x, handle, width)


def has_compiler() -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return headers and shutil.which(os.environ.get("CXX", "g++")) is not None


def _call(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _can_change(guard: Any) -> bool:
    """Checking code and module structure on every call costs a tenth of a pass, and a tuned model is frozen.

    Guards on values stay, since they tell apart layers of one class, such as those with and without rotary.
    """
    if guard.guard_type == "TENSOR_MATCH":
        return "args" in guard.name
    return guard.guard_type == "SHAPE_ENV" or (not guard.is_global and isinstance(guard.value, int | float | str))


@torch.inference_mode()
def compile_modules(modules: Iterable[nn.Module], run: Callable[[int], object]) -> None:
    """Compile each module's `forward` in place. `run(size)` makes a pass over that many tokens."""
    # torch keeps graphs per code object and stops at eight, so each model gets a code object of its own.
    call = FunctionType(_call.__code__.replace(), globals())
    options: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False, "cpp.threads": 1}
    options["guard_filter_fn"] = lambda guards: [_can_change(guard) for guard in guards]
    compiled = torch.compile(call, fullgraph=True, options=options)
    for module in modules:
        for packed in module.modules():
            if hasattr(packed, "panels"):
                packed.forward = partial(_opaque_linear, _make_handle(packed.forward), cast(int, packed.out_features))
        module.forward = partial(compiled, module.forward)
    run(1)  # one token is a graph of its own; the second size makes the general one
    run(7)
