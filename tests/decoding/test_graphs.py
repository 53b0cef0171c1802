"""The GPU's way through a round, on a CPU.

A CUDA graph is stood in for by a trace of torch's operations, which has the same limits: it keeps the shapes,
Python numbers and tensor addresses that it first saw, and it may neither read a value nor upload one.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from eagle import Engine
from eagle.attention import KVCache
from eagle.decoding import batch, ladder, sampling
from eagle.decoding.graphs import Graphs
from eagle.target import packing
from eagle.target.speed import reads_on_host
from tests import tiny

NEW = 14


@pytest.fixture
def captures(monkeypatch):
    captured = []

    def capture(self, function):
        result = function()
        leaves, structure = tree_flatten(result)
        assert not reads_on_host(function)
        graph = make_fx(lambda: [leaf for leaf in tree_flatten(function())[0] if torch.is_tensor(leaf)])()
        assert "lift_fresh" not in graph.code  # which is how torch.tensor(values) shows
        captured.append(graph)

        def replay():
            tensors = iter(graph())
            return tree_unflatten([next(tensors) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

        return result, replay

    monkeypatch.setattr(Graphs, "_capture", capture)
    monkeypatch.setattr(sampling, "HOST", "none")
    return captured


@pytest.fixture(scope="module")
def small():
    """Few tokens, so that a random head is often right."""
    return tiny.model(vocab_size=6, num_hidden_layers=2, bos_token_id=None, eos_token_id=None)


def engines(stock, kernel="torch_flash", **head):
    eager, graphed = (tiny.target(stock, kernel=kernel) for _ in range(2))
    graphed.tune()
    graphed.speed = replace(graphed.speed, graphs=True)
    return [Engine(target, tiny.head(target, **head)) for target in (eager, graphed)]


@pytest.mark.parametrize(
    ("kernel", "head", "settings"),
    [
        ("torch_flash", {}, {"mode": "plain", "batch_size": 3}),
        ("torch_flash", {}, {"mode": "dynamic_tree", "depth": 3, "nodes": 12, "branches": 3, "batch_size": 3}),
        ("torch_flash", {"kind": "eagle1"}, {"mode": "chain", "depth": 2, "lookup": True, "lookup_tokens": 3}),
        (
            "sdpa",
            {"hidden_size": 32},
            {"mode": "static_tree", "paths": [[0], [1], [1, 0]], "window": 5, "batch_size": 2},
        ),
        ("torch_flash", {}, {"mode": "chain", "depth": 2, "temperature": 0.8, "top_p": 0.9, "top_k": 5}),
        ("torch_flash", {}, {"mode": "chain", "depth": 2, "repetition_penalty": 1.5, "batch_size": 2}),
    ],
    ids=str,
)
def test_replayed_rounds_draft_and_write_what_eager_ones_do(small, captures, kernel, head, settings):
    eager, graphed = engines(small, kernel, **head)
    prompts, settings = tiny.prompts(5, vocab=6), settings | {"max_new_tokens": NEW, "prefill_chunk": 9}
    expected, found = eager.generate(prompts, **settings), graphed.generate(prompts, **settings)
    if "temperature" not in settings:
        penalty = settings.get("repetition_penalty", 1.0)
        assert [g.token_ids for g in found] == [tiny.greedy(small, p, NEW, repetition_penalty=penalty) for p in prompts]
    assert [g.token_ids for g in found] == [g.token_ids for g in expected]
    assert [[r.accepted for r in g.rounds[:-2]] for g in found] == [
        [r.accepted for r in g.rounds[:-2]] for g in expected
    ]
    assert any(r.accepted for g in found for r in g.rounds) == (settings["mode"] != "plain")
    assert 1 <= len(captures) <= 3


def test_graphs_outlive_a_call_even_an_abandoned_one_but_not_their_cache(small, captures, monkeypatch):
    _, engine = engines(small)
    settings = {"mode": "chain", "depth": 1}
    stream = engine.stream([1, 2, 3, 4], max_new_tokens=8, **settings)
    next(stream), next(stream), stream.close()
    assert engine.generate([5, 4], max_new_tokens=8, **settings).token_ids == tiny.greedy(small, [5, 4], 8)
    assert len(captures) == 1
    monkeypatch.setattr(batch, "PREALLOCATED", 0)
    prompt = [n % 5 for n in range(55)]
    assert engine.generate(prompt, max_new_tokens=90, **settings).token_ids == tiny.greedy(small, prompt, 90)
    assert len(captures) > 1


def test_auto_changes_trees_between_rounds_without_changing_the_text(small, captures):
    _, engine = engines(small)
    found = engine.generate([1, 2, 3], depth=2, branches=2, nodes=4, max_new_tokens=60)
    assert found.token_ids == tiny.greedy(small, [1, 2, 3], 60)
    assert {1, 3} <= {round_.drafted for round_ in found.rounds}


@pytest.mark.parametrize(("node", "best"), [(0.0, 60), (0.05, 8), (9.0, 1)])
def test_the_ladder_settles_on_the_tree_that_gives_most_tokens_a_second(monkeypatch, node, best):
    won = {1: 1, 2: 2, 4: 3, 8: 4, 16: 5, 32: 6, 60: 7}
    clock, shape, used = [0.0], ladder.Ladder(ladder.Record(), 8, 10, 60), []
    monkeypatch.setattr(ladder, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    for _ in range(200):
        shape.begin([SimpleNamespace(settings=SimpleNamespace(temperature=0))])
        clock[0] += 1 + node * shape.nodes**1.2 + 100 * (shape.nodes not in used)  # a first round captures its graph
        used.append(shape.nodes)
        shape.learn([SimpleNamespace(token_ids=[0] * won[shape.nodes])])
    assert best == max(won, key=lambda size: won[size] / (1 + node * size**1.2))
    assert used[100:].count(best) > 85


@pytest.mark.parametrize(
    ("changes", "reads"),
    [({}, False), ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, True)],
)
def test_a_model_that_reads_its_own_results_is_found_out(changes, reads):
    target = tiny.target(tiny.model(num_hidden_layers=1, **changes), kernel="torch_flash")
    assert reads_on_host(lambda: target.prefill(KVCache(target.specs), 0, [1, 2])) == reads


def test_graphs_are_refused_without_a_gpu(stock):
    with pytest.raises(ValueError, match="needs a model on one GPU"):
        Engine(tiny.target(stock, graphs=True))


@pytest.mark.parametrize("gpu_layers", [True, False])
def test_compiled_layers_give_the_same_tokens_and_never_recompile(monkeypatch, gpu_layers):
    if gpu_layers:
        monkeypatch.setattr("eagle.native.layers.PackedLinear", lambda w, b, _: packing._plain_linear(w, b))
    stock = tiny.model("qwen2", num_hidden_layers=2)
    target = tiny.target(stock, kernel="torch_flash", pack=True, compile=True)
    engine, prompts = Engine(target, tiny.head(target) if gpu_layers else None), tiny.prompts(3)
    assert "compiled layers" in target.tuning
    with torch.compiler.set_stance("fail_on_recompile"):
        found = engine.generate(prompts, mode="static_tree" if gpu_layers else "plain", batch_size=2, max_new_tokens=8)
    assert [g.token_ids for g in found] == [tiny.greedy(stock, prompt, 8) for prompt in prompts]
