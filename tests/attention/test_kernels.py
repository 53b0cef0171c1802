import random

import pytest
import torch

from eagle import native
from eagle.attention import CachedAttention, KVCache, LayerSpec, UnrollAttention, causal, choose_kernel, describe_kernel

CPU = torch.device("cpu")
RUNNABLE = [("cpu", torch.float32, name) for name in ("dense", "sdpa", "torch_flash", *["native"] * native.AVAILABLE)]
if torch.cuda.is_available():
    RUNNABLE += [("cuda", torch.bfloat16, name) for name in ("sdpa", "torch_flash", "flash_attn")]


def one_query(query, keys, values, spec):
    """query [heads, d] over keys [n, kv_heads, d], head by head in float64."""
    group, outputs = len(query) // spec.kv_heads, []
    for index, vector in enumerate(query.double()):
        scores = keys[:, index // group].double() @ vector * spec.scale
        scores = (scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores
        total = scores.exp().sum() + (0 if spec.sinks is None else spec.sinks[index].exp())
        outputs.append(scores.exp() / total @ values[:, index // group].double())
    return torch.stack(outputs).float()


@pytest.mark.parametrize("extra", [{}, {"window": 4}, {"softcap": 2.0}, {"sinks": torch.arange(4.0)}], ids=str)
@pytest.mark.parametrize(("device", "dtype", "kernel"), RUNNABLE)
def test_kernels_equal_attention_over_each_nodes_own_path(device, dtype, kernel, extra):
    if kernel == "flash_attn":
        pytest.importorskip("flash_attn")
    device, rng = torch.device(device, 0 if device == "cuda" else None), random.Random(0)
    extra = {key: value.to(device) if key == "sinks" else value for key, value in extra.items()}
    spec = LayerSpec(2, 16, 0.3, dtype, device, **extra)
    torch.manual_seed(0)
    for _ in range(12):
        rows, size = rng.randint(1, 3), rng.choice([1, 2, 7, 19])
        lengths = [rng.choice([0, 1, 3, 10, 110]) for _ in range(rows)]
        cache, prefixes = KVCache([spec]), []
        cache.reserve(rows, 4)  # too small on purpose: it must grow without losing anything
        for row, length in enumerate(lengths):
            prefixes.append(torch.randn(2, length, 2, 16).to(device, dtype))
            if length:
                queries = torch.zeros(1, length, 4, 16, device=device, dtype=dtype)
                CachedAttention(cache, kernel, causal(1, length, device), cache.slots(row, 1))(
                    queries, *prefixes[-1][:, None]
                )
                cache.advance(row, [length])
        paths = [[[0]] for _ in range(rows)]
        visible = torch.zeros(rows, size, size, dtype=torch.bool, device=device)
        for row in range(rows):
            for node in range(1, size):
                paths[row].append([*rng.choice(paths[row]), node])
            for node in range(size):
                visible[row, node, paths[row][node]] = True
        query, key, value = (torch.randn(rows, size, heads, 16).to(device, dtype) for heads in (4, 2, 2))

        attention = CachedAttention(cache, kernel, visible)
        output = attention(*(part.flatten(0, 1)[None] for part in (query, key, value))).view(query.shape)

        for row in range(rows):
            for node, path in enumerate(paths[row]):
                seen = torch.cat([prefixes[row], torch.stack([key[row, path], value[row, path]])], 1)
                expected = one_query(query[row, node], *seen[:, -(spec.window or 999) :], spec)
                torch.testing.assert_close(
                    output[row, node].float(), expected, atol=1e-5 if device == CPU else 3e-2, rtol=0
                )
                assert attention.positions[row, node] == lengths[row] + len(path) - 1


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_flash_unroll_has_the_outputs_and_gradients_of_the_dense_one(device):
    torch.manual_seed(0)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 6e-2)
    spec, bounds = LayerSpec(2, 16, 0.25, dtype, torch.device(device)), [0, 1, 12, 19]
    steps = [
        [torch.randn(1, 19, heads, 16).to(device, dtype).requires_grad_() for heads in (4, 2, 2)] for _ in range(4)
    ]
    weights, results = torch.randn(4, 19, 4, 16, device=device), []
    for dense in (True, False):
        attend = UnrollAttention([spec], bounds, dense)
        outputs = torch.cat([attend(*step) for step in steps])
        results.append([outputs, *torch.autograd.grad((outputs * weights).sum(), [t for step in steps for t in step])])
    for expected, found in zip(*results, strict=True):
        assert expected.abs().max() > 0.01
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_kernel_that_cannot_run_is_refused_and_reports_name_those_that_do():
    with pytest.raises(ValueError, match="flash_attn cannot run on cpu"):
        choose_kernel("flash_attn", CPU, torch.float32)
    specs = [LayerSpec(2, 16, 1.0, torch.float32, CPU, window) for window in (None, 8)]
    assert describe_kernel("torch_flash", specs) == "sdpa+torch_flash"
