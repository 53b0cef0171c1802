"""Compiles the Triton kernels of a round at Llama-3.1-8B's shape for a GPU that need not be there.

python -m tests.attention.triton_compiling 90 prints each kernel's registers, spilled bytes and shared memory.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from eagle.attention import AttentionMetadata, CacheSpans, KVCache, LayerSpec, Span
from eagle.backends.cuda import attention, linear, logits


def launch_all():
    device = torch.device("cpu")
    spec = LayerSpec(8, 128, 128**-0.5, torch.bfloat16, device)
    cache, spans = KVCache([spec], 2048), CacheSpans.of([Span(0, 1000, 2048)], device)
    passes = [AttentionMetadata.causal(spans, [count]) for count in (1, 7)]
    for nodes in (8, 32):
        passes.append(AttentionMetadata.masked(spans, torch.ones(1, nodes, nodes).bool(), torch.ones(1, nodes).long()))
    for metadata in passes:
        inputs = (torch.empty(1, metadata.counts[0], heads, 128, dtype=spec.dtype) for heads in (32, 8, 8))
        attention.TritonAttention(cache, 0, metadata, attention.attend)(*inputs)
    linear.Int8Linear(torch.ones(4096, 4096).bfloat16(), None)(torch.ones(8, 4096).bfloat16())
    logits._likeliest(torch.empty(8, 32000), 8)
    logits.nucleus_floor(torch.empty(32, 128256), torch.zeros(()), torch.zeros(()))


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    attention._programs = lambda _: 264
    kernels = {}
    run = triton.JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    launch_all()
    with tempfile.TemporaryDirectory() as folder:
        for kernel in kernels.values():
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            registers, spilled = (re.search(rf"{what}:(\d+)", report)[1] for what in ("REG", "STACK"))
            print(kernel.name, registers, spilled, kernel.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
