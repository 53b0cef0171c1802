"""No command touches a file that it did not make, shares its folder with another, or loses a finished result."""

import csv
import json
import os
import random
import re
import resource
import shutil
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from eagle import DataConfig, Engine, PromptsConfig, TrainConfig, evaluate, train
from eagle.cli import main
from eagle.data.sources import digest
from eagle.outputs import claim
from eagle.studies.report import report
from eagle.training import best, loop
from tests.processes import QUICK, default_ctrl_c, refusal, snapshot, start

DATA = ["data.limit=4", "data.heldout=1", "data.max_new_tokens=4", "data.max_length=64"]
TRAIN = ["train.max_steps=2", "train.precision=float32"]
EVAL = ["prompts.limit=1", "decode=chain", "decode.max_new_tokens=4"]
SHORT = TrainConfig(max_steps=8, batch_tokens=200, precision="float32", evaluations=4)


@pytest.fixture(scope="module")
def commands(target_folder, trained):
    target = [*QUICK, f"target.name={target_folder}"]
    return {
        "capture": ["capture", *target, *DATA],
        "train": ["train", *target, *DATA, *TRAIN],
        "wandb": ["train", *target, *DATA, *TRAIN, "tracker=wandb"],
        "demo": ["demo", *target, *DATA, *TRAIN, *EVAL],
        "sweep": ["sweep", *target, *DATA, *TRAIN, *EVAL],
        "eval": ["eval", *QUICK, f"checkpoint={trained}", *EVAL],
        "report": ["report", f"runs={trained}"],
        "export": ["export", f"checkpoint={trained}"],
    }


@pytest.fixture(scope="module")
def data(trained):
    return DataConfig(path=str(trained / "store"))


def put(path, text='{"mine": true}\n'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(autouse=True)
def ctrl_c():
    with default_ctrl_c():
        yield


def head_of(run):
    return (run / "head" / "model.safetensors").read_bytes()


def script_scores(monkeypatch, *scores):
    remaining = iter(scores)
    monkeypatch.setattr(best, "heldout_acceptance", lambda *_: next(remaining))


def stop_after(monkeypatch, step):
    """Ctrl-C arrives during this step."""
    schedule = loop.learning_rate_factor

    def interrupt(progress, settings):
        if progress.step == step - 1:
            os.kill(os.getpid(), signal.SIGINT)
        return schedule(progress, settings)

    monkeypatch.setattr(loop, "learning_rate_factor", interrupt)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("capture", name) for name in ("heldout.jsonl", "store.json", "rejects.txt", "shard-000000.safetensors")),
        *(("train", name) for name in ("run.json", "train_log.jsonl", "head/config.json", "store/heldout.jsonl")),
        ("wandb", "wandb/debug.log"),
        *(("demo", name) for name in ("metrics.json", "run.json")),
        *(("eval", name) for name in ("metrics.json", "generations.jsonl")),
        *(("report", name) for name in ("report.md", "report.csv", "learning.png", "depth.pdf")),
        ("sweep", "multirun.yaml"),
        ("export", "README.md"),
    ],
)
def test_a_users_file_in_the_way_is_refused_by_name(commands, tmp_path, capsys, command, name):
    put(tmp_path / name)
    line = refusal([*commands[command], f"out={tmp_path}"], tmp_path, capsys)
    assert command == "export" or any(f"holds a {part} that" in line for part in Path(name).parts)
    assert "use another out" in line
    assert (tmp_path / name).read_text() == '{"mine": true}\n'


def test_a_users_other_files_outlive_any_order_of_commands(commands, tmp_path):
    names = ["state/2024/notes.txt", "state/000000/notes.txt", "state/999999/progress.json", "earlier-1/metrics.json"]
    for name in [*names, "model.safetensors", "store/notes.txt", "config.json"]:
        put(tmp_path / name)
    mine = {path: content for path, content in snapshot(tmp_path).items() if content}
    order = [commands[name] for name in ("capture", "eval", "report") * 2]
    random.Random(0).shuffle(order)
    for command in [commands["train"], *order, [*commands["train"], "train.max_steps=3"]]:
        main([*command, f"out={tmp_path}"])
    assert mine.items() <= snapshot(tmp_path).items()
    assert [path.parent.name for path in tmp_path.glob("state/*/optimizer.bin")] == ["000002"]


@pytest.mark.parametrize(("command", "name"), [("capture", "heldout.jsonl"), ("train", "train_log.jsonl")])
def test_a_file_that_takes_the_name_of_a_deleted_result_is_the_users(commands, tmp_path, capsys, command, name):
    main([*commands[command], f"out={tmp_path}"])
    for path in tmp_path.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    put(tmp_path / name)
    assert f"holds a {name}" in refusal([*commands[command], f"out={tmp_path}"], tmp_path, capsys)


@pytest.mark.parametrize("command", ["capture", "train", "demo", "eval", "report", "export"])
def test_a_folder_that_another_command_holds_is_refused(commands, tmp_path, capsys, command):
    held, done = threading.Event(), threading.Event()

    def hold():
        with claim(tmp_path):
            held.set()
            done.wait(60)

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait(60)
    try:
        with pytest.raises(SystemExit, match=r"another command is writing to .*; wait for it to end"):
            main([*commands[command], f"out={tmp_path}"])
    finally:
        done.set()
        holder.join()
    assert not list(tmp_path.iterdir())


def test_a_second_train_is_refused_while_the_first_runs_and_continues_once_that_is_killed(trained, tmp_path):
    command = ["train", *QUICK, f"data.path={trained / 'store'}", "train.max_steps=40", f"out={tmp_path}"]
    first = start(*command)
    try:
        while not (tmp_path / "run.json").exists():
            assert first.poll() is None
        first.send_signal(signal.SIGSTOP)
        with pytest.raises(SystemExit, match="another command is writing"):
            main(command)
    finally:
        first.kill()
        first.communicate()
    main(command)
    steps = [json.loads(line)["step"] for line in (tmp_path / "train_log.jsonl").read_text().splitlines()]
    assert steps == list(range(1, 41))


def test_a_finished_run_without_its_state_is_reused_and_never_started_again(target, data, tmp_path):
    best = train(tmp_path, target, data=data, train=SHORT).progress.best
    shutil.rmtree(tmp_path / "state")
    before = snapshot(tmp_path)
    progress = train(tmp_path, target, data=data, train=SHORT).progress
    assert (progress.finished, progress.step, progress.best) == (True, 8, best)
    with pytest.raises(ValueError, match=r"lost its state/ and cannot be extended; .* checkpoint="):
        train(tmp_path, target, data=data, train=replace(SHORT, max_steps=9))
    assert snapshot(tmp_path) == before
    (tmp_path / "train_log.jsonl").unlink()
    with pytest.raises(ValueError, match="to show whether it finished"):
        train(tmp_path, target, data=data, train=SHORT)


@pytest.mark.parametrize("lost", ["head", "head/model.safetensors"])
def test_a_finished_run_without_its_head_rebuilds_it(target, data, tmp_path, lost):
    settings = replace(SHORT, evaluations=1)
    train(tmp_path, target, data=data, train=settings)
    expected = load_file(tmp_path / "head" / "model.safetensors")
    shutil.rmtree(tmp_path / lost) if lost == "head" else (tmp_path / lost).unlink()
    result = train(tmp_path, target, data=data, train=settings)
    torch.testing.assert_close(load_file(result.head / "model.safetensors"), expected, atol=0, rtol=0)
    assert result.progress.step == 8


def test_a_head_that_is_newer_than_the_checkpoint_is_not_replaced_by_a_worse_one(target, data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        script_scores(patch, 1.2)
        stop_after(patch, 3)
        train(tmp_path, target, data=data, train=SHORT)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):  # it dies at step 6, with no checkpoint
        script_scores(patch, 1.9)
        train(tmp_path, target, data=data, train=SHORT)
    best = head_of(tmp_path)
    script_scores(monkeypatch, 1.5, 1.6, 1.7)
    assert train(tmp_path, target, data=data, train=SHORT).progress.best == 1.9
    assert head_of(tmp_path) == best


def test_each_evaluation_is_kept_and_the_report_shows_the_newest_of_each_setting(commands, tmp_path):
    out, written = tmp_path / "eval", []
    for depth in (1, 2, 1):
        main([*commands["eval"], f"decode.depth={depth}", f"out={out}"])
        written.append({name: (out / name).read_bytes() for name in ("metrics.json", "generations.jsonl")})
    for folder, files in zip((out / "earlier-1", out / "earlier-2", out), written, strict=True):
        assert {name: (folder / name).read_bytes() for name in files} == files
    with report(out, tmp_path / "report")[1].open() as table:
        rows = list(csv.DictReader(table))
    assert [(row["run"], row["decode.depth"], row["training_tokens"] != "") for row in rows] == [
        (".", "1", True),
        ("earlier-2", "2", True),
    ]


def test_evaluate_keeps_the_earlier_result_too(target, trained_head, tmp_path):
    for seed in (1, 2):
        engine = Engine(target, trained_head)
        engine.settings = replace(engine.settings, mode="chain", max_new_tokens=3)
        evaluate(engine, PromptsConfig(limit=1), tmp_path, seed)
    assert [json.loads(path.read_text())["seed"] for path in sorted(tmp_path.rglob("metrics.json"))] == [1, 2]


def test_a_report_that_differs_is_kept_and_an_equal_one_is_not(trained, tmp_path):
    first = {path.name: path.read_bytes() for path in report(trained, tmp_path) if path.suffix != ".pdf"}
    report(trained, tmp_path)
    assert not (tmp_path / "earlier-1").exists()
    with (tmp_path / "report.md").open("a") as page:
        page.write("My conclusions.\n")
    report(trained, tmp_path)
    assert (tmp_path / "earlier-1" / "report.md").read_text().endswith("My conclusions.\n")
    assert (tmp_path / "earlier-1" / "learning.png").read_bytes() == first["learning.png"]
    assert (tmp_path / "report.md").read_bytes() == first["report.md"]


@pytest.mark.parametrize("inside", [".", "runs/one"])
def test_a_run_inside_its_data_folder_continues(commands, target_folder, tmp_path, inside):
    put(tmp_path / "rows.jsonl", "".join(json.dumps({"prompt": f"q{n}"}) + "\n" for n in range(10)))
    before = digest(DataConfig(path=str(tmp_path)))
    out = f"out={tmp_path / inside}"
    command = ["train", *QUICK, f"target.name={target_folder}", f"data.path={tmp_path}", "data.max_new_tokens=4", out]
    main([*command, "train.max_steps=2"])
    for other in ("eval", "eval", "report"):
        main([*commands[other], out])
    main([*commands["export"], f"out={tmp_path / 'exported'}"])
    main([*command, "train.max_steps=3"])
    assert len((tmp_path / inside / "train_log.jsonl").read_text().splitlines()) == 3
    assert digest(DataConfig(path=str(tmp_path))) == before


@contextmanager
def room_for(size):
    """Writing past `size` bytes of a file fails, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("size", "failing"), [(5_000, "store/heldout.safetensors"), (200_000, "head/model.safetensors"), (400_000, "state")]
)
def test_a_failed_write_is_one_line_and_the_same_command_then_continues(commands, tmp_path, capsys, size, failing):
    command = [*commands["train"], f"out={tmp_path}"]
    with room_for(size), pytest.raises(SystemExit) as stop:
        main(command)
    assert stop.value.code.startswith(f"error: {tmp_path / failing} cannot be written: ")
    assert re.search(r"its disk has [\d,]+ MiB free.* run the same command again$", stop.value.code)
    assert "\n" not in stop.value.code
    assert not list(tmp_path.rglob(".*"))
    main(command)
    assert len((tmp_path / "train_log.jsonl").read_text().splitlines()) == 2
