"""`torch.compile` on each layer, which fuses the arithmetic between its matrix products.

Attention and packed products stay outside the compiled code, as operators that it calls blindly. One graph then serves
every layer, batch size, tree and cache, and nothing recompiles while decoding.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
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


class OpaqueAttend:
    """An `Attend` that compiled code can call."""

    def __init__(self, attend: Attend) -> None:
        self.handle = _make_handle(attend)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return torch.ops.drafthead.attend(query, key, value, self.handle)


def compile_modules(modules: Iterable[nn.Module], undo: ExitStack) -> None:
    """Replace each module's `forward` with a compiled one. `undo` gets what puts them back."""
    # torch keeps graphs for each code object and stops at eight, so each model gets a code object of its own.
    call = FunctionType(_call.__code__.replace(), globals())
    options: dict[str, Any] = {
        "size_asserts": False,
        "alignment_asserts": False,
        "cpp.threads": 1,
        "guard_filter_fn": lambda guards: [_can_change(guard) for guard in guards],
    }
    compiled = torch.compile(call, fullgraph=True, options=options)

    def replace_forward(module: nn.Module, forward: Callable) -> None:
        undo.callback(setattr, module, "forward", module.forward)
        module.forward = forward

    for module in modules:
        for layer in module.modules():
            if hasattr(layer, "bits") and "forward" not in vars(layer):  # a packed layer, which parts may share
                width = cast(int, layer.out_features)
                replace_forward(layer, partial(_opaque_linear, _make_handle(layer.forward), width))
        replace_forward(module, partial(compiled, module.forward))


def _make_handle(function: Callable[..., Tensor]) -> Tensor:
    """An empty tensor that carries a function into a graph, whose inputs can only be tensors."""
    handle = torch.empty(0)
    vars(handle)["function"] = function
    return handle


def _opaque_linear(handle: Tensor, width: int, x: Tensor) -> Tensor:
    return torch.ops.drafthead.linear(x, handle, width)


def _call(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _can_change(guard: Any) -> bool:
    """Whether to keep a guard. Checking code and module structure on every call costs a tenth of a pass.

    A prepared model is frozen, so those guards can go. Guards on values stay, since they tell apart layers of one
    class, such as those with and without rotary embeddings.
    """
    if guard.guard_type == "TENSOR_MATCH":
        return "args" in guard.name
    if guard.guard_type == "SHAPE_ENV":
        return True
    return not guard.is_global and isinstance(guard.value, int | float | str)
