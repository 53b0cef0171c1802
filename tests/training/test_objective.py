import copy
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from eagle import DataConfig, TrainConfig
from eagle.attention import UnrollAttention
from eagle.backends.training import speed_up_linear_layers
from eagle.checkpoints import save_head
from eagle.data.capture import capture
from eagle.training import objective as objective_module
from eagle.training.batches import Loader
from eagle.training.heldout import replay
from eagle.training.losses import LOSSES
from eagle.training.muon import orthogonalise
from eagle.training.objective import Objective
from eagle.training.recipe import resolve_recipe
from tests import paper, tiny

TEXTS, STARTS = [list(range(10, 18)), list(range(30, 45)), [7, 8, 9]], [4, 9, 2]
TOKEN_LOSSES = {name: loss.function for name, loss in LOSSES.entries.items() if loss.on == "tokens"}


def objective(head, target, **settings):
    return Objective(head, target, resolve_recipe(TrainConfig(**{"noise": 0} | settings), head.arch), torch.float32)


def gradients(module, loss):
    return torch.autograd.grad(loss, [parameter for parameter in module.parameters() if parameter.requires_grad])


def test_each_label_meets_the_right_feature_and_token_at_every_depth_and_never_crosses_a_sample(stock, target):
    head = tiny.head(target)
    batch = tiny.packed(target, head, [TEXTS[0], [20, 21, 22, 23]], [4, 1])
    rows, exists = batch.draft_starts(3)
    labels = batch.tokens[batch.labelled].tolist()
    assert labels == [14, 15, 16, 17, 22, 23]
    for step, firsts in enumerate([[12, 13, 14, 15, 20, 21], [11, 12, 13, 14, None, 20], [10, 11, 12, 13, None, None]]):
        for label, first, row, there in zip(labels, firsts, rows[step], exists[step], strict=True):
            assert there == (first is not None)
            if there:  # the draft starts from the feature of token `first`, and last read the token before the label
                text = list(range(first // 10 * 10, first + 1))
                states = stock(torch.tensor([text]), output_hidden_states=True).hidden_states
                torch.testing.assert_close(batch.features[row, :64], states[2][0, -1], atol=1e-4, rtol=0)
                assert batch.tokens.roll(-step)[row] == label - 1


def test_eagle3s_loss_is_the_papers_soft_cross_entropy_over_the_draft_vocabulary(stock, target, tmp_path):
    head = tiny.head(target, draft_vocab_size=40)
    save_head(head, target, tmp_path)
    weights, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    expected = 0
    for text, start in zip(TEXTS, STARTS, strict=True):
        teacher = stock(torch.tensor([text])).logits[0][:, weights["t2d"]].softmax(-1)
        for label in range(start, len(text)):
            for step in range(min(3, label - 1)):
                logits = paper.draft_logits(weights, config, stock, text[: label - step], text[label - step : label])[
                    -1
                ]
                expected += 0.8**step * F.cross_entropy(logits, teacher[label - 1])
    torch.testing.assert_close(
        objective(head, target, unroll=3)(tiny.packed(target, head, TEXTS, STARTS)), expected, rtol=1e-4, atol=0
    )


def test_eagle1s_loss_is_regression_plus_a_tenth_of_soft_cross_entropy(stock, target):
    head = tiny.head(target, kind="eagle1")
    batch, own = tiny.packed(target, head, TEXTS[:1], [4]), stock(torch.tensor(TEXTS[:1]), output_hidden_states=True)
    predicted = head.unroll(batch, 1)[0, 2:6]
    regression = F.smooth_l1_loss(predicted, own.hidden_states[-1][0, 3:7])
    expected = regression + 0.1 * F.cross_entropy(stock.lm_head(predicted), own.logits[0, 3:7].softmax(-1))
    torch.testing.assert_close(objective(head, target)(batch) / 4, expected, rtol=1e-4, atol=0)
    assert objective(head, target, noise=0.2)(batch, 1) != objective(head, target, noise=0.2)(batch, 2)


def test_step_weights_set_the_unroll_and_weigh_its_steps(target):
    head = tiny.head(target)
    batch = tiny.packed(target, head, TEXTS, STARTS)
    first, both, second = (objective(head, target, step_weights=weights)(batch) for weights in ([1], [1, 0.5], [0, 2]))
    torch.testing.assert_close(both, first + second / 4)


def test_token_losses_have_their_textbook_values():
    q, p = torch.tensor([0.5, 0.25, 0.25]), torch.tensor([0.2, 0.8, 0.0])
    kl, weight = 0.2 * torch.tensor(0.4).log() + 0.8 * torch.tensor(3.2).log(), torch.tensor(-3 * 0.45).exp()
    expected = {
        "soft_ce": 1.8 * 0.693147,
        "kl": kl,
        "tv": 0.55,
        "lk": weight * kl + (1 - weight) * 0.55,
        "greedy_ce": 1.386294,
    }
    assert {name: loss(q.log(), p).item() for name, loss in TOKEN_LOSSES.items()} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-5
    )


@pytest.mark.parametrize("loss", TOKEN_LOSSES)
@pytest.mark.parametrize(
    "settings",
    [{"kind": "eagle1", "hidden_size": 32}, {"hidden_size": 32, "draft_vocab_size": 40}, {"layers": 2}],
    ids=str,
)
def test_the_chunked_loss_has_the_value_and_gradients_of_the_plain_one(target, monkeypatch, settings, loss):
    monkeypatch.setitem(objective_module.CHUNK_LOGITS, "cpu", 4000)
    monkeypatch.setitem(objective_module.BLOCK_LOGITS, "cpu", 1600)
    head = tiny.head(target, **settings)
    chunked, batch = (
        objective(head, target, unroll=3, losses={loss: 2.0}),
        tiny.packed(target, head, [list(range(50)), *TEXTS]),
    )
    dense = [UnrollAttention(spec, batch.bounds) for spec in head.cache_specs()]
    logits, plain = head.logits(head.unroll(batch, 3, dense)), 0
    teacher = target.logits(batch.final)[:, head.target_ids()].softmax(-1)
    for step in range(3):
        rows = (batch.positions > step).nonzero()[:, 0]
        plain += 2 * 0.8**step * TOKEN_LOSSES[loss](logits[step, rows - step - 1].log_softmax(-1), teacher[rows]).sum()
    found = chunked(batch)
    torch.testing.assert_close(found, plain, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradients(head, found), gradients(head, plain), atol=2e-3, rtol=1e-3)


def test_no_tensor_is_as_large_as_length_times_vocabulary(monkeypatch):
    monkeypatch.setitem(objective_module.CHUNK_LOGITS, "cpu", 2**18)
    target = tiny.target(tiny.model(vocab_size=20000, num_hidden_layers=2, hidden_size=16))
    head, sizes = tiny.head(target, draft_vocab_size=20000), []
    module, batch = objective(head, target, unroll=2, train_output=True), tiny.packed(target, head, [list(range(500))])

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        module(batch).backward()
    assert 20000 < max(sizes) < 500 * 20000 / 10


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_packing_and_checkpointing_change_neither_loss_nor_gradient(target, layers):
    head = tiny.head(target, layers=layers)
    module, starts = objective(head, target, unroll=4), [4, 9, 99]  # the third sample has nothing supervised
    apart = sum(module(tiny.packed(target, head, [text], [start])) for text, start in zip(TEXTS, starts, strict=True))
    expected = (apart, gradients(head, apart))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in expected[1])
    for checkpointing in (False, True):
        for layer in head.layers:
            layer.checkpointing = checkpointing
        together = module(tiny.packed(target, head, TEXTS, starts))
        torch.testing.assert_close((together, gradients(head, together)), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_store_serves_every_head_with_the_loss_that_online_features_give(target, tmp_path, dtype):
    data = DataConfig(limit=4, heldout=0, max_new_tokens=12, max_length=64, dtype=dtype)
    stores = [capture(target, data, taps, tmp_path / str(len(taps))) for taps in ([2, 4, 5, 8], [])]
    assert stores[1].train.paths[0].stat().st_size < 3000
    for settings in (
        {"kind": "eagle1"},
        {"kind": "eagle1", "hidden_size": 16},
        {},
        {"hidden_size": 32, "taps": [2, 5]},
    ):
        head = tiny.head(target, **settings)
        offline, online = (
            objective(head, target)(Loader(s, target, head.arch.taps, 0).load(s.train, [2, 0, 3])) for s in stores
        )
        torch.testing.assert_close(offline, online, rtol=1e-5 if dtype == "float32" else 1e-4, atol=0)


def test_the_faster_products_have_the_gradients_of_torchs_own():
    torch.manual_seed(0)
    stock, x = torch.nn.Linear(12, 7, bias=False), torch.randn(1, 5, 24)[..., ::2].requires_grad_()
    fast = copy.deepcopy(stock)
    speed_up_linear_layers(fast)
    expected, found = (torch.autograd.grad(layer(x).mT.sin().sum(), [x, layer.weight]) for layer in (stock, fast))
    torch.testing.assert_close(found, expected)


def test_replay_skips_accepted_tokens_and_starts_each_answer_afresh():
    # Two answers, of 7 and 2 tokens. Rounds start at tokens 1 (takes 3), 4 (takes 1), 5 (takes 2) and 8.
    first = [False, True, True, True, False, True, True, True, True]
    second = [False, False, True, True, True, True, True, True, True]
    assert replay([first, second], [3, 4, 5, 6, 7, 8, 9, 20, 21]) == (7, 4)


def test_orthogonalising_keeps_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    matrix = torch.randn(30, 8) * torch.logspace(0, 1.5, 8)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalise(matrix) @ right.T
    assert (middle - torch.eye(8)).abs().max() < 0.35
    torch.testing.assert_close(middle, middle.diag().diag(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        ({}, {"losses": {"mse": 1}}, "some of soft_ce, kl, tv, lk"),
        ({"hidden_size": 32}, {"losses": {"regression": 1}}, "no output of the target's width"),
        ({"kind": "eagle1"}, {"train_output": True}, "an output layer of its own"),
    ],
)
def test_impossible_recipes_are_refused(target, head, settings, message):
    with pytest.raises(ValueError, match=message):
        resolve_recipe(replace(TrainConfig(), **settings), tiny.head(target, **head).arch)


def test_a_compiled_step_has_the_eager_gradients_and_compiles_once_for_all_lengths(target, monkeypatch, caplog):
    monkeypatch.setattr(objective_module, "speed_up_linear_layers", lambda _: None)  # as on a GPU
    head = tiny.head(target, draft_vocab_size=40)
    eager, compiled = (objective(head, target, unroll=3) for _ in range(2))
    compiled.compile_step(tiny.packed(target, head, [list(range(37)), *TEXTS]))
    assert "runs without" not in caplog.text
    batch = tiny.packed(target, head, [list(range(9, 90)), [4, 5, 6]])
    with torch.compiler.set_stance("fail_on_recompile"):
        found = gradients(head, compiled(batch))
    torch.testing.assert_close(found, gradients(head, eager(batch)), atol=2e-3, rtol=1e-3)
    assert "forward" not in vars(head)


def test_a_compiled_step_that_is_wrong_is_replaced(target, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *inputs: tree_map(torch.neg, function(*inputs)))
    head = tiny.head(target)
    module, batch = objective(head, target, unroll=1), tiny.packed(target, head, TEXTS)
    expected = module(batch)
    module.compile_step(batch)
    assert "Training runs without compiled layers and losses" in caplog.text
    assert module(batch) == expected
