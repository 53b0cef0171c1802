"""The attention kernels by name: which can run where, a check of each against the dense one, and a race."""

import logging
import time
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from eagle.attention import AttentionMetadata, CachedAttention, CacheSpans, Kernel, KVCache, LayerSpec, Span
from eagle.attention.dense import dense, sdpa
from eagle.backends import cpu, cuda, flash
from eagle.backends.cuda.graphs import CudaGraphs
from eagle.backends.fallback import TOLERANCE, attempt, check_close
from eagle.errors import UserError

log = logging.getLogger(__name__)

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


def choose_kernels(name: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The kernels that "auto" chooses among on this device, or the named one if it can run there."""
    gpu_flash = flash.runs_on_gpu(device, dtype)
    runs_here = {
        "triton": cuda.has_triton(device),
        "flash_attn": gpu_flash and find_spec("flash_attn_2_cuda") is not None,  # version 4 has another interface
        "native": cpu.SUPPORTED and device.type == "cpu" and dtype == torch.float32,
        "torch_flash": gpu_flash or device.type == "cpu",
        "sdpa": True,
        "dense": True,
    }
    usable = [kernel for kernel, runs in runs_here.items() if runs]
    if name == "auto" and gpu_flash:
        return usable[:-1]
    if name == "auto":
        return ["native" if runs_here["native"] else EAGER_KERNEL]
    if name not in usable:
        raise UserError(f"target.kernel={name} cannot run on {device} in {dtype}; choose from {usable}")
    return [name]


def fastest_kernel(names: Sequence[str], specs: Sequence[LayerSpec]) -> str:
    """The fastest of the kernels that pass their check, for a tree of 32 nodes after 1,000 tokens."""
    if len(names) == 1:
        return names[0]
    seconds = {}
    for name in names:
        with attempt("The target", f"the attention kernel {name}"):
            check_kernel(name, specs)
            seconds[name] = _time_kernel(name, specs)
    fastest = min(seconds, key=seconds.__getitem__, default=EAGER_KERNEL)
    times = ", ".join(f"{name} {1000 * own:.2f} ms" for name, own in seconds.items())
    log.info("Attention runs on the kernel %s; a round's takes %s", fastest, times)
    return fastest


@torch.inference_mode()
def _time_kernel(name: str, specs: Sequence[LayerSpec]) -> float:
    """In a CUDA graph, as rounds run, over the layers on the first device."""
    device = specs[0].device
    specs = [spec for spec in specs if spec.device == device]
    cache = KVCache(specs, 5 * flash.PAGE_SLOTS)
    spans = CacheSpans.of([Span(0, 1000, cache.slots)], device).static(scratch=32)
    mask = torch.ones(1, 32, 32, dtype=torch.bool, device=device).tril()
    inputs = [_example_inputs(spec, 32, group=4) for spec in specs]

    def run(_: object) -> None:
        metadata = AttentionMetadata.masked(spans, mask, mask.sum(-1) - 1)
        for layer, own_inputs in enumerate(inputs):
            cached_attention(name, cache, layer, metadata)(*own_inputs)

    graphs = CudaGraphs(device)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        graphs.run(name, run, ())
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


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
    for spec in kinds.values():
        page = flash.PAGE_SLOTS
        cache = KVCache([spec], 2 * page)
        cached = torch.randn(cache.layers[0].shape, generator=torch.Generator().manual_seed(1))
        inputs = _example_inputs(spec, 6, group=2)
        spans = CacheSpans.of([Span(page, 5, page), Span(0, 70, page)], spec.device)
        siblings = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]] * 2, dtype=torch.bool, device=spec.device)
        tree = AttentionMetadata.masked(spans, siblings, siblings.sum(-1) - 1)
        for metadata in (tree, AttentionMetadata.causal(spans, [4, 2])):
            cache.layers[0].copy_(cached)
            found = cached_attention(name, cache, 0, metadata)(*inputs)
            check_close(found, cached_attention("dense", cache, 0, metadata)(*inputs), TOLERANCE[spec.dtype])


def _example_inputs(spec: LayerSpec, tokens: int, group: int) -> list[Tensor]:
    """A query, a key and a value. Without sinks to tell, there are `group` queries to each key head."""
    heads = group * spec.kv_heads if spec.sinks is None else len(spec.sinks)
    generator = torch.Generator().manual_seed(0)
    shapes = ((1, tokens, count, spec.head_dim) for count in (heads, spec.kv_heads, spec.kv_heads))
    return [torch.randn(shape, generator=generator).to(spec.device, spec.dtype) for shape in shapes]
