import random

import pytest
import torch

from eagle.attention import AttentionMetadata, CachedAttention, CacheSpans, KVCache, LayerSpec, Span, UnrollAttention
from eagle.backends import cpu
from eagle.backends.flash import PAGE_SLOTS
from eagle.backends.flash_unroll import FlashUnroll
from eagle.backends.kernels import KERNELS, choose_kernels, describe_kernel, kernel_for_layer
from tests.reference import one_query

CPU = torch.device("cpu")
RUNNABLE = [("cpu", torch.float32, name) for name in ("dense", "sdpa", "torch_flash", *["native"] * cpu.SUPPORTED)]
if torch.cuda.is_available():
    RUNNABLE += [("cuda", torch.bfloat16, name) for name in ("sdpa", "torch_flash", "flash_attn", "triton")]


@pytest.mark.parametrize("extra", [{}, {"window": 4}, {"softcap": 2.0}, {"sinks": torch.arange(4.0)}], ids=str)
@pytest.mark.parametrize(("device", "dtype", "kernel"), RUNNABLE)
def test_kernels_equal_attention_over_each_nodes_own_path(device, dtype, kernel, extra):
    if kernel == "flash_attn":
        pytest.importorskip("flash_attn")
    device, rng = torch.device(device, 0 if device == "cuda" else None), random.Random(0)
    extra = {key: value.to(device) if key == "sinks" else value for key, value in extra.items()}
    spec = LayerSpec(2, 16, 0.3, dtype, device, **extra)
    torch.manual_seed(0)
    run = KERNELS[kernel_for_layer(kernel, spec)]
    for _ in range(12):
        batch_size = rng.randint(1, 3)
        size = rng.choice([1, 2, 7, 19])
        lengths = [rng.choice([0, 1, 3, 10, 110, 200]) for _ in range(batch_size)]
        starts = [page * PAGE_SLOTS for page in rng.sample(range(4), batch_size)]
        cache = KVCache([spec], 4 * PAGE_SLOTS)
        prefixes = [torch.randn(2, length, 2, 16).to(device, dtype) for length in lengths]
        for start, prefix in zip(starts, prefixes, strict=True):
            cache.layers[0][:, :, start : start + prefix.shape[1]] = prefix.transpose(1, 2)
        paths = [[[0]] for _ in range(batch_size)]
        mask = torch.zeros(batch_size, size, size, dtype=torch.bool, device=device)
        for index in range(batch_size):
            for node in range(1, size):
                paths[index].append([*rng.choice(paths[index]), node])
            for node in range(size):
                mask[index, node, paths[index][node]] = True
        query, key, value = (torch.randn(batch_size, size, heads, 16).to(device, dtype) for heads in (4, 2, 2))

        spans = CacheSpans.of([Span(*place, PAGE_SLOTS) for place in zip(starts, lengths, strict=True)], device)
        metadata = AttentionMetadata.masked(spans, mask, mask.sum(-1) - 1)
        attend = CachedAttention(cache, 0, metadata, run)
        output = attend(*(part.flatten(0, 1)[None] for part in (query, key, value))).view(query.shape)

        for index in range(batch_size):
            for node, path in enumerate(paths[index]):
                seen = torch.cat([prefixes[index], torch.stack([key[index, path], value[index, path]])], 1)
                expected = one_query(query[index, node], *seen[:, -(spec.window or 999) :], spec)
                tolerance = 1e-5 if device == CPU else 3e-2
                torch.testing.assert_close(output[index, node].float(), expected, atol=tolerance, rtol=0)
                assert metadata.positions[index * size + node] == lengths[index] + len(path) - 1


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_flash_unroll_has_the_outputs_and_gradients_of_the_dense_one(device):
    torch.manual_seed(0)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 6e-2)
    spec, bounds = LayerSpec(2, 16, 0.25, dtype, torch.device(device)), [0, 1, 12, 19]
    steps = [
        [torch.randn(1, 19, heads, 16).to(device, dtype).requires_grad_() for heads in (4, 2, 2)] for _ in range(4)
    ]
    weights, results = torch.randn(4, 19, 4, 16, device=device), []
    for kernel in (None, FlashUnroll(bounds, spec.scale, spec.device)):
        attend = UnrollAttention(spec, bounds, kernel)
        outputs = torch.cat([attend(*step) for step in steps])
        results.append([outputs, *torch.autograd.grad((outputs * weights).sum(), [t for step in steps for t in step])])
    for expected, found in zip(*results, strict=True):
        assert expected.abs().max() > 0.01
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_kernel_that_cannot_run_is_refused_and_reports_name_those_that_do():
    with pytest.raises(ValueError, match="flash_attn cannot run on cpu"):
        choose_kernels("flash_attn", CPU, torch.float32)
    specs = [LayerSpec(2, 16, 1.0, torch.float32, CPU, window) for window in (None, 8)]
    assert describe_kernel("torch_flash", specs) == "sdpa+torch_flash"
