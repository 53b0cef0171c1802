"""The fast paths of a training step. Each is checked once in a process, and torch's plain one runs if it fails."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from eagle.attention import Attention, LayerSpec, UnrollAttention
from eagle.backends import cpu, flash
from eagle.backends.fallback import TOLERANCE, attempt, check_close
from eagle.backends.flash_unroll import FlashUnroll

_is_compiled = ContextVar("is_compiled", default=False)  # within a `CompiledUnroll`


def has_native_bfloat16(device: torch.device) -> bool:
    """Where a CPU only emulates bf16, it is a hundred times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with attempt("Training", "bf16 products"):
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False


def unroll_attention(specs: Sequence[LayerSpec], bounds: list[int]) -> Attention:
    """The attention of each layer for one unroll, over sequences that start and end at `bounds`."""
    layers = []
    for spec in specs:
        # A CPU's kernel works in fp32. On a GPU, autocast decides the dtype that attention is given.
        on_gpu = spec.device.type == "cuda"
        dtype = torch.get_autocast_dtype("cuda") if on_gpu and torch.is_autocast_enabled("cuda") else spec.dtype
        has_kernel = flash.runs_on_gpu(spec.device, dtype) if on_gpu else True
        is_plain = not spec.window and not spec.softcap and spec.sinks is None
        kernel = None
        if has_kernel and is_plain and _flash_unroll_works(spec.device, dtype if on_gpu else torch.float32):
            kernel = FlashUnroll(bounds, spec.scale, spec.device, _is_compiled.get())
        layers.append(UnrollAttention(spec, bounds, kernel))
    # Attention has more keys at each step, so inside the compiled code it would make that compile again for each.
    return [torch.compiler.disable(layer.__call__) for layer in layers] if _is_compiled.get() else layers


class CompiledUnroll(nn.Module):
    """Calls `head.unroll`, with the head's `forward` compiled. Outside that call the head stays as it is."""

    def __init__(self, head: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.head = head
        self.dtype = dtype
        self._forward = torch.compile(head.forward, dynamic=True)

    def run(self, *arguments: Any) -> Tensor:
        """The matrices are cast to `dtype` once, which compiled code would do again at each step."""
        linears = ((name, layer) for name, layer in self.named_modules() if type(layer) is nn.Linear)
        matrices = {
            f"{name}.weight": layer.weight.to(self.dtype) for name, layer in linears if layer.weight.requires_grad
        }
        return torch.func.functional_call(self, matrices, arguments)

    def forward(self, *arguments: Any) -> Tensor:
        previous = _is_compiled.set(True)
        vars(self.head)["forward"] = self._forward
        try:
            return self.head.unroll(*arguments)
        finally:
            del vars(self.head)["forward"]
            _is_compiled.reset(previous)


@cache
def _flash_unroll_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether its outputs and gradients over two steps equal the dense ones."""
    spec = LayerSpec(kv_heads=1, head_dim=16, scale=0.25, dtype=dtype, device=device)
    bounds = [0, 3, 8]
    with (
        attempt("Training", "flash attention"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        values = torch.randn(2, 1, 8, 4, 16, generator=torch.Generator().manual_seed(0))
        steps = values.to(device, dtype).requires_grad_()
        results = []
        for kernel in (FlashUnroll(bounds, spec.scale, device), None):
            attend = UnrollAttention(spec, bounds, kernel)
            outputs = torch.cat([attend(*step.split([2, 1, 1], 2)) for step in steps])
            (gradient,) = torch.autograd.grad(outputs.square().sum(), steps)
            results.append((outputs, gradient))
        for found, expected in zip(*results, strict=True):
            check_close(found, expected, TOLERANCE[dtype])
        return True
    return False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients. In fp32 it goes through oneDNN, which on AMD CPUs is twice as fast as MKL."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and _onednn_works():
        return _onednn_linear(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def speed_up_linear_layers(module: nn.Module) -> None:
    """Send the layers without a bias, which are nearly all of a head's, through `linear`, forward and backward."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.bias is None:
            vars(layer)["forward"] = partial(_forward, layer)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_works() -> bool:
    if not cpu.SUPPORTED:
        return False
    with attempt("Training", "oneDNN's products"), torch.autocast("cpu", enabled=False):
        x, weight = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        check_close(_onednn_linear(x, weight, None), x @ weight.T, TOLERANCE[torch.float32])
        return True
    return False


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return _Linear.apply(x, layer.weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = linear(grad.flatten(0, -2).T, x.flatten(0, -2).contiguous().T)
        return grad_x, grad_weight
