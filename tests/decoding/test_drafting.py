"""Verification hides a broken drafter, so the drafts themselves are compared with the papers' definition."""

import json
from itertools import accumulate

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from eagle import Engine
from eagle.checkpoints import save_head
from eagle.decoding.policy import SizePolicy
from eagle.decoding.prefixes import PrefixCache
from eagle.decoding.shapes import EAGLE1_PATHS, PLAIN
from eagle.methods.autoregressive.drafter import AutoregressiveDrafter
from tests import paper, tiny
from tests.scripted import with_costs, with_drafter


@pytest.fixture(scope="module", params=["eagle1", "eagle3"])
def pair(request, stock, target, tmp_path_factory):
    """An engine, and a function from (tokens, path) to the reference's ranked (probability, token) children."""
    folder = tmp_path_factory.mktemp("head")
    head = tiny.head(target, kind=request.param, **({"draft_vocab_size": 50} if request.param == "eagle3" else {}))
    save_head(head, target, folder)
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    ids = weights["t2d"].nonzero()[:, 0] if "t2d" in weights else torch.arange(tiny.VOCAB)

    def children(tokens, path):
        probabilities = paper.draft_logits(weights, config, stock, tokens, list(path))[-1].softmax(-1)
        return sorted(zip(probabilities.tolist(), ids.tolist(), strict=True), reverse=True)

    return Engine(target, head), children


def drafts(engine, prompts, **settings):
    """For each round: the sequence's tokens before it, and the set of paths that it drafted."""
    for update in engine.stream(prompts, max_new_tokens=9, **settings):
        if update.tree and len(update.generation.token_ids) <= 3:  # later, the length limit shrinks the draft
            tree, tokens = update.tree, update.generation.prompt_ids + update.generation.token_ids
            paths = {tuple(tree.tokens[update.tree_index][line][1:].tolist()) for line in tree.mask[update.tree_index]}
            yield tokens[: -len(update.token_ids)], paths - {()}


@pytest.mark.parametrize("chunk", [4, 512])
def test_a_static_tree_holds_the_children_that_its_paths_name(pair, chunk):
    engine, children = pair
    rounds = list(drafts(engine, [[7], [7, 8], list(range(9))], mode="static_tree", prefill_chunk=chunk, batch_size=3))
    assert len(rounds) >= 3
    for tokens, found in rounds:
        expected = {(): ()}
        for ranks in map(tuple, EAGLE1_PATHS):
            expected[ranks] = (*expected[ranks[:-1]], children(tokens, expected[ranks[:-1]])[ranks[-1]][1])
        assert found == set(expected.values()) - {()}
        assert len(found) == 25


def test_a_dynamic_tree_is_eagle_2s(pair):
    engine, children = pair
    rounds = list(drafts(engine, tiny.prompts(3), mode="dynamic_tree", depth=4, branches=3, nodes=14, batch_size=2))
    assert len(rounds) >= 3
    for tokens, found in rounds:
        frontier, candidates = [(1.0, ())], []
        for _ in range(4):
            level = [(score * p, (*path, token)) for score, path in frontier for p, token in children(tokens, path)[:3]]
            frontier, candidates = sorted(level, reverse=True)[:3], candidates + level
        assert found == {path for _, path in sorted(candidates, reverse=True)[:13]}


def test_lookup_proposes_what_followed_the_longest_match_and_is_counted_apart(stock, target):
    prompt = [1, 2, 3, 4, 9, 9, 5, 2, 3, 4, 8, 8, 1, 2, 3]
    engine = Engine(target)
    first = tiny.greedy(stock, prompt, 1)
    while first != [prompt[3]]:  # make the target's first token the one that continues the match
        prompt[3] = prompt[9] = first[0]
        first = tiny.greedy(stock, prompt, 1)
    _, found = next(drafts(engine, prompt, mode="plain", lookup=True, lookup_tokens=3))
    assert found == {(9,), (9, 9), (9, 9, 5)}

    rounds = [
        r for g in engine.generate(tiny.prompts(8), mode="plain", lookup=True, max_new_tokens=100) for r in g.rounds
    ]
    assert sum(r.lookup for r in rounds) > 0 == sum(r.head for r in rounds)


def auto_rounds(target, head, **settings):
    prompts = [f"question {n}" for n in range(16)]
    return [
        r for g in Engine(target, head).generate(prompts, mode="auto", max_new_tokens=40, **settings) for r in g.rounds
    ]


def test_auto_drafts_less_as_nodes_cost_more_or_the_batch_grows(target, trained_head, monkeypatch):
    sizes = []
    for node, batch_size in ((0.001, 1), (0.03, 1), (0.03, 16), (30, 1)):
        with_costs(monkeypatch, node, level=0.02)
        sizes.append(np.mean([r.drafted for r in auto_rounds(target, trained_head, batch_size=batch_size)]))
    assert sizes[0] > sizes[1] > sizes[2]
    assert sizes[0] > 30 > 4 > sizes[2]
    assert sizes[3] < 0.05


def counting_drafts(head):
    """The head, and a list that gets an entry whenever it drafts."""
    drafts = []

    class Counting(AutoregressiveDrafter):
        def propose(self, inputs, tree, budget):
            drafts.append(tree)
            return super().propose(inputs, tree, budget)

    return with_drafter(head, Counting), drafts


def test_auto_stops_running_a_useless_head(target, monkeypatch):
    with_costs(monkeypatch, node=0.05, level=0.1)
    head, drafts = counting_drafts(tiny.head(target))
    rounds = auto_rounds(target, head)
    assert np.mean([r.drafted for r in rounds]) < 0.2
    assert 0 < len(drafts) < 0.1 * len(rounds)


def test_where_even_a_good_head_would_not_pay_nothing_is_drafted_or_read(target, trained_head, monkeypatch):
    with_costs(monkeypatch, node=1.0, level=0.1)
    monkeypatch.setattr(AutoregressiveDrafter, "_read", lambda *_: pytest.fail("the head ran"))
    prompts = [f"question {n}" for n in range(8)]
    found = Engine(target, trained_head).generate(prompts, batch_size=8, max_new_tokens=4, lookup=True)
    assert {r.drafted for g in found for r in g.rounds} == {0}


def test_a_useless_head_gets_no_credit_for_lookups_tokens(monkeypatch):
    with_costs(monkeypatch, node=0.05, level=0.1)
    target = tiny.target(
        tiny.model(num_hidden_layers=2, initializer_range=0.01, tie_word_embeddings=True)
    )  # it repeats
    head, drafts = counting_drafts(tiny.head(target, draft_vocab_size=8))
    rounds = auto_rounds(target, head, lookup=True)
    assert sum(r.lookup for r in rounds) > len(rounds)
    assert len(drafts) < 0.4 * len(rounds)


def test_a_prefix_is_reused_while_drafting_is_paused(stock, target, monkeypatch):
    with_costs(monkeypatch, node=0.5, level=0.5)
    monkeypatch.setattr("eagle.decoding.draft_stats.SHORTEST_PAUSE", 32)
    head, drafts = counting_drafts(tiny.head(target))
    engine = Engine(target, head)
    prefixes = PrefixCache(1000)
    first = list(range(40))
    engine.generate([1, 2, 3], max_new_tokens=12)
    assert engine.planner.scheduler(engine.settings).runner.policy.paused
    engine.generate(first, max_new_tokens=2, prefixes=prefixes)

    drafts.clear()
    with tiny.passes_of(target) as passes:
        found = engine.generate([*first, 7, 8], max_new_tokens=80, prefixes=prefixes)
    assert passes[0] == [2]
    assert found.token_ids == tiny.greedy(stock, [*first, 7, 8], 80)
    assert drafts  # the pause has ended, and the head has caught up on the reused part


def test_a_head_that_was_paused_drafts_as_if_it_had_not_been(pair, monkeypatch):
    engine, _ = pair
    prompts, settings = [list(range(70)), [5, 6]], {"mode": "chain", "batch_size": 2, "max_new_tokens": 50}

    def chains():
        updates = (update for update in engine.stream(prompts, **settings) if update.tree and update.tree.size == 4)
        return {(u.index, u.generation.rounds[-1].context): u.tree.tokens[u.tree_index].tolist() for u in updates}

    expected = chains()

    def late_drafts(policy, sequences):
        return policy.largest if sequences[0].tokens_left < 10 else PLAIN

    monkeypatch.setattr(SizePolicy, "paused", True)
    monkeypatch.setattr(SizePolicy, "plan", late_drafts)
    found = chains()
    common = found.keys() & expected.keys()
    assert len(common) > 6
    assert all(found[key] == expected[key] for key in common)


def test_calibration_predicts_how_many_tokens_are_accepted(target, trained_head, monkeypatch):
    with_costs(monkeypatch, node=0.01, level=0.01)
    updates = Engine(target, trained_head).stream([f"question {n}" for n in range(24)], mode="auto", max_new_tokens=60)
    pairs = [
        (u.tree.scores.sum().item(), len(u.token_ids)) for u in updates if u.tree and len(u.generation.token_ids) < 50
    ]
    *_, (expected, found) = accumulate(pairs[len(pairs) // 4 :], np.add)
    assert expected == pytest.approx(found, rel=0.15)
