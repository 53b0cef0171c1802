"""Files that a release saved must open in every later one. Never rewrite released/: add a folder beside it.

released/v1 holds a random target of two layers, a head of each kind with the logits that it gave, a store,
and a run that was stopped after 2 of its 4 steps, with the losses of the unbroken run.

released/v2 holds such a run with its own store, its head, an evaluation of that head and a report, all from 0.2.0.
None of those files has the target's identity.
"""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from eagle import DataConfig, DecodeConfig, Engine, PromptsConfig, TrainConfig, evaluate, train
from eagle.checkpoints import Checkpoint
from eagle.checkpoints.export import export
from eagle.cli import main
from eagle.data.store import Store
from eagle.studies.report import report
from eagle.target import Target
from tests import tiny

V1 = Path(__file__).parent / "released" / "v1"
V2 = V1.with_name("v2")
RUN = TrainConfig(max_steps=4, batch_tokens=64, precision="float32", evaluations=1, unroll=2, learning_rate=0.01)


@pytest.fixture
def target():
    return Target(AutoModelForCausalLM.from_pretrained(V1 / "target"), tiny.tokenizer(), name="tiny")


@pytest.mark.parametrize("name", ["eagle1", "eagle1-narrow", "eagle3", "eagle3-narrow"])
def test_a_version_1_head_gives_the_logits_that_it_gave(target, name):
    head = Checkpoint(V1 / name).load(target)
    batch = tiny.packed(target, head, [list(range(40, 48))])
    logits = head.logits(head.unroll(batch, 3))[:, 3]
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


def test_a_version_2_run_continues_with_its_own_store_but_not_on_another_target(target, tmp_path):
    run = shutil.copytree(V2 / "run", tmp_path / "run")
    data = DataConfig(limit=3, heldout=1, max_length=40, max_new_tokens=8)
    settings = replace(RUN, evaluations=2, unroll=None)
    other = tiny.shake(AutoModelForCausalLM.from_pretrained(V1 / "target"))
    with pytest.raises(ValueError, match="has other weights"):
        train(run, Target(other, tiny.tokenizer(), name="tiny"), data=data, train=settings)
    train(run, target, data=data, train=settings)
    losses = [json.loads(line)["loss"] for line in (run / "train_log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads((V2 / "losses.json").read_text()), rel=1e-4)
    assert [path.name for path in (run / "state").iterdir()] == ["000001"]


def test_a_released_evaluation_and_report_are_recognised_and_kept(target, tmp_path):
    run, reported = (shutil.copytree(V2 / name, tmp_path / name) for name in ("run", "report"))
    export(run, "vllm", tmp_path / "out", str(V1 / "target"), run / "metrics.json")
    with pytest.raises(ValueError, match="not measured with this head"):
        export(V1 / "eagle3", "vllm", tmp_path / "other", str(V1 / "target"), run / "metrics.json")
    engine = Engine(target, Checkpoint(run).load(target), DecodeConfig(mode="chain", depth=1, max_new_tokens=4))
    evaluate(engine, PromptsConfig(path=str(run / "store")), run)
    report(run, reported)
    for name in ("run/metrics.json", "run/generations.jsonl", "report/report.md", "report/report.csv"):
        assert (tmp_path / name.replace("/", "/earlier-1/")).read_bytes() == (V2 / name).read_bytes()


def test_a_sweep_gives_its_folders_the_names_that_0_2_0_gave_them(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(stock, "tiny")
    for module in ("eagle.target.lazy", "eagle.training.job"):  # the folder's absolute path is part of the names
        monkeypatch.setattr(f"{module}.canonical_name", lambda settings: settings.name)
    data = ["data.limit=2", "data.heldout=1", "data.max_new_tokens=4"]
    others = ["train.max_steps=1", "prompts.limit=1", "decode.max_new_tokens=2"]
    main(["sweep", "target.name=tiny", "target.device=cpu", *data, *others, "out=out"])
    names = {path.name for path in (tmp_path / "out").glob("*-*")}
    assert names == {"store-da3d05ec52", "head-a79f6d8918", "point-c175108cfe"}


def test_a_targets_identity_is_what_earlier_files_record(target):
    assert asdict(target.identity) == json.loads((V2.with_name("identity.json")).read_text())
