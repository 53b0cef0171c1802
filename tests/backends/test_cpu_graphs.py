"""A replay must give what torch gives, for inputs that it was not captured with."""

import pytest
import torch
import torch.nn.functional as F

from eagle import Engine
from eagle.backends import cpu
from eagle.backends.cpu import graphs, operations
from eagle.backends.cpu.graphs import CpuGraphs
from eagle.decoding.planner import Planner
from tests import tiny
from tests.scripted import with_costs

needs_kernels = pytest.mark.skipif(not cpu.SUPPORTED, reason="the kernels do not run on this machine")

# Of floats x [B, 5], which have ties, and of indices i [B, 5].
IN_NUMPY = {
    "arithmetic": lambda x, i: ((x + 1) * x - x / 3, (i - 7) // 2, x.maximum(-1 * x).sqrt(), x * (i > 1)),
    "logic": lambda x, i: (((i == 2) | (i != x)) & ~(x < 0), x >= x[:, :1]),
    "copies": lambda x, i: (
        x.T.contiguous(),
        x.T.reshape(-1),
        x[:, ::2].flatten(),
        x.long(),
        (i > 2).byte(),
        i.clone(),
    ),
    "reductions": lambda x, i: (x.sum(0), (i > 1).sum(1, keepdim=True), (i > 3).any(-1), x.amax(), x.amax(-1, True)),
    "maxima": lambda x, i: (*i.max(1), *x.max(1, keepdim=True), *(i > 2).max(-1), x.argmax(), x.argmax(1), x.cumsum(1)),
    "sorting": lambda x, i: (
        x.argsort(dim=1, descending=True, stable=True),
        (i > 2).byte().argsort(dim=1, descending=True, stable=True),
        x.sort(descending=True).values,
        i.sort(0).values,
    ),
    "joining": lambda x, i: (torch.cat([x, x[:, :0], x * 2], 1), F.pad(i, (1, 2), value=9), F.pad(x, (0, 0))),
    "indexing": lambda x, i: (x.gather(1, i), x.gather(-1, i[:1, :2]), x[torch.arange(len(x))[:, None], i], x[:, i[0]]),
    "taking": lambda x, i: (x.take(i), x.T.take(i), x[..., None].expand(-1, -1, 5).gather(1, i[..., None])),
    "choosing": lambda x, i: (torch.where(i > 1, x, 0.5), i.masked_fill(x > 0, -1), i.clamp(1, 3), x.clamp(max=0.5)),
}
IN_TORCH = {
    "other arguments": lambda x, i: (
        x.add(x, alpha=2),
        i.div(2, rounding_mode="trunc"),
        x.max(),
        F.pad(x, (-1, 1, 1, 0)),
    ),
    "other operations": lambda x, i: (x.softmax(-1), *x.topk(2), x.bfloat16() * 3, x.sum(1, dtype=torch.float64)),
    "in place": lambda x, i: (torch.ones(5).add_(x[0]), torch.zeros_like(x).scatter_add_(1, i, x), (x * 2).mul_(x)),
    "changed after use": lambda x, i: ((ones := torch.ones(5)) * x, ones.add_(1) * x),
}


def inputs(batch_size):
    return torch.randn(batch_size, 5).round(decimals=0) / 2, torch.randint(5, (batch_size, 5))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", IN_NUMPY | IN_TORCH)
@torch.inference_mode()
def test_a_replay_gives_torchs_results_and_runs_no_python_of_the_function(name, batch_size, monkeypatch):
    torch.manual_seed(0)
    function, runs, bound = (IN_NUMPY | IN_TORCH)[name], [], []
    monkeypatch.setattr(graphs, "bind", lambda *arguments: bound.append(operations.bind(*arguments)) or bound[-1])
    replays = CpuGraphs()
    for _ in range(8):
        given = inputs(batch_size)
        found = replays.run(name, lambda own: runs.append(1) or function(*own), given)
        torch.testing.assert_close(found, function(*given), atol=0, rtol=1e-6)
    assert len(runs) == 1
    assert name in IN_TORCH or not any("run_in_torch" in repr(call) for call in bound)


@torch.inference_mode()
def test_each_branch_is_captured_once_when_it_first_occurs():
    def collatz(x):
        visited = [x]
        while x > 1 and len(visited) < 5:
            x = torch.zeros_like(x).add_(x * 3 + 1) if (x % 2).item() else x // 2
            visited.append(x)
        return torch.cat(visited)

    replays, runs, paths = CpuGraphs(), [], set()
    for number in [*range(1, 40), *range(40, 0, -1)]:
        expected = collatz(torch.tensor([number]))
        paths.add((*(expected[:-1] % 2).tolist(), bool(expected[-1] > 1)))
        assert torch.equal(replays.run("", lambda x: runs.append(1) or collatz(x), torch.tensor([number])), expected)
    assert len(runs) == len(paths) > 8


@torch.inference_mode()
def test_a_function_that_does_something_else_on_its_second_run_is_found_out():
    replays, steps = CpuGraphs(), [torch.neg, torch.abs]
    replays.run("", lambda x: bool(steps.pop()(x)), torch.zeros(1))
    with pytest.raises(RuntimeError, match=r"did aten\.neg.* in place of aten\.abs"):
        replays.run("", None, torch.ones(1))


@torch.inference_mode()
def test_what_the_function_reads_from_outside_is_read_again_and_results_stay():
    outside, replays = torch.zeros(2), CpuGraphs()
    first = replays.run("", lambda x: (outside + 1, torch.rand(2)), torch.zeros(1))
    outside += 5
    second = replays.run("", lambda x: None, torch.zeros(1))
    assert (first[0].tolist(), second[0].tolist()) == ([1, 1], [6, 6])
    assert not torch.equal(first[1], second[1])


@torch.inference_mode()
def test_the_least_recently_used_graphs_go_when_their_buffers_grow_too_large(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_BYTES", 10_000)
    replays, runs = CpuGraphs(), []
    for key in "abacab":
        replays.run(key, lambda x, key=key: runs.append(key) or x + 1, torch.zeros(1000))
    assert "".join(runs) == "abcb"


@pytest.fixture(scope="module")
def small():
    """Few tokens, so that a random head is often right."""
    return tiny.model(vocab_size=6, num_hidden_layers=2, bos_token_id=None, eos_token_id=None)


@needs_kernels
@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "plain", "batch_size": 3, "repetition_penalty": 1.5},
        {"mode": "chain", "depth": 4, "lookup": True, "temperature": 0.8, "top_p": 0.9, "top_k": 5, "min_p": 0.05},
        {"mode": "dynamic_tree", "depth": 3, "nodes": 7, "branches": 3, "batch_size": 2},
        {"mode": "static_tree", "paths": [[0], [1], [1, 0]], "window": 5, "batch_size": 4},
        {"mode": "auto", "lookup": True},
        {"mode": "auto", "batch_size": 2, "temperature": 1.0},
    ],
    ids=str,
)
def test_replayed_rounds_draft_and_write_what_eager_ones_do(small, settings, monkeypatch, caplog):
    with_costs(monkeypatch, node=0.03, level=0.02)
    target = tiny.target(small, pack=True)
    head, prompts, replays = tiny.head(target), tiny.prompts(5, vocab=6), []

    def updates():
        found = Engine(target, head).stream(prompts, max_new_tokens=60, **settings)
        return [(u.index, u.token_ids, u.tree and u.tree.tokens[u.tree_index].tolist()) for u in found]

    replay = graphs._Tape.__call__
    monkeypatch.setattr(graphs._Tape, "__call__", lambda tape: replays.append(1) or replay(tape))
    found = updates()
    monkeypatch.setattr(Planner, "_new_graphs", lambda *_: None)
    expected = updates()
    if settings.get("lookup"):  # in a graph its branch is padded
        found, expected = ([update[:2] for update in each] for each in (found, expected))
    assert found == expected
    assert len(replays) > 20
    assert "runs without" not in caplog.text


@needs_kernels
def test_a_round_that_cannot_be_captured_runs_eagerly_and_says_so(small, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "bind", None)
    target = tiny.target(small, pack=True)
    found = Engine(target, tiny.head(target)).generate([1, 2], mode="chain", max_new_tokens=30)
    assert found.token_ids == tiny.greedy(small, [1, 2], 30)
    assert caplog.text.count("Decoding runs without CPU graphs, which is slower") == 1
