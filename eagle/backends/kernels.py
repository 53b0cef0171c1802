"""The attention kernels by name: which can run where, and a check of each against the dense definition."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CachedAttention, CacheSpans, Kernel, KVCache, LayerSpec, Span
from eagle.attention.dense import dense, sdpa
from eagle.backends import cpu, cuda, flash
from eagle.backends.fallback import TOLERANCE, check_close
from eagle.errors import UserError

EAGER_KERNEL = "sdpa"


def _native(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """Our own flash kernel for CPUs. Importing it compiles it, so that waits until it is used."""
    from eagle.backends.cpu.modules import attend

    return attend(query, keys, values, metadata, spec)


def _triton(query: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, spec: LayerSpec) -> Tensor:
    """Our own flash kernel for GPUs."""
    from eagle.backends.cuda.attention import attend

    return attend(query, keys, values, metadata, spec)


KERNELS: dict[str, Kernel] = {
    "native": _native,
    "triton": _triton,
    "dense": dense,
    "sdpa": sdpa,
    "torch_flash": flash.torch_flash,
    "flash_attn": flash.flash_attn,
}


def choose_kernel(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto" to the fastest kernel for the device, or check that the named one can run there."""
    gpu_flash = flash.runs_on_gpu(device, dtype)
    runs_here = {
        "triton": cuda.has_triton(device),
        "flash_attn": gpu_flash and find_spec("flash_attn") is not None,
        "native": cpu.SUPPORTED and device.type == "cpu" and dtype == torch.float32,
        "torch_flash": gpu_flash or device.type == "cpu",
        "sdpa": True,
        "dense": True,
    }
    usable = [kernel for kernel, runs in runs_here.items() if runs]
    if name == "auto":
        return usable[0] if gpu_flash or runs_here["native"] else EAGER_KERNEL
    if name not in usable:
        raise UserError(f"target.kernel={name} cannot run on {device} in {dtype}; choose from {usable}")
    return name


def kernel_for_layer(name: str, spec: LayerSpec) -> str:
    """The kernel that a layer runs on: the chosen one, unless the layer needs something that it lacks."""
    if name == "native" and spec.device.type == "cpu" and spec.head_dim in cpu.HEAD_DIMS:
        return name
    if (
        (name == "triton" and spec.device.type == "cuda")
        or name == "dense"
        or (name == "flash_attn" and spec.window is None)
    ):
        return name
    # A window starts where a node's depth says, which a flash kernel over the prefix cannot see.
    if name == "torch_flash" and spec.window is None and not spec.softcap:
        return name
    return "dense" if spec.softcap or spec.sinks is not None else "sdpa"


def cached_attention(name: str, cache: KVCache, layer: int, metadata: AttentionMetadata) -> CachedAttention:
    """One layer's attention for one pass, with the kernel `name` if the layer can have it."""
    name = kernel_for_layer(name, cache.specs[layer])
    if name != "triton":
        return CachedAttention(cache, layer, metadata, KERNELS[name])
    from eagle.backends.cuda.attention import TritonAttention

    return TritonAttention(cache, layer, metadata, KERNELS[name])


def describe_kernel(name: str, specs: Sequence[LayerSpec]) -> str:
    """The names of the kernels that really run, for reports."""
    return "+".join(sorted({kernel_for_layer(name, spec) for spec in specs}))


def check_kernel(name: str, specs: Sequence[LayerSpec]) -> None:
    """Raise unless the kernel equals the dense one, on a tree pass and a ragged causal pass, for each kind of layer."""
    kinds = {(s.kv_heads, s.head_dim, s.device, s.window, s.softcap, s.sinks is None): s for s in specs}
    generator = torch.Generator().manual_seed(0)
    for spec in kinds.values():
        heads = 2 * spec.kv_heads if spec.sinks is None else len(spec.sinks)
        page = flash.PAGE_SLOTS
        cached = torch.randn(2, spec.kv_heads, 2 * page, spec.head_dim, generator=generator)
        keys, values = cached.to(spec.device, spec.dtype)
        query = torch.randn(6, heads, spec.head_dim, generator=generator).to(spec.device, spec.dtype)
        spans = CacheSpans.of([Span(page, 5, page), Span(0, 70, page)], spec.device)
        siblings = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]] * 2, dtype=torch.bool, device=spec.device)
        tree = AttentionMetadata.masked(spans, siblings, siblings.sum(-1) - 1)
        for metadata in (tree, AttentionMetadata.causal(spans, [4, 2])):
            found = KERNELS[kernel_for_layer(name, spec)](query, keys, values, metadata, spec)
            check_close(found, dense(query, keys, values, metadata, spec), TOLERANCE[spec.dtype])
