"""Attention kernels over a cache. All compute the same function.

Each takes query [B, S, heads, d] and the cache's keys and values [B, kv_heads, capacity, d], and returns
a contiguous [B, S, heads, d].
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle import native
from eagle.attention import flash
from eagle.attention.layout import LayerSpec, Layout

Kernel = Callable[[Tensor, Tensor, Tensor, Layout, LayerSpec], Tensor]


def dense_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: LayerSpec
) -> tuple[Tensor, Tensor]:
    """The definition, in fp32, under mask [B, S, keys]: output [B, S, heads, d], log-sum-exp [B, S, heads]."""
    grouped = query.float().unflatten(2, (spec.kv_heads, -1))
    scores = torch.einsum("bskgd,bktd->bskgt", grouped, keys.float()) * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores.masked_fill(~mask[:, :, None, None], -torch.inf)
    total = scores.logsumexp(-1)
    if spec.sinks is not None:
        total = total.logaddexp(spec.sinks.float().view(spec.kv_heads, -1))
    output = torch.einsum("bskgt,bktd->bskgd", (scores - total[..., None]).exp(), values.float())
    return output.flatten(2, 3), total.flatten(2)


def dense(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> Tensor:
    """The reference that the other kernels are tested against."""
    span = layout.span(spec.window)
    output, _ = dense_attention(query, keys[:, :, span], values[:, :, span], layout.mask(spec.window), spec)
    return output.to(query.dtype).contiguous()


def sdpa(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> Tensor:
    """One masked call over the live slots. On a CPU this is torch's flash kernel, which takes a mask."""
    rows, size, heads, width = query.shape
    span, group = layout.span(spec.window), heads // spec.kv_heads
    # Query heads that share a key head become extra queries, so each key is read once.
    folded = query.view(rows, size, spec.kv_heads, -1).transpose(1, 2).reshape(rows, spec.kv_heads, -1, width)
    bias = layout.bias(spec.window, group, query.dtype)
    output = F.scaled_dot_product_attention(folded, keys[:, :, span], values[:, :, span], bias, scale=spec.scale)
    return output.reshape(rows, spec.kv_heads, size, -1).transpose(1, 2).contiguous().view(query.shape)


def split(
    prefix_kernel: flash.PrefixKernel,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    spec: LayerSpec,
) -> Tensor:
    """Flash kernels take no tree mask, so the prefix goes through one and the small block is done densely."""
    if layout.visible.shape[-1] == 1 and spec.sinks is None:  # a lone token is just the end of its prefix
        longer = layout.once(
            ("longer",), lambda: Layout(layout.lengths + 1, layout.visible, layout.shortest + 1, layout.longest + 1)
        )
        return prefix_kernel(query, keys, values, longer, spec)[0].contiguous()
    block = layout.block[:, None, :, None].expand(-1, spec.kv_heads, -1, spec.head_dim)
    output, total = dense_attention(query, keys.gather(2, block), values.gather(2, block), layout.visible, spec)
    if layout.longest:  # with no keys at all the CPU kernel kills the process
        prefix, prefix_total = prefix_kernel(query, keys, values, layout, spec)
        # The kernels disagree on the log-sum-exp of an empty row: +inf in one, very negative in another.
        empty = layout.once(("empty",), lambda: layout.lengths[:, None, None] == 0)
        share = torch.sigmoid(prefix_total - total).masked_fill(empty, 0)
        output = output.lerp(prefix.float(), share[..., None])
    return output.to(query.dtype).contiguous()


def on_numba(query: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: LayerSpec) -> Tensor:
    """Our own flash kernel for CPUs, which takes the tree mask and each row's length."""
    from eagle.native.layers import attend

    return attend(query, keys, values, layout, spec)


KERNELS: dict[str, Kernel] = {
    "native": on_numba,
    "dense": dense,
    "sdpa": sdpa,
    "torch_flash": partial(split, flash.torch_prefix),
    "flash_attn": partial(split, flash.flash_attn_prefix),
}


def kernel_for_layer(kernel: str, spec: LayerSpec) -> str:
    """The kernel that a layer runs on: the chosen one, unless the layer needs what that one lacks."""
    if kernel == "native":
        if spec.device.type == "cpu" and spec.head_dim in native.HEAD_DIMS:
            return kernel
        kernel = "sdpa"
    if spec.softcap and kernel != "flash_attn":
        return "dense"
    if spec.window is not None and kernel != "dense":
        kernel = "sdpa"  # where a window starts depends on a node's depth, which a flash kernel cannot see
    return "dense" if kernel == "sdpa" and (spec.softcap or spec.sinks is not None) else kernel


def describe_kernel(kernel: str, specs: Sequence[LayerSpec]) -> str:
    """The names of the kernels that really run, for reports."""
    return "+".join(sorted({kernel_for_layer(kernel, spec) for spec in specs}))


def choose_kernel(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto" to the fastest kernel for the device, or check that the named one can run."""
    gpu_flash = flash.runs_on_gpu(device, dtype)
    available = {
        "flash_attn": gpu_flash and find_spec("flash_attn") is not None,
        "native": native.AVAILABLE and device.type == "cpu" and dtype == torch.float32,
        "torch_flash": gpu_flash or device.type == "cpu",
        "sdpa": True,
        "dense": True,
    }
    usable = [kernel for kernel, runs in available.items() if runs]
    if name == "auto":
        return usable[0] if gpu_flash or available["native"] else "sdpa"
    if name not in usable:
        raise ValueError(f"target.kernel={name} cannot run on {device} in {dtype}; choose from {usable}")
    return name
