"""The Triton kernels against their definitions, on a GPU or with TRITON_INTERPRET=1 on a CPU.

The interpreter is chosen when Triton is imported, so test_triton.py runs this file in a process of its own.
"""

import random

import pytest
import torch

from eagle.attention import AttentionMetadata, CachedAttention, CacheSpans, KVCache, LayerSpec, Span
from eagle.attention.dense import dense
from eagle.backends.cuda import attention, linear, logits
from eagle.backends.sampling import DEFINITIONS

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3} | ({torch.bfloat16: 3e-2} if ON_GPU else {})


def random_pass(rng):
    """A causal pass or a masked one, over sequences that lie in any order."""
    batch_size = rng.randint(1, 3)
    places = zip(rng.sample(range(4), batch_size), rng.choices([0, 1, 63, 64, 130, 300], k=3), strict=False)
    spans = CacheSpans.of([Span(512 * place, length, 512) for place, length in places], DEVICE)
    if rng.random() < 0.4:
        return AttentionMetadata.causal(spans, rng.choices([1, 1, 5, 70, 200], k=batch_size))
    size = rng.choice([2, 9, 33, 70])
    mask = torch.eye(size, dtype=torch.bool).repeat(batch_size, 1, 1)
    for own in mask:
        for node in range(1, size):
            own[node] |= own[rng.randrange(max(0, node - 4), node)]
    depths = mask.sum(-1) - 1
    if rng.random() < 0.2:  # a bidirectional block
        mask[:] = True
    queries = rng.choice([size, rng.randint(1, size)])
    return AttentionMetadata.masked(spans.static(70), mask[:, -queries:].to(DEVICE), depths.to(DEVICE))


@pytest.mark.parametrize(
    ("group", "head_dim", "extra"),
    [
        (4, 128, {}),
        (3, 24, {"window": 7}),
        (1, 64, {"window": 100, "sinks": True}),
        (2, 256, {"softcap": 2.0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_attention_equals_the_dense_definition(dtype, group, head_dim, extra):
    rng = random.Random(head_dim + dtype.itemsize)
    torch.manual_seed(0)
    if "sinks" in extra:
        extra = extra | {"sinks": torch.randn(2 * group, device=DEVICE) * 3}
    spec = LayerSpec(2, head_dim, head_dim**-0.5, dtype, DEVICE, **extra)
    for _ in range(12 if ON_GPU else 5):
        metadata = random_pass(rng)
        own, reference = KVCache([spec], 2048), KVCache([spec], 2048)
        own.layers[0].fill_(torch.nan)  # no slot outside a sequence's own may be read
        for start, length in zip(metadata.spans.starts.tolist(), metadata.spans.lengths.tolist(), strict=True):
            written = slice(start, start + length + (0 if metadata.mask is None else metadata.block_size))
            own.layers[0][:, :, written] = reference.layers[0][:, :, written].normal_()
        inputs = [torch.randn(1, metadata.bounds[-1], n, head_dim).to(DEVICE, dtype) for n in (2 * group, 2, 2)]
        found = attention.TritonAttention(own, 0, metadata, attention.attend)(*inputs)
        expected = CachedAttention(reference, 0, metadata, dense)(*inputs)
        torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)
        assert torch.equal(own.layers[0].nan_to_num(), reference.layers[0])


def random_logits(rng):
    values = torch.randn(2, 2, rng.choice([1, 7, 100, 2049, 20000]), device=DEVICE) * rng.choice([0.1, 1, 4, 30])
    return values - values.amax(-1, keepdim=True)


def test_the_likeliest_tokens_are_torchs():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        values = random_logits(rng)
        count = rng.randint(1, min(values.shape[-1], 10))
        probabilities, tokens = logits._likeliest(values, count)
        assert torch.equal(values.gather(-1, tokens), values.topk(count).values)
        torch.testing.assert_close(probabilities, values.softmax(-1).gather(-1, tokens), atol=1e-7, rtol=2e-5)
    assert logits._likeliest(torch.full((1, 50), torch.nan, device=DEVICE), 3)[1].max() < 50


def test_the_nucleus_is_the_one_that_sorting_gives():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(20):
        values = random_logits(rng)
        values = values.round() if rng.random() < 0.3 else values  # with ties
        settings = [
            torch.tensor(rng.choice(options), device=DEVICE) for options in ([-torch.inf, -2], [0.01, 0.9, 1.0])
        ]
        expected = DEFINITIONS["nucleus_floor"](values.double(), *settings)
        assert torch.equal(values >= logits.nucleus_floor(values, *settings), values >= expected)


def test_an_8_bit_layer_multiplies_by_its_rounded_weights():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(8):
        inputs, outputs, tokens = rng.choice([8, 100, 256, 600]), rng.randint(1, 70), rng.choice([1, 8, 17, 70])
        weight, x, bias = (torch.randn(n, inputs).to(DEVICE, torch.float16) for n in (outputs, tokens, outputs))
        bias = rng.choice([None, bias[:, 0].contiguous()])
        layer = linear.Int8Linear(weight, bias)
        assert (layer.weight - weight).abs().max() <= 0.6 * weight.abs().max() / 127
        expected = x.double() @ layer.weight.double().T + (0 if bias is None else bias)
        assert (layer(x) - expected).norm() < 1e-3 * expected.norm()
