from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from eagle import DecodeConfig, Engine
from eagle.backends.noise import gumbel
from eagle.decoding.sampling import Sampler
from eagle.decoding.sequence import Sequence
from eagle.decoding.tree import Tree
from tests import tiny

PROMPT, LENGTH, DRAWS = [1, 0], 4, 4000
FILTERS = [
    {"temperature": 1.0},
    {"temperature": 1.4, "top_p": 0.85},
    {"temperature": 0.9, "top_k": 4, "min_p": 0.12, "repetition_penalty": 1.4},
]
DRAFTS = [{"mode": "chain", "depth": 2}, {"mode": "static_tree", "paths": [[0], [1], [0, 0], [0, 1], [1, 0]]}]


def warped(logits, tokens, temperature, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    """transformers' distribution."""
    steps = [RepetitionPenaltyLogitsProcessor(repetition_penalty), TemperatureLogitsWarper(temperature)]
    steps += [TopKLogitsWarper(top_k)] if top_k else []
    for step in (*steps, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        logits = step(tokens, logits)
    return logits.softmax(-1)


@pytest.fixture(scope="module")
def small():
    """A target with 5 tokens, and a skewed head that knows only 3 of them."""
    stock = tiny.model(vocab_size=5, num_hidden_layers=2, bos_token_id=None, eos_token_id=None)
    target = tiny.target(stock)
    head = tiny.head(target, draft_vocab_size=3)
    head.lm_head.weight.data *= 4
    return stock, Engine(target, head)


@torch.no_grad()
def misfit(small, filters, draft):
    """How many standard deviations the chi-squared of the drawn texts lies above its mean."""
    stock, engine = small
    texts = torch.tensor([PROMPT + list(text) for text in product(range(5), repeat=LENGTH)])
    logits, exact = stock(texts).logits, torch.ones(len(texts))
    for at in range(len(PROMPT), texts.shape[1]):
        exact *= warped(logits[:, at - 1], texts[:, :at], **filters).gather(1, texts[:, at, None])[:, 0]

    drawn = engine.generate(
        [PROMPT] * DRAWS, max_new_tokens=LENGTH, batch_size=500, prefill_chunk=1000, **filters, **draft
    )
    assert {round_.accepted for generation in drawn for round_ in generation.rounds} == {0, 1, 2}
    counts = Counter(tuple(generation.token_ids) for generation in drawn)
    seen, expected = torch.tensor([counts[tuple(text[len(PROMPT) :].tolist())] for text in texts]), exact * DRAWS
    if seen[exact == 0].any():
        return float("inf")
    common = expected >= 5  # the rare texts are pooled
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, expected))
    cells = len(seen) - 1
    return ((((seen - expected) ** 2 / expected.clamp(min=1)).sum() - cells) / (2 * cells) ** 0.5).item()


@pytest.mark.parametrize(
    ("filters", "draft"), [(FILTERS[0], DRAFTS[0]), (FILTERS[1], DRAFTS[0]), *product(FILTERS[1:], DRAFTS[1:])], ids=str
)
def test_the_joint_distribution_is_the_targets(small, filters, draft):
    assert misfit(small, filters, draft) < 3.5


@pytest.mark.parametrize("draft", DRAFTS, ids=str)
def test_that_check_fails_when_acceptance_favours_the_draft(small, monkeypatch, draft):
    choose = Sampler.choose

    def biased(self, logits, tree):
        for node in range(1, tree.size):
            logits[torch.arange(len(logits)), tree.parents[:, node], tree.tokens[:, node]] += 1.0
        return choose(self, logits, tree)

    monkeypatch.setattr(Sampler, "choose", biased)
    assert misfit(small, FILTERS[0], draft) > 3.5


def test_a_seed_gives_one_text_whatever_the_draft_or_batch(target, trained_head):
    engine, prompts = Engine(target, trained_head), ["same"] * 3 + ["other", "a longer one"]

    def texts(seed, **settings):
        found = engine.generate(prompts, seed=seed, temperature=0.8, top_p=0.95, max_new_tokens=20, **settings)
        return [generation.token_ids for generation in found]

    expected = texts(7, mode="plain")
    for settings in (
        {"mode": "chain", "depth": 1},
        {"mode": "dynamic_tree", "batch_size": 4},
        {"mode": "auto", "lookup": True, "batch_size": 2},
    ):
        assert texts(7, **settings) == expected
    assert len({tuple(text) for text in expected + texts(8, mode="plain")}) == 10


def test_sequences_with_different_settings_share_a_batch(target):
    """Also covers a nucleus of thousands of tokens, which the first look at the logits does not reach."""
    torch.manual_seed(0)
    logits, tokens = torch.randn(1, 3000) * 1.5, torch.tensor([[3, 4]])
    settings = [{"temperature": 0.0}, *FILTERS, {"temperature": 0.3, "top_k": 2}, {"temperature": 1e-45}]
    for seed in range(20):
        sequences = [Sequence(0, tokens[0].tolist(), DecodeConfig(**chosen), seed, target) for chosen in settings]
        tree = Tree.root(tokens[:, -1].repeat(len(sequences)))
        found = (
            Sampler.of(sequences, SimpleNamespace(device=target.device, vocab_size=3000))
            .choose(logits.expand(len(sequences), 1, -1), tree)[:, 0]
            .tolist()
        )
        noise = gumbel(torch.tensor([seed]), torch.tensor([2]), torch.arange(3000))
        sampled = [
            (warped(logits.clone(), tokens, **chosen).log() + noise).argmax().item() for chosen in settings[1:-1]
        ]
        assert found == [logits.argmax().item(), *sampled, logits.argmax().item()]


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    axis = torch.arange(100)
    uniform = (-(-gumbel(axis[:, None, None], axis[:, None], axis)).exp()).exp().double()
    assert (uniform.flatten().sort().values - torch.linspace(0, 1, 10**6)).abs().max() < 2e-3
    for shift, dims in (((1,), (0,)), ((1,), (1,)), ((1,), (2,)), ((1, -1), (0, 1)), ((1, 1), (1, 2))):
        assert ((uniform - 0.5) * (uniform.roll(shift, dims) - 0.5)).mean().abs() * 12 < 4e-3
