"""Real processes: ranks, kills and trackers."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from eagle.cli import main
from eagle.data.store import Store
from tests import tiny
from tests.processes import QUICK, ROOT, kill_when, run, run_ranks, start

SCRIPT = ROOT / "train" / "train.py"
TRAIN = [*QUICK, "train.batch_tokens=200", "train.precision=float32", "train.evaluations=1", "train.learning_rate=1e-3"]


def weights(run):
    return load_file(run / "head" / "model.safetensors")


def log(run, key):
    return [json.loads(line)[key] for line in (run / "train_log.jsonl").read_text().splitlines()]


def contents(folder):
    store = Store(folder)
    return [[load_file(path) for path in split.paths] for split in (store.train, store.heldout)]


@pytest.mark.parametrize("launcher", [None, "zero2.yaml"], ids=["DDP", "DeepSpeed"])
def test_two_ranks_end_with_the_weights_of_one_process(trained, tmp_path, launcher):
    common = [*TRAIN, f"data.path={trained / 'store'}", "head.hidden_size=32", "train.gradient_checkpointing=true"]
    for steps in (5, 8):  # the second pass extends the run, so the ranks also load their saved state
        main(["train", *common, f"train.max_steps={steps}", "train.accumulation=4", f"out={tmp_path / 'one'}"])
        run_ranks(
            SCRIPT,
            *common,
            f"train.max_steps={steps}",
            "train.accumulation=2",
            f"out={tmp_path / 'two'}",
            launcher=launcher,
        )
    assert log(tmp_path / "two", "tokens") == log(tmp_path / "one", "tokens")
    assert log(tmp_path / "two", "loss") == pytest.approx(log(tmp_path / "one", "loss"), rel=1e-5)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=0)
    assert bool(list((tmp_path / "two").rglob("zero_pp_rank_1*"))) == bool(launcher)


POISONED = """
import os
from eagle.cli import main
from eagle.training.objective import Objective

forward, calls = Objective.forward, []

def poisoned(self, batch, seed):
    calls.append(self.dtype)
    assert str(self.dtype) == "torch.bfloat16" and str(self.head.dtype) == "torch.float32"
    loss = forward(self, batch, seed)
    return loss + (self.head.fc.weight * 0).sum().sqrt() if len(calls) == 2 and os.environ["RANK"] == "1" else loss

Objective.forward = poisoned
main()
"""


def test_deepspeed_in_mixed_precision_drops_a_step_that_one_rank_spoils(trained, tmp_path):
    (tmp_path / "poisoned.py").write_text(POISONED)
    arguments = [
        "train",
        *QUICK,
        f"data.path={trained / 'store'}",
        "train.batch_tokens=1",
        "train.max_steps=3",
        "train.evaluations=1",
    ]
    run_ranks(
        "--mixed_precision", "bf16", tmp_path / "poisoned.py", *arguments, f"out={tmp_path}", launcher="zero2.yaml"
    )
    assert [loss is None for loss in log(tmp_path, "loss")] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_run_killed_outright_ends_with_the_weights_of_an_unbroken_one(trained, tmp_path):
    common = ["train", *TRAIN, f"data.path={trained / 'store'}", "train.max_steps=100", "train.save_minutes=0.001"]
    main([*common, f"out={tmp_path / 'whole'}"])
    broken = tmp_path / "broken"
    kill_when(start(*common, f"out={broken}"), lambda: (broken / "state" / "000002").exists())
    assert len(log(broken, "step")) < 100
    main([*common, f"out={broken}"])
    torch.testing.assert_close(weights(broken), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert log(broken, "loss") == log(tmp_path / "whole", "loss")


def test_a_killed_capture_and_one_on_two_ranks_end_with_the_store_of_an_unbroken_one(target_folder, tmp_path):
    common = ["capture", *QUICK, f"target.name={target_folder}", "data.limit=40", "data.shard_rows=4", "data.heldout=2"]
    common += ["data.max_new_tokens=16", "data.max_length=96", "data.temperature=0.7"]
    main([*common, f"out={tmp_path / 'whole'}"])
    broken = tmp_path / "broken"
    kill_when(start(*common, f"out={broken}"), (broken / "shard-000002.safetensors").exists)
    assert not (broken / "shard-000009.safetensors").exists()
    kept = (broken / "shard-000001.safetensors").stat().st_mtime_ns
    main([*common, f"out={broken}"])
    assert (broken / "shard-000001.safetensors").stat().st_mtime_ns == kept
    run_ranks("-m", "eagle.cli", *common, f"out={tmp_path / 'ranks'}")
    for folder in (broken, tmp_path / "ranks"):
        torch.testing.assert_close(contents(folder), contents(tmp_path / "whole"), atol=0, rtol=0)


def test_tensor_parallel_ranks_capture_train_online_and_decode_as_one_process_does(stock, target_folder, tmp_path):
    (tmp_path / "chats.txt").write_text("".join(f"question {n}\n" for n in range(10)))
    common = [
        *QUICK,
        f"target.name={target_folder}",
        "data.max_new_tokens=12",
        "data.dtype=float32",
        f"data.path={tmp_path / 'chats.txt'}",
    ]
    demo = [
        "demo",
        *common,
        *TRAIN[2:],
        "head=eagle1",
        "train.max_steps=4",
        "train.minutes=null",
        "prompts.limit=2",
        "decode.max_new_tokens=12",
    ]
    for name, command in (("capture", ["capture", *common]), ("demo", demo)):
        main([*command, f"out={tmp_path / name / 'one'}"])
        run_ranks("-m", "eagle.cli", *command, "target.tensor_parallel=2", f"out={tmp_path / name / 'two'}")
    torch.testing.assert_close(
        contents(tmp_path / "capture" / "two"), contents(tmp_path / "capture" / "one"), atol=1e-4, rtol=1e-4
    )
    assert log(tmp_path / "demo" / "two", "loss") == pytest.approx(log(tmp_path / "demo" / "one", "loss"), rel=1e-4)
    lines = [json.loads(line) for line in (tmp_path / "demo" / "two" / "generations.jsonl").read_text().splitlines()]
    assert [line["token_ids"] for line in lines] == [tiny.greedy(stock, line["prompt_ids"], 12) for line in lines] != []
    with pytest.raises(
        SystemExit, match="tensor_parallel=4 does not divide the target's num_key_value_heads, which is 2"
    ):
        main(["capture", *common, "target.tensor_parallel=4", f"out={tmp_path / 'bad'}"])


def test_an_offline_wandb_run_holds_the_logged_values_and_continues_with_its_training_run(trained, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    arguments = ["train", *TRAIN, f"data.path={trained / 'store'}", "tracker=wandb", f"out={tmp_path}"]
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG")}
    for steps in (3, 5):
        run(*arguments, f"train.max_steps={steps}", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **folders)
    files, losses = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")), []
    for file in files:
        data, at = file.read_bytes(), 7
        while at + 7 <= len(data):  # each record has a checksum, a length and a type before it
            size = int.from_bytes(data[at + 4 : at + 6], "little")
            items = Record.FromString(data[at + 7 : at + 7 + size]).history.item
            losses += [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]
            at += 7 + size
    assert losses == log(tmp_path, "loss")
    assert len(losses) == 5
    assert len({file.name for file in files}) == 1  # which holds the run's id


SIGNALLED = """
import os, signal
from eagle.training import loop

schedule = loop.learning_rate_factor

def signalled(progress, train):
    with open(os.environ["STEPS"], "a") as steps:
        print(progress.step, file=steps)
    if progress.step in (1, 3):  # what Slurm sends before it preempts a job, and before its time limit
        os.kill(os.getpid(), {1: signal.SIGTERM, 3: signal.SIGUSR2}[progress.step])
    return schedule(progress, train)

loop.learning_rate_factor = signalled
"""


def test_under_submitit_a_run_is_saved_requeued_and_continued(trained, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SIGNALLED)
    arguments = ["train", "-m", *TRAIN, f"data.path={trained / 'store'}", "train.max_steps=6", f"out={tmp_path}"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    run(*arguments, "hydra/launcher=submitit_local", PYTHONPATH=path, STEPS=str(tmp_path / "steps"))
    assert (tmp_path / "steps").read_text().split() == list("012345")  # none is lost, so none is taken twice
    assert log(tmp_path / "0", "step") == [1, 2, 3, 4, 5, 6]
    assert next(tmp_path.glob(".submitit/*/*_log.out")).read_text().count("Starting with JobEnvironment") == 2


def test_a_refusal_reaches_every_rank(trained, tmp_path):
    (tmp_path / "run.json").write_text("mine")
    with pytest.raises(AssertionError) as failure:
        run_ranks(SCRIPT, *TRAIN, f"data.path={trained / 'store'}", f"out={tmp_path}")
    assert f"error: {tmp_path} already holds a run.json" in str(failure.value)
    assert "[rank1]" not in str(failure.value)  # the prefix of a traceback


def test_tensorboard_gets_the_logged_values_and_by_default_no_tracker_runs(trained, tmp_path):
    main(
        [
            "train",
            *TRAIN,
            f"data.path={trained / 'store'}",
            "train.max_steps=3",
            "tracker=tensorboard",
            f"out={tmp_path}",
        ]
    )
    events = EventAccumulator(str(tmp_path / "drafthead")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(log(tmp_path, "loss"))
    assert {path.name for path in trained.iterdir()} == {"head", "state", "store", "run.json", "train_log.jsonl"}
