"""Files that a release saved must open in every later one. Never rewrite released/: add a folder beside it.

released/v1 holds a random target of two layers, a head of each kind with the logits that it gave, a store,
and a run that was stopped after 2 of its 4 steps, with the losses of the unbroken run.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from eagle import DataConfig, TrainConfig, train
from eagle.data.store import Store
from eagle.heads import Checkpoint
from eagle.target import Target
from eagle.training.objective import unroll
from tests import tiny

V1 = Path(__file__).parent / "released" / "v1"
RUN = TrainConfig(max_steps=4, batch_tokens=64, precision="float32", evaluations=1, unroll=2, learning_rate=0.01)


@pytest.fixture
def target():
    return Target(AutoModelForCausalLM.from_pretrained(V1 / "target"), tiny.tokenizer(), name="tiny")


@pytest.mark.parametrize("name", ["eagle1", "eagle1-narrow", "eagle3", "eagle3-narrow"])
def test_a_version_1_head_gives_the_logits_that_it_gave(target, name):
    head = Checkpoint(V1 / name).load(target)
    batch = tiny.packed(target, head, [list(range(40, 48))])
    logits = head.logits(unroll(head, batch, batch.features, 3))[:, 3]
    torch.testing.assert_close(logits, load_file(V1 / "logits.safetensors")[name], atol=1e-4, rtol=1e-4)


def test_a_version_1_store_holds_the_targets_features(target):
    store = Store(V1 / "store")
    assert (len(store.train), len(store.heldout), store.taps) == (3, 1, [0, 1, 2])
    sample = store.train.read(2, [1])
    stock = AutoModelForCausalLM.from_pretrained(V1 / "target")
    expected = stock(torch.tensor([sample.tokens[:-1]]), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(sample.features.float(), expected, atol=1e-3, rtol=1e-2)


def test_a_version_1_run_continues_as_it_would_have(target, tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    train(tmp_path / "run", target, data=DataConfig(path=str(V1 / "store")), train=RUN)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run" / "train_log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(load_file(V1 / "logits.safetensors")["losses"].tolist(), rel=1e-4)


def test_a_version_1_run_keeps_that_releases_defaults_through_later_checkpoints(target, tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    unset, file = {"unroll": None, "learning_rate": None}, next((tmp_path / "run").glob("state/*/progress.json"))
    saved = json.loads(file.read_text())
    saved["settings"]["train"] |= unset
    file.write_text(json.dumps(saved))
    for steps in (4, 6):
        result = train(
            tmp_path / "run",
            target,
            data=DataConfig(path=str(V1 / "store")),
            train=replace(RUN, **unset, max_steps=steps),
        )
        (state,) = (json.loads(path.read_text()) for path in (tmp_path / "run").glob("state/*/progress.json"))
        assert (result.progress.step, state["recipe"]["unroll"], state["recipe"]["learning_rate"]) == (steps, 3, 3e-3)
