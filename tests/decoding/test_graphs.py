"""The GPU's way through a round, on a CPU.

A CUDA graph is stood in for by a trace of torch's operations, which has the same limits: it keeps the shapes,
Python numbers and tensor addresses that it first saw, and it may neither read a value nor upload one.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from eagle import Engine
from eagle.backends import packing, sampling
from eagle.backends.cuda.graphs import CudaGraphs
from eagle.backends.cuda.host_reads import reads_on_host
from tests import tiny
from tests.scripted import with_costs

NEW = 14


@pytest.fixture
def captures(monkeypatch, caplog):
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

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    monkeypatch.setattr(sampling, "_kernels", lambda _: None)
    yield captured
    assert not [record for record in caplog.get_records("call") if "runs without" in record.getMessage()]


@pytest.fixture(scope="module")
def small():
    """Few tokens, so that a random head is often right."""
    return tiny.model(vocab_size=6, num_hidden_layers=2, bos_token_id=None, eos_token_id=None)


def engines(stock, kernel="torch_flash", **head):
    eager, graphed = (tiny.target(stock, kernel=kernel) for _ in range(2))
    graphed.prepare()
    graphed.backend.tuning = replace(graphed.backend.tuning, graphs=True)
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


def test_graphs_outlive_a_call_even_an_abandoned_one_but_not_their_cache(small, captures):
    _, engine = engines(small)
    settings = {"mode": "chain", "depth": 1}
    stream = engine.stream([1, 2, 3, 4], max_new_tokens=8, **settings)
    next(stream), next(stream), stream.close()
    assert engine.generate([5, 4], max_new_tokens=8, **settings).token_ids == tiny.greedy(small, [5, 4], 8)
    assert len(captures) == 1
    prompt = [n % 5 for n in range(55)]
    assert engine.generate(prompt, max_new_tokens=260, **settings).token_ids == tiny.greedy(small, prompt, 260)
    assert len(captures) > 1


def test_auto_measures_its_costs_in_graphs_and_keeps_the_text(small, captures, monkeypatch):
    monkeypatch.setattr("eagle.decoding.draft_stats.MARGIN", 0)  # so that it drafts, whatever the costs are
    _, engine = engines(small)
    found = engine.generate([1, 2, 3], depth=2, branches=2, nodes=4, max_new_tokens=60)
    assert found.token_ids == tiny.greedy(small, [1, 2, 3], 60)
    assert 3 in {round_.drafted for round_ in found.rounds}


def test_in_graphs_auto_settles_on_smaller_trees_as_nodes_cost_more(target, trained_head, monkeypatch):
    """The choice does not depend on capturing, so each round is simply run."""
    monkeypatch.setattr(CudaGraphs, "run", lambda self, key, function, inputs: function(inputs))
    engine = Engine(target, trained_head)
    monkeypatch.setattr(target.backend, "tuning", replace(target.backend.tuning, graphs=True))
    prompts = [f"question {n}" for n in range(8)]
    expected = [generation.token_ids for generation in engine.generate(prompts, mode="plain", max_new_tokens=30)]
    usual_sizes = []
    for node in (0.0, 0.01, 9.0):
        with_costs(monkeypatch, node, level=0.001)
        found = Engine(target, trained_head).generate(prompts, max_new_tokens=30)
        assert [generation.token_ids for generation in found] == expected
        sizes = [round_.drafted + 1 for generation in found for round_ in generation.rounds]
        assert set(sizes) <= {1, 2, 4, 8, 16, 32, 60}
        usual_sizes.append(np.median(sizes))
    assert usual_sizes[0] == 60
    assert 2 <= usual_sizes[1] <= 32
    assert usual_sizes[2] == 1


def test_a_round_that_cannot_be_captured_runs_eagerly_and_says_so(small, monkeypatch, caplog):
    def capture(self, function):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    _, engine = engines(small)
    assert engine.generate([1, 2], mode="chain", max_new_tokens=NEW).token_ids == tiny.greedy(small, [1, 2], NEW)
    assert caplog.text.count("Decoding runs without CUDA graphs, which is slower: operation not permitted") == 1


@pytest.mark.parametrize(
    ("changes", "reads"),
    [({}, False), ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, True)],
)
def test_a_model_that_reads_its_own_results_is_found_out(changes, reads):
    target = tiny.target(tiny.model(num_hidden_layers=1, **changes), kernel="torch_flash")
    assert reads_on_host(lambda: target.backend.run_examples((), 2)) == reads


def test_graphs_are_refused_without_a_gpu(stock):
    with pytest.raises(ValueError, match="needs a model on one GPU"):
        Engine(tiny.target(stock, graphs=True))


@pytest.mark.parametrize("gpu_layers", [True, False])
def test_compiled_layers_give_the_same_tokens_and_never_recompile(monkeypatch, gpu_layers):
    if gpu_layers:
        monkeypatch.setattr("eagle.backends.cpu.modules.PackedLinear", lambda w, b, *_: packing.plain_linear(w, b))
    stock = tiny.model("qwen2", num_hidden_layers=2)
    target = tiny.target(stock, kernel="torch_flash", pack=True, compile=True)
    engine, prompts = Engine(target, tiny.head(target) if gpu_layers else None), tiny.prompts(3)
    assert "compiled layers" in target.backend.describe()
    with torch.compiler.set_stance("fail_on_recompile"):
        found = engine.generate(prompts, mode="static_tree" if gpu_layers else "plain", batch_size=2, max_new_tokens=8)
    assert [g.token_ids for g in found] == [tiny.greedy(stock, prompt, 8) for prompt in prompts]
