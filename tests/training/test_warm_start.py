"""A run that starts from a head never ends with a worse one."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import DataConfig, TrainConfig, train
from eagle.checkpoints import Checkpoint
from eagle.checkpoints.export import export
from eagle.training import best

SHORT = TrainConfig(max_steps=4, batch_tokens=200, precision="float32", evaluations=2)


@pytest.fixture(scope="module")
def data(trained):
    return DataConfig(path=str(trained / "store"), limit=16)


def weights(run):
    return load_file(run / "head" / "model.safetensors")


def scores(run):
    lines = map(json.loads, (run / "train_log.jsonl").read_text().splitlines())
    return {line["step"]: line["heldout_acceptance_length"] for line in lines if "heldout_acceptance_length" in line}


def test_the_starting_head_is_measured_at_step_0_and_kept_when_training_harms_it(target, trained, data, tmp_path):
    start = Checkpoint(trained).record["heldout"]["acceptance_length"]
    harmful = replace(SHORT, learning_rate=0.1)
    for steps in (4, 6):  # it also outlasts a continued run
        result = train(tmp_path, target, data=data, train=replace(harmful, max_steps=steps), checkpoint=trained)
        assert result.progress.best == scores(tmp_path)[0] == pytest.approx(start)
        assert result.progress.acceptance < start
        torch.testing.assert_close(weights(tmp_path), weights(trained), atol=0, rtol=0)
    assert list(scores(tmp_path)) == [0, 2, 4, 6]


@pytest.mark.parametrize(("measured", "kept"), [((1.5, 1.5, 1.4), 0), ((1.5, 1.6, 1.4), 2), ((1.5, 1.6, 1.6), 4)])
def test_training_has_to_beat_the_starting_head(target, trained, data, tmp_path, monkeypatch, measured, kept):
    remaining = iter(measured)
    monkeypatch.setattr(best, "heldout_acceptance", lambda *_: next(remaining))
    result = train(tmp_path, target, data=data, train=SHORT, checkpoint=trained)
    assert Checkpoint(result.head).record["recipe"]["steps"] == kept


def test_the_default_rate_is_gentler_and_the_card_names_every_head_before(
    target, target_folder, trained, data, tmp_path
):
    train(tmp_path / "fresh", target, data=data, train=SHORT)
    train(tmp_path / "second", target, data=data, train=replace(SHORT, learning_rate=0.1), checkpoint=trained)
    train(tmp_path / "third", target, data=data, train=SHORT, checkpoint=tmp_path / "second")
    rates = [Checkpoint(tmp_path / name).record["recipe"]["learning_rate"] for name in ("fresh", "second", "third")]
    assert rates == pytest.approx([1.5e-3, 0.1, 1.5e-4])
    export(tmp_path / "third", "vllm", tmp_path / "out", target_folder)
    origins = [line for line in (tmp_path / "out" / "README.md").read_text().splitlines() if "started from" in line]
    recipe = Checkpoint(trained).record["recipe"]
    assert origins == [
        f"- started from: the checkpoint {tmp_path / 'second'}, trained for 0 steps on 0 tokens",
        f"- started from: the checkpoint {trained}, trained for {recipe['steps']} steps on {recipe['tokens']:,} tokens",
    ]


def test_a_checkpoint_without_the_frozen_output_layer_continues_as_a_whole_one_does(target, trained, data, tmp_path):
    for name in ("whole", "without"):
        train(tmp_path / name, target, data=data, train=SHORT, checkpoint=trained)
    (state,) = tmp_path.glob("without/state/*/model.safetensors")
    tensors = load_file(state)
    del tensors["head.lm_head.weight"]  # 0.2.0 used the target's where the two were equal
    save_file(tensors, state)
    longer = replace(SHORT, max_steps=6)
    results = [
        train(tmp_path / name, target, data=data, train=longer, checkpoint=trained) for name in ("whole", "without")
    ]
    assert results[0].progress.loss == results[1].progress.loss
