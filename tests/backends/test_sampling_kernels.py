"""The kernels that read logits, against their definitions, and those against transformers."""

import random

import pytest
import torch
from transformers import TopPLogitsWarper

from eagle.backends import cpu, sampling

pytestmark = pytest.mark.skipif(not cpu.SUPPORTED, reason="the kernels do not run on this machine")


def cases():
    """Logits [2, 3, n] whose best is 0, from nearly flat to nearly certain."""
    assert sampling._kernels(torch.device("cpu"))
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(40):
        logits = torch.randn(2, 3, rng.choice([1, 2, 7, 8, 17, 100, 5000])) * rng.choice([0.1, 1, 4, 30])
        yield rng, logits - logits.amax(-1, keepdim=True)


def test_the_best_tokens_are_torchs():
    for rng, logits in cases():
        count = rng.randint(1, min(logits.shape[-1], 80))
        probabilities, tokens = sampling.likeliest(logits, count)
        assert torch.equal(logits.gather(-1, tokens), logits.topk(count).values)
        torch.testing.assert_close(probabilities, logits.softmax(-1).gather(-1, tokens), atol=1e-7, rtol=1e-5)
        assert torch.equal(sampling.argmax(logits.round()), logits.round().argmax(-1))  # the first of a tie


@pytest.mark.parametrize("function", [sampling.nucleus_floor, sampling.nucleus_floor.__wrapped__])
def test_the_nucleus_is_transformers(function):
    for rng, logits in cases():
        top_p, floor = rng.choice([0.01, 0.5, 0.9, 0.99, 1.0]), torch.tensor(rng.choice([-torch.inf, -2.0]))
        filtered = logits.masked_fill(logits < floor, -torch.inf).flatten(0, 1).double()
        expected = TopPLogitsWarper(top_p)(None, filtered) if top_p < 1 else filtered
        kept = (logits >= function(logits, floor, torch.tensor(top_p))).flatten(0, 1)
        assert torch.equal(kept, expected.isfinite())


def test_tokens_that_tie_at_the_edge_of_the_nucleus_all_stay():
    logits = torch.tensor([[-1.0, 0.0, -1.0, -3.0, -1.0]])
    for function in (sampling.nucleus_floor, sampling.nucleus_floor.__wrapped__):
        assert function(logits, torch.tensor(-torch.inf), torch.tensor(0.55)).item() == -1


def test_scaling_is_its_definitions():
    for rng, logits in cases():
        temperature = torch.tensor([rng.choice([1e-30, 0.7]), 2.0])[:, None, None]
        expected = sampling.scale.__wrapped__(logits + 5, temperature)
        assert torch.equal(sampling.scale(logits + 5, temperature), expected)


def test_the_noise_is_its_definitions():
    for rng, logits in cases():
        tokens = torch.randperm(200_000)[: logits.shape[-1]]
        seeds, positions = torch.tensor([rng.randrange(2**31), -1])[:, None, None], torch.randint(9999, (2, 3, 1))
        arguments = logits, torch.tensor(rng.choice([-torch.inf, -2.0])), tokens, seeds, positions
        expected = sampling.perturb.__wrapped__(*arguments)
        torch.testing.assert_close(sampling.perturb(*arguments), expected, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_logits_that_are_not_finite_still_give_tokens_of_the_vocabulary(value):
    logits = torch.full((2, 50), value)
    logits[1, ::3] = 0
    assert all(0 <= token < 50 for token in sampling.likeliest(logits, 5)[1].flatten().tolist())
    assert sampling.nucleus_floor(logits, torch.tensor(-torch.inf), torch.tensor(0.9)).shape == (2, 1)
