"""Whatever is drafted, the tokens are those of transformers' `generate`."""

import random
from dataclasses import replace

import pytest
import torch

from eagle import DecodeConfig, Engine
from eagle.decoding import Sequence, Tree
from tests import tiny
from tests.scripted import scripted_engine

MODES = [
    {"mode": "plain"},
    {"mode": "chain", "depth": 5},
    {"mode": "static_tree"},
    {"mode": "dynamic_tree", "depth": 4, "nodes": 20, "branches": 4},
    {"mode": "auto"},
    {"mode": "plain", "lookup": True},
    {"mode": "dynamic_tree", "depth": 3, "nodes": 8, "lookup": True, "window": 6, "prefill_chunk": 7},
    {"mode": "auto", "lookup": True},
]
NEW = 24


@pytest.fixture(scope="module")
def engine(target, trained_head):
    return Engine(target, trained_head, DecodeConfig(max_new_tokens=NEW))


@pytest.fixture(scope="module")
def cases(stock, target):
    """20 prompts, half of them chats like those that the head has learnt from, with transformers' answers."""
    chats = [target.chat.prompt_ids([{"role": "user", "content": "ab" * n}]) for n in range(1, 11)]
    prompts = [prompt for pair in zip(tiny.prompts(10), chats, strict=True) for prompt in pair]
    return prompts, [tiny.greedy(stock, prompt, NEW) for prompt in prompts]


def script(engine, cases, right):
    return scripted_engine(engine, [prompt + answer for prompt, answer in zip(*cases, strict=True)], right)


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("settings", MODES, ids=str)
def test_greedy_tokens_equal_transformers_in_every_mode(engine, cases, settings, batch_size):
    prompts, expected = cases
    found = engine.generate(prompts, batch_size=batch_size, **settings)
    assert [generation.token_ids for generation in found] == expected
    accepted = {round_.head for generation in found for round_ in generation.rounds}
    if settings["mode"] not in ("plain", "auto"):
        assert {0, 1, 2} <= accepted  # the comparison has covered rejection and acceptance


@pytest.mark.parametrize("kernel", ["torch_flash", "dense"])
@pytest.mark.parametrize(
    "settings", [{"kind": "eagle1"}, {"kind": "eagle1", "hidden_size": 32}, {"hidden_size": 32, "layers": 2}], ids=str
)
def test_random_heads_change_nothing_on_any_kernel(stock, cases, kernel, settings):
    target = tiny.target(stock, kernel=kernel, pack=True)
    found = Engine(target, tiny.head(target, **settings)).generate(
        cases[0], mode="static_tree", batch_size=16, max_new_tokens=NEW
    )
    assert [generation.token_ids for generation in found] == cases[1]


@pytest.mark.parametrize("right", [True, False])
def test_perfect_and_always_wrong_drafts_change_nothing(engine, cases, right):
    engine = script(engine, cases, lambda _: right)
    found = engine.generate(cases[0], mode="chain", depth=5, batch_size=3)
    assert [generation.token_ids for generation in found] == cases[1]
    assert {round_.accepted for generation in found for round_ in generation.rounds[:-1]} == {5 if right else 0}


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_lengths_and_batches_change_nothing(engine, cases, seed):
    rng, paths = random.Random(seed), {(0,)}
    for _ in range(rng.randint(0, 14)):
        paths.add((*rng.choice([(), *sorted(paths)]), rng.randrange(3)))
    new, order = rng.randint(1, NEW), rng.sample(range(20), 6)
    settings = {"batch_size": rng.randint(1, 5), "prefill_chunk": rng.randint(1, 40), "lookup": rng.random() < 0.5}
    paths = rng.sample(sorted(map(list, paths)), len(paths))
    found = engine.generate(
        [cases[0][i] for i in order], mode="static_tree", paths=paths, max_new_tokens=new, **settings
    )
    assert [generation.token_ids for generation in found] == [cases[1][i][:new] for i in order]


@pytest.mark.parametrize("scripted", [True, False])
@torch.inference_mode()
def test_after_any_round_both_caches_equal_ones_rebuilt_from_scratch(engine, target, cases, scripted):
    rng = random.Random(0)
    if scripted:
        engine = script(engine, cases, lambda _: rng.random() < 0.8)
    decode = DecodeConfig(mode="dynamic_tree", depth=3, nodes=12, batch_size=3, prefill_chunk=9, max_new_tokens=NEW)
    scheduler = engine.planner.scheduler(decode)
    for index, prompt in enumerate(cases[0][:6]):
        scheduler.add(Sequence(index, prompt, decode, 0, target))
    pool = scheduler.runner.pool
    accepted = set()
    while scheduler.busy:
        accepted |= {len(update.token_ids) - 1 for update in scheduler.step()}
        for sequence in scheduler.running:
            if sequence.in_prefill:
                continue
            # The same text as a prompt, which both models read in one pass.
            fresh = Sequence(0, sequence.tokens, decode, 0, target)
            runner = engine.planner.scheduler(replace(decode, prefill_chunk=512)).runner
            runner.add(fresh)
            runner.prefill({fresh: len(fresh.tokens)})

            progress = scheduler.runner.head_drafter.progress[sequence]
            pending = sum(map(len, progress.pending))
            assert sequence.num_cached == len(sequence.tokens) - 1 == progress.num_cached + pending
            for used, rebuilt, length in (
                (pool.target_cache, runner.pool.target_cache, sequence.num_cached),
                (pool.head_cache, runner.pool.head_cache, progress.num_cached),
            ):
                found = used.read(sequence.extent.start, length)
                torch.testing.assert_close(found, rebuilt.read(fresh.extent.start, length), atol=1e-4, rtol=1e-4)
    assert {0, 2, 3} <= accepted


def test_a_larger_tree_never_accepts_less_from_the_same_state(engine, cases):
    shapes = ({"mode": "chain", "depth": 5}, {"mode": "static_tree"})  # EAGLE-1's tree contains that chain
    chain, tree = ([g.rounds[0].accepted for g in engine.generate(cases[0], **shape) if g.rounds] for shape in shapes)
    assert all(more >= fewer for more, fewer in zip(tree, chain, strict=True))
    assert sum(tree) > sum(chain)


@pytest.mark.parametrize("mode", ["plain", "static_tree"])
def test_repetition_penalty_equals_transformers(stock, engine, cases, mode):
    prompts = cases[0][:8]
    found = engine.generate(prompts, mode=mode, repetition_penalty=1.3, batch_size=4)
    assert (
        [g.token_ids for g in found]
        == [tiny.greedy(stock, p, NEW, repetition_penalty=1.3) for p in prompts]
        != cases[1][:8]
    )


def test_an_end_token_inside_an_accepted_draft_cuts_there(engine, cases, monkeypatch):
    engine = script(engine, cases, lambda _: True)
    answer = cases[1][0]
    assert answer[3] not in answer[:3]
    # The drafts also offer (token + 1) as a sibling, which is rejected: as an end token it must stop nothing.
    monkeypatch.setattr(engine.target, "end_tokens", frozenset({answer[3], (answer[1] + 1) % 256}))
    found = engine.generate(cases[0][0], mode="chain", depth=5)
    assert (found.token_ids, found.finish_reason) == (answer[:4], "end")
    assert found.acceptance_length == 3  # three tokens in one round; what followed the end token does not count


def test_every_end_token_of_the_generation_config_is_honoured(stock, cases):
    other = tiny.model()
    other.generation_config.eos_token_id = [cases[1][0][5], cases[1][1][2]]
    found = Engine(tiny.target(other)).generate(cases[0][:2], max_new_tokens=NEW)
    assert [g.token_ids for g in found] == [tiny.greedy(other, prompt, NEW) for prompt in cases[0][:2]]
    assert {g.finish_reason for g in found} == {"end"}


@pytest.mark.parametrize("mode", ["chain", "dynamic_tree", "auto"])
def test_near_the_context_limit_the_text_ends_as_plain_decoding_does(mode):
    stock = tiny.model("gpt2", max_position_embeddings=48, eos_token_id=None)  # learned positions: none past 47
    target = tiny.target(stock)
    prompts = [list(range(length)) for length in (46, 47, 5, 40)]
    found = Engine(target, tiny.head(target)).generate(prompts, mode=mode, depth=5, batch_size=4, lookup=True)
    assert [g.token_ids for g in found] == [tiny.greedy(stock, prompt, 48 - len(prompt)) for prompt in prompts]
    assert {g.finish_reason for g in found} == {"length"}


def test_a_head_works_past_its_configured_and_trained_lengths_and_says_so(
    stock, target, trained_head, caplog, monkeypatch
):
    monkeypatch.setattr(trained_head, "arch", replace(trained_head.arch, max_positions=64))
    engine, prompt = Engine(target, trained_head), [n % 200 for n in range(400)]
    for window in (32, None):
        assert engine.generate(prompt, mode="chain", window=window, max_new_tokens=16).token_ids == tiny.greedy(
            stock, prompt, 16
        )
        assert ("was trained on at most" in caplog.text) == (window is None)


def test_a_bad_prompt_gets_its_own_error_and_the_others_their_text(engine, cases):
    bad = {
        "empty": [],
        "is empty": " ",
        "512 tokens": [1] * 512,
        "outside": [tiny.VOCAB],
        "far past": "x" * 10**6,
        "a prompt is": [{"text": "a"}],
    }
    found = engine.generate([cases[0][0], *bad.values(), cases[0][1]], mode="chain", batch_size=4)
    assert [found[0].token_ids, found[-1].token_ids] == cases[1][:2]
    for message, generation in zip(bad, found[1:], strict=False):
        assert message in generation.error
        assert generation.finish_reason == "error"
    with pytest.raises(ValueError, match="the prompt is empty"):
        engine.generate("")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"paths": [[0], [1, 0]]}, r"\[1, 0\] lacks its parent \[1\]"),
        ({"paths": [[0], [0]]}, "given twice"),
        ({"paths": [[-1]]}, "not a list of child ranks"),
        ({"paths": [0, 1]}, "not a list of child ranks"),
        ({"paths": []}, "must list from 1"),
        ({"top_p": 0}, "top_p=0 must be above 0"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"temprature": 1}, "unknown decode setting 'temprature'"),
    ],
)
def test_malformed_trees_and_settings_are_refused(engine, settings, message):
    with pytest.raises(ValueError, match=message):
        engine.generate("hello", mode="static_tree", **settings)


def test_a_sequence_that_went_non_finite_does_not_spoil_the_next_in_its_place(stock):
    broken = tiny.model()
    broken.model.embed_tokens.weight.data[263] = torch.nan
    prompts = [[263] * 20, list(range(40)), [1, 2, 3]]
    found = Engine(tiny.target(broken)).generate(
        prompts[1::-1] + prompts[2:] * 2, batch_size=3, prefill_chunk=30, max_new_tokens=4
    )
    assert [g.token_ids for g in found[2:]] == [tiny.greedy(stock, prompts[2], 4)] * 2


def test_plain_decoding_is_a_tree_of_one_node():
    path, count = Tree.root(torch.tensor([5])).accept(torch.tensor([[9]]))
    assert (path.tolist(), count.tolist()) == ([[0]], [1])
