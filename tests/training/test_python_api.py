"""`eagle.train` inside another program: its own loss, its callbacks, and what it leaves alone."""

import json
import os
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from eagle import DataConfig, HeadConfig, TargetConfig, TrainConfig, train
from eagle.errors import Refusal, UserError

SHORT = TrainConfig(max_steps=6, batch_tokens=200, precision="float32", evaluations=1)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@pytest.fixture(scope="module")
def data(trained):
    return DataConfig(path=str(trained / "store"), limit=16)


@pytest.fixture
def restored_handlers():
    before = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def log(run, key):
    return [json.loads(line)[key] for line in (run / "train_log.jsonl").read_text().splitlines()]


def last_weights(run):
    (state,) = (run / "state").iterdir()
    return load_file(state / "model.safetensors")


def stop_at(number):
    return lambda step: step.stop() if step.progress.step == number else None


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw():
    return random.random(), np.random.rand(), torch.rand(4).tolist()


def cross_entropy(log_q, p):
    return -(p * log_q).sum(-1)


def test_the_callers_signal_handlers_hear_their_signals_at_once_and_stay(target, data, tmp_path, restored_handlers):
    heard = []

    def handler(number, _):
        heard.append(number)

    def send_each(step):
        if step.progress.step == 2:
            for number in SIGNALS:
                os.kill(os.getpid(), number)
                assert heard[-1:] == [number]

    for number in SIGNALS:
        signal.signal(number, handler)
    result = train(tmp_path, target, data=data, train=SHORT, callbacks=[send_each])
    assert heard == list(SIGNALS)
    assert result.progress.finished
    assert [signal.getsignal(number) for number in SIGNALS] == [handler] * 4


def test_default_and_ignored_signals_are_as_they_were_afterwards(target, data, tmp_path, restored_handlers):
    handlers = [signal.default_int_handler, signal.SIG_DFL, signal.SIG_IGN, signal.SIG_DFL]
    for number, handler in zip(SIGNALS, handlers, strict=True):
        signal.signal(number, handler)
    train(tmp_path, target, data=data, train=SHORT)
    assert [signal.getsignal(number) for number in SIGNALS] == handlers


def test_the_callers_random_numbers_go_on_as_if_nothing_had_been_trained(target_folder, tmp_path):
    target = TargetConfig(target_folder, device="cpu")
    data = DataConfig(limit=4, heldout=1, max_new_tokens=8, max_length=64, temperature=0.7)
    # The first call loads the target and writes data. The second loads a checkpoint, which holds random states.
    for seed, callbacks in ((1, [stop_at(3)]), (2, [])):
        seed_everything(seed)
        expected = draw()
        seed_everything(seed)
        train(tmp_path, target, data=data, train=SHORT, callbacks=callbacks)
        assert draw() == expected
    assert log(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


def test_the_callers_seed_does_not_change_the_head(target, data, tmp_path):
    for seed in (1, 2):
        seed_everything(seed)
        train(tmp_path / str(seed), target, data=data, train=SHORT)
    torch.testing.assert_close(last_weights(tmp_path / "1"), last_weights(tmp_path / "2"), atol=0, rtol=0)


def test_a_given_loss_takes_the_place_of_the_default_and_is_what_the_head_learns_from(target, data, tmp_path):
    def greedy(log_q, p):
        return -(torch.nn.functional.one_hot(p.argmax(-1), p.shape[-1]) * log_q).sum(-1)

    train(tmp_path / "given", target, data=data, train=SHORT, loss=greedy)
    train(tmp_path / "named", target, data=data, train=replace(SHORT, losses={"greedy_ce": 1}))
    train(tmp_path / "default", target, data=data, train=SHORT)
    assert log(tmp_path / "given", "loss") == pytest.approx(log(tmp_path / "named", "loss"), rel=1e-4)
    assert log(tmp_path / "given", "loss") != pytest.approx(log(tmp_path / "default", "loss"), rel=1e-3)


def test_a_given_loss_is_added_to_those_that_the_settings_name(target, data, tmp_path):
    one_step = replace(SHORT, max_steps=1)
    train(tmp_path / "alone", target, data=data, train=one_step, loss=cross_entropy)
    train(tmp_path / "both", target, data=data, train=replace(one_step, losses={"soft_ce": 2}), loss=cross_entropy)
    assert log(tmp_path / "both", "loss") == pytest.approx([3 * log(tmp_path / "alone", "loss")[0]], rel=1e-5)


def test_a_run_continues_only_with_the_loss_that_it_began_with(target, data, tmp_path):
    train(tmp_path, target, data=data, train=SHORT, loss=cross_entropy, callbacks=[stop_at(2)])
    with pytest.raises(Refusal, match=r"train\.losses was \{'cross_entropy': 1\.0\}"):
        train(tmp_path, target, data=data, train=SHORT)
    assert train(tmp_path, target, data=data, train=SHORT, loss=cross_entropy).progress.step == 6


def test_a_loss_that_is_not_one_value_for_each_token_is_refused(target, data, tmp_path):
    with pytest.raises(UserError, match="must return one value for each step and token"):
        train(tmp_path, target, data=data, train=SHORT, loss=lambda log_q, p: cross_entropy(log_q, p).mean())


def test_a_callback_sees_every_step_and_what_it_adds_is_logged(target, data, tmp_path):
    seen = []

    def watch(step):
        seen.append((step.progress.step, step.record["loss"]))
        step.record["norm"] = step.head.fc.weight.detach().norm()

    train(tmp_path, target, data=data, train=SHORT, callbacks=[watch])
    assert seen == list(zip([1, 2, 3, 4, 5, 6], log(tmp_path, "loss"), strict=True))
    saved = load_file(tmp_path / "head" / "model.safetensors")
    assert log(tmp_path, "norm")[-1] == pytest.approx(saved["fc.weight"].norm().item())


def test_a_run_that_a_callback_stops_has_a_head_and_continues_exactly(target, data, tmp_path):
    head = HeadConfig("eagle1", hidden_size=32)  # this head draws noise
    train(tmp_path / "whole", target, head, data, SHORT)

    stopped = train(tmp_path / "broken", target, head, data, SHORT, callbacks=[stop_at(4)])
    assert (stopped.progress.step, stopped.progress.finished) == (4, False)
    assert (stopped.head / "model.safetensors").exists()

    seen = []
    train(tmp_path / "broken", target, head, data, SHORT, callbacks=[lambda step: seen.append(step.progress.step)])
    assert seen == [5, 6]
    assert log(tmp_path / "broken", "loss") == log(tmp_path / "whole", "loss")
    torch.testing.assert_close(last_weights(tmp_path / "broken"), last_weights(tmp_path / "whole"), atol=0, rtol=0)
