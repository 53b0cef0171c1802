"""Whole training runs in this process."""

import json
import os
import random
import signal
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from eagle import DataConfig, Engine, HeadConfig, TrainConfig, train
from eagle.checkpoints import Checkpoint
from eagle.data.capture import capture
from eagle.data.store import Store
from eagle.methods import AutoregressiveHead, derive_architecture, new_head
from eagle.methods.eagle3.priming import prime_attention
from eagle.training import best, loop
from eagle.training.objective import Objective
from eagle.training.recipe import resolve_recipe
from eagle.training.schedule import learning_rate_factor
from eagle.training.state import Progress
from tests import tiny
from tests.processes import default_ctrl_c

SHORT = TrainConfig(max_steps=12, batch_tokens=200, precision="float32", evaluations=1)


@pytest.fixture(scope="module")
def data(trained):
    return DataConfig(path=str(trained / "store"))


def weights(run):
    return load_file(run / "head" / "model.safetensors")


def log(run):
    return [json.loads(line) for line in (run / "train_log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "head",
    [HeadConfig(kind, hidden_size=width) for kind in ("eagle1", "eagle3") for width in (64, 32)],
    ids=lambda h: f"{h.kind}-{h.hidden_size}",
)
def test_a_head_that_memorised_an_answer_has_every_draft_accepted(target, tmp_path, head):
    (tmp_path / "one.txt").write_text("hello")
    data = DataConfig(path=str(tmp_path / "one.txt"), online=False, max_new_tokens=19, dtype="float32")
    settings = replace(
        SHORT, max_steps=200, batch_tokens=1, unroll=5, noise=0, learning_rate=5e-3, losses={"greedy_ce": 1}
    )
    result = train(tmp_path / "run", target, head, data, settings)
    generation = Engine(target, Checkpoint(result.head).load(target)).generate(
        "hello", mode="chain", depth=5, max_new_tokens=19
    )
    assert [round_.accepted for round_ in generation.rounds] == [5, 5, 5]


def test_held_out_acceptance_is_what_the_engine_gets_on_the_same_answers(target, trained, trained_head):
    split = Store(trained / "store").heldout
    engine, rounds = Engine(target, trained_head), []
    for sample in (split.read(index, ()) for index in range(len(split))):
        start = sample.mask.index(True)
        generation = engine.generate(
            sample.tokens[:start], mode="chain", depth=5, max_new_tokens=len(sample.tokens) - start
        )
        assert generation.token_ids == sample.tokens[start:]
        rounds += generation.rounds
    measured = 1 + sum(round_.accepted for round_ in rounds) / len(rounds)
    assert measured > 1.3
    assert Checkpoint(trained).record["heldout"]["acceptance_length"] == pytest.approx(measured, rel=1e-6)


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_the_same_call_continues_exactly(
    target, data, tmp_path, monkeypatch, number, optimiser
):
    head, settings = HeadConfig("eagle1", hidden_size=32), replace(SHORT, optimiser=optimiser)  # this head draws noise
    train(tmp_path / "whole", target, head, data, settings)

    def interrupt(progress, settings):
        if progress.step == 6:
            os.kill(os.getpid(), number)
        return learning_rate_factor(progress, settings)

    with default_ctrl_c(), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 7"):
        patch.setattr(loop, "learning_rate_factor", interrupt)
        train(tmp_path / "broken", target, head, data, settings)
    (tmp_path / "broken" / "state" / "000009").mkdir()  # a checkpoint that was never completed
    train(tmp_path / "broken", target, head, data, settings)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert [line | {"seconds": 0} for line in log(tmp_path / "broken")] == [
        line | {"seconds": 0} for line in log(tmp_path / "whole")
    ]


def test_a_finished_run_is_reused_or_extended_and_other_changes_are_refused_by_name(target, data, tmp_path):
    train(tmp_path, target, data=data, train=SHORT)
    before = (tmp_path / "head" / "model.safetensors").read_bytes()
    assert train(tmp_path, target, data=data, train=SHORT).progress.step == 12
    for changes, message in (
        ({"train": replace(SHORT, learning_rate=1e-4)}, r"train\.learning_rate was None and is now 0\.0001"),
        ({"train": replace(SHORT, max_steps=5)}, r"train\.max_steps was 12 and is now 5"),
        ({"head": HeadConfig(hidden_size=32)}, r"head\.hidden_size was None and is now 32"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data": DataConfig()}, r"data\.store was"),
    ):
        with pytest.raises(ValueError, match=message):
            train(tmp_path, target, **{"data": data, "train": SHORT} | changes)
    assert (tmp_path / "head" / "model.safetensors").read_bytes() == before
    train(tmp_path, target, data=data, train=replace(SHORT, max_steps=20))
    assert [line["step"] for line in log(tmp_path)] == list(range(1, 21))


def test_a_head_that_the_run_did_not_make_is_never_overwritten(target, data, tmp_path):
    (tmp_path / "head").mkdir()
    with pytest.raises(ValueError, match="already holds a head"):
        train(tmp_path, target, data=data, train=SHORT)


def test_a_store_from_another_target_is_refused(data, tmp_path):
    with pytest.raises(ValueError, match="has other weights"):
        train(tmp_path, tiny.target(tiny.model(seed=3)), data=data, train=SHORT)


def test_settings_that_a_store_has_already_fixed_are_refused_not_ignored(target, data, tmp_path):
    with pytest.raises(ValueError, match=r"data\.max_length=50 cannot change the store"):
        train(tmp_path, target, data=replace(data, max_length=50), train=SHORT)


def test_a_limit_takes_the_first_samples_of_a_store(target, data, tmp_path):
    samples = [Store(data.path).train.read(index, ()) for index in range(5)]
    supervised = [token for sample in samples for token, flag in zip(sample.tokens, sample.mask, strict=True) if flag]
    assert Store(data.path, 5).train.token_counts(tiny.VOCAB).tolist() == [
        supervised.count(n) for n in range(tiny.VOCAB)
    ]
    result = train(tmp_path, target, data=replace(data, limit=5), train=replace(SHORT, max_steps=None, epochs=2))
    assert result.progress.tokens == 2 * len(supervised)


def test_the_unroll_grows_in_equal_shares_of_the_run(target, data, tmp_path, monkeypatch):
    lengths, unroll = [], AutoregressiveHead.unroll
    monkeypatch.setattr(AutoregressiveHead, "unroll", lambda *given: lengths.append(given[2]) or unroll(*given))
    train(tmp_path, target, data=data, train=replace(SHORT, max_steps=6, unroll=4, unroll_start=2))
    assert lengths[:6] == [2, 2, 3, 3, 4, 4]


def test_a_random_output_layer_owes_nothing_to_the_target_and_is_trained(target, data, tmp_path):
    result = train(tmp_path, target, data=data, train=replace(SHORT, random_output=True))
    rows = torch.stack([weights(tmp_path)["lm_head.weight"].flatten(), target.output.weight.flatten()])
    assert rows.corrcoef()[0, 1].abs() < 0.2
    assert Checkpoint(result.head).record["recipe"]["train_output"]


def test_a_primed_head_copies_from_its_context_before_any_training():
    target, text = (
        tiny.target(tiny.model(hidden_size=256, num_hidden_layers=2)),
        random.Random(0).sample(range(256), 30) * 2,
    )
    shares = []
    for primed in (False, True):
        torch.manual_seed(0)
        head = new_head(derive_architecture(HeadConfig(), target.config), target)
        if primed:
            prime_attention(
                head, tiny.packed(target, head, [[1, 2, *prompt] for prompt in tiny.prompts(40, longest=100)])
            )
        objective = Objective(head, target, resolve_recipe(TrainConfig(), head.arch), torch.float32)
        shares.append(objective.correct(tiny.packed(target, head, [text], [32]), 1).float().mean())
    assert shares[0] < 0.1 < 0.5 < shares[1]


def test_the_best_head_is_kept_rather_than_the_last(target, data, tmp_path, monkeypatch):
    scores, seen = iter([1.2, 1.9, 1.5, 1.4]), []

    def scripted(objective, *_):
        seen.append(objective.head.fc.weight.detach().clone())
        return next(scores)

    monkeypatch.setattr(best, "heldout_acceptance", scripted)
    assert train(tmp_path, target, data=data, train=replace(SHORT, evaluations=4)).progress.best == 1.9
    assert [torch.equal(weights(tmp_path)["fc.weight"], weight) for weight in seen] == [False, True, False, False]


def test_a_non_finite_step_never_reaches_the_weights(target, data, tmp_path, monkeypatch):
    forward, seen = Objective.forward, []

    def poisoned(self, batch, seed):
        seen.append(self.head.fc.weight.detach().clone())
        loss = forward(self, batch, seed)
        # The loss stays finite; only its gradient is not.
        return loss + (self.head.fc.weight * 0).sum().sqrt() if len(seen) == 3 or len(seen) > 12 else loss

    monkeypatch.setattr(Objective, "forward", poisoned)
    assert train(tmp_path / "once", target, data=data, train=SHORT).progress.skipped == 1
    assert [torch.equal(a, b) for a, b in pairwise(seen[:5])] == [False, False, True, False]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "once").values())
    with pytest.raises(ValueError, match="20 steps in a row were not finite"):
        train(tmp_path / "always", target, data=data, train=replace(SHORT, max_steps=50))


def test_in_bf16_master_weights_stay_fp32_and_every_trained_tensor_moves(target, data, tmp_path):
    head, settings = (
        HeadConfig(hidden_size=32),
        replace(SHORT, max_steps=3, batch_tokens=1, precision="bfloat16", learning_rate=1e-4, prime=False),
    )
    train(tmp_path, target, head, data, settings)
    train(tmp_path, target, head, data, replace(settings, max_steps=6))
    torch.manual_seed(0)
    start = new_head(derive_architecture(head, target.config), target).state_dict()
    for name, tensor in Checkpoint(tmp_path).read(target.config)[1].items():
        if name != "d2t":
            assert tensor.dtype == torch.float32
            assert 0 < (tensor - start[name]).abs().max() < 1e-3, name


def test_accumulated_batches_give_the_step_of_one_large_batch(target, tmp_path):
    data = DataConfig(limit=4, heldout=0, max_new_tokens=12, max_length=64, dtype="float32")
    data = DataConfig(path=str(capture(target, data, [2, 4, 5, 8], tmp_path / "store").folder))
    train(tmp_path / "large", target, data=data, train=replace(SHORT, max_steps=3, batch_tokens=1000))
    train(tmp_path / "small", target, data=data, train=replace(SHORT, max_steps=3, batch_tokens=1, accumulation=4))
    assert [line["loss"] for line in log(tmp_path / "small")] == pytest.approx(
        [line["loss"] for line in log(tmp_path / "large")], rel=1e-4
    )


def test_a_warm_start_keeps_the_heads_vocabulary_and_weights(target, data, tmp_path):
    train(tmp_path / "first", target, HeadConfig(draft_vocab_size=20), data, SHORT)
    (tmp_path / "other.txt").write_text("zyxwvut srqponm ZYXWV\n")
    other = DataConfig(path=str(tmp_path / "other.txt"), answers="keep")
    train(tmp_path / "fresh", target, HeadConfig(draft_vocab_size=20), other, replace(SHORT, max_steps=1))
    train(
        tmp_path / "warm",
        target,
        data=other,
        train=replace(SHORT, max_steps=1, learning_rate=1e-5),
        checkpoint=tmp_path / "first",
    )
    first, fresh, warm = (weights(tmp_path / name) for name in ("first", "fresh", "warm"))
    assert not torch.equal(fresh["d2t"], first["d2t"])
    torch.testing.assert_close(warm, first, atol=1e-4, rtol=0)
    assert not torch.equal(warm["fc.weight"], first["fc.weight"])
    with pytest.raises(ValueError, match="keeps its architecture"):
        train(tmp_path / "bad", target, HeadConfig(hidden_size=32), other, SHORT, checkpoint=tmp_path / "first")


def test_training_leaves_a_tied_target_unchanged(tmp_path):
    stock = tiny.model(tie_word_embeddings=True)
    target, data = tiny.target(stock), DataConfig(limit=4, heldout=0, max_new_tokens=8, max_length=64)
    train(tmp_path, target, HeadConfig(draft_vocab_size=64), data, replace(SHORT, train_output=True))
    torch.testing.assert_close(target.model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert json.loads((tmp_path / "head" / "config.json").read_text())["tie_word_embeddings"] is False


def test_the_schedule_is_fitted_to_whichever_limit_is_nearest():
    settings = TrainConfig(max_steps=100, minutes=10, warmup=0.1)
    rates = [
        learning_rate_factor(Progress(step=step, seconds=seconds), settings)
        for step, seconds in ((0, 0), (10, 1), (55, 1), (10, 330), (100, 1))
    ]
    assert rates == pytest.approx([0.1, 1, 0.5, 0.5, 0])
