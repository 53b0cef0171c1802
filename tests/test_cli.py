import json
import shutil
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM

from eagle import Engine
from eagle.cli import main
from eagle.commands import COMMANDS
from tests.processes import QUICK, ROOT, start

SMALL = [
    "data.max_new_tokens=12",
    "data.max_length=64",
    "data.heldout=4",
    "train.max_steps=4",
    "train.precision=float32",
]


def test_the_demo_says_how_long_it_takes_shows_its_figures_and_reuses_its_work(target_folder, tmp_path, capsys):
    command = [
        "demo",
        *QUICK,
        *SMALL,
        f"target.name={target_folder}",
        "prompts.limit=2",
        "decode.max_new_tokens=8",
        f"out={tmp_path}",
    ]
    main(command)
    output, metrics = capsys.readouterr(), json.loads((tmp_path / "metrics.json").read_text())
    assert output.err.startswith("This takes up to about 9 minutes")
    assert all(word in output.err for word in ("loss", "held-out acceptance"))
    for shown in (
        f"{metrics['acceptance_length']:.2f} (95%",
        f"{metrics['speedup']:.2f}x",
        metrics["kernel"],
        "Hardware",
    ):
        assert shown in output.out
    made = {path: path.stat().st_mtime_ns for name in ("head", "store") for path in (tmp_path / name).iterdir()}
    main(command)
    assert "Reusing" in capsys.readouterr().err
    assert made == {path: path.stat().st_mtime_ns for path in made}


def test_capture_train_eval_and_export_follow_on_from_each_other(target_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Grüße, Bob's (1).csv").write_text("Frage,Antwort\n" + "".join(f"q{n},[red]a{n}\n" for n in range(12)))
    data = [
        "data.path=Grüße, Bob's (1).csv",
        "data.columns.prompt=Frage",
        "data.columns.answer=Antwort",
        "data=given_answers",
        "target.template_args.thinking=false",
    ]
    main(["preview", *QUICK, f"target.name={target_folder}", *data, "rows=1"])
    assert "q0</s>\n<s>assistant\n⟦[red]a0</s>⟧" in capsys.readouterr().out
    main(["capture", *QUICK, f"target.name={target_folder}", *data, "data.max_new_tokens=8", "out=store"])
    main(["train", *QUICK, "data.path=store", "train.max_steps=2", "train.losses={lk:1,regression:0.5}", "out=run"])
    main(
        [
            "eval",
            *QUICK,
            "checkpoint=run/head",
            "decode=static_tree",
            "decode.paths=[[0],[1],[0,0]]",
            "decode.max_new_tokens=9",
            "prompts.limit=2",
        ]
    )
    assert 2 < json.loads((tmp_path / "runs" / "eval" / "metrics.json").read_text())["nodes_per_round"] <= 3
    main(["export", "checkpoint=run", "format=sglang", "metrics=runs/eval/metrics.json", "out=exported"])
    assert "on the built-in prompts (static_tree" in (tmp_path / "exported" / "README.md").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"Grüße, Bob's (1).csv", "store", "run", "runs", "exported"}


def test_each_point_of_a_sweep_gets_its_own_folder(trained, tmp_path):
    main(
        [
            "eval",
            "-m",
            *QUICK,
            f"checkpoint={trained}",
            "decode=chain",
            "decode.depth=1,2",
            "decode.max_new_tokens=4",
            "prompts.limit=1",
            f"out={tmp_path}",
        ]
    )
    assert [json.loads(path.read_text())["decode"]["depth"] for path in sorted(tmp_path.glob("*/metrics.json"))] == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "unknown command 'trian'"),
        ("train train.max_step=3", "no key train.max_step; did you mean train.max_steps?"),
        ("train +train.max_step=3", "no key train.max_step;"),
        ("train train.max_steps=many", "'many'"),
        ("train head=eagle2", "Could not find 'head/eagle2' Available options in 'head': eagle1 eagle3"),
        ("eval decode.stop=[a", "cannot parse decode.stop=[a"),
        ("demo target.name=/no/such/model", "target.name=/no/such/model is not a model"),
        ("demo target.name=TARGET head.hidden_size=50", "head.hidden_size=50 is impossible"),
        ("demo target.name=TARGET head.hidden_size=0", "head.hidden_size=0 must be at least 1"),
        ("demo target.name=TARGET prompts.path=none.jsonl", "prompts.path=none.jsonl does not exist"),
        ("demo target.name=TARGET decode.depth=-1", "decode.depth=-1 must be at least 0"),
        ("demo target.name=TARGET target.device=cuda:99", "target.device=cuda:99 is not on this machine"),
        ("train target.name=TARGET data.path=data/none.jsonl", "data.path=data/none.jsonl does not exist"),
        ("train target.name=TARGET train.losses.mse=1", "train.losses={'mse': 1.0} must give weights"),
        ("train target.name=TARGET out=TARGET/config.json/run", "is not a writable folder"),
        ("train target.name=TARGET/config.json", "config.json is a file; give the folder"),
        ("train target.name=TARGET out=~nobody-by-this-name/run", "out=~nobody-by-this-name/run starts in a home"),
        ("train target.name=TARGET seed=18446744073709551616", "seed=18446744073709551616 must be below"),
        ("train target.name=TARGET data.mix=[{path:a.txt,limit:all}]", "data.mix: limit='all' must be a whole number"),
        ("preview target.name=TARGET rows=-1", "rows=-1 must be at least 0"),
        ("eval", "eval needs a head"),
        ("eval checkpoint=nowhere", "checkpoint=nowhere is not a folder"),
        ("eval checkpoint=TARGET target.name=TARGET", "does not load"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it_before_any_weights_are_read(
    target_folder, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("the target was loaded"))
    with pytest.raises(SystemExit) as stop:
        main(command.replace("TARGET", target_folder).split())
    assert message in stop.value.code
    assert "\n" not in stop.value.code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("argument", "line"),
    [
        ("decode.dept=3", "drafthead demo has no key decode.dept; did you mean decode.depth?"),
        ("target.name=./nowhere", "target.name=./nowhere is not a model folder: it does not exist"),
    ],
)
def test_a_mistake_in_a_real_process_prints_that_line_alone(argument, line):
    process = start("demo", argument)
    assert process.communicate()[0] == f"error: {line}\n"
    assert process.returncode == 1


def error_line(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code.startswith("error: ")
    assert "\n" not in stop.value.code
    return stop.value.code


@pytest.mark.parametrize("command", ["capture", "train"])  # one loads the target, and one only reads its identity
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, "has no tokenizer that loads"),
        ({"tokenizer.json": b"{"}, "has no tokenizer that loads"),
        ({"chat_template.jinja": b"\xff"}, "has no tokenizer that loads: 'utf-8' codec"),
        ({"config.json": b'{"model_type": "llama", "hidden_size": "wide"}'}, "'hidden_size' expected int"),
        ({"model.safetensors": b"cut"}, "does not load"),
        ({"model.safetensors": None, "model.safetensors.index.json": b"{"}, "does not load"),
        ({"model.safetensors": None, "pytorch_model.bin": b"junk"}, "does not load"),
    ],
)
def test_a_damaged_model_folder_gets_one_line_that_names_it(target_folder, trained, tmp_path, command, files, message):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    for name, content in files.items():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_bytes(content)
    data = f"data.path={trained / 'store'}" if command == "train" else "data.limit=2"
    line = error_line(command, *QUICK, data, f"target.name={folder}", f"out={tmp_path / 'out'}")
    assert line.startswith(f"error: target.name={folder} ")
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("target.device_map=everywhere", {}, "with target.device_map=everywhere"),
        ("target.device_map=auto target.max_memory.cpu=lots", {}, "target.max_memory={'cpu': 'lots'}"),
        ("", {"WORLD_SIZE": "two"}, "WORLD_SIZE=two must be a whole number"),
        ("", {"WORLD_SIZE": "2"}, "WORLD_SIZE=2 is set, but the ranks cannot connect"),
    ],
)
def test_a_setting_that_a_library_rejects_gets_one_line_that_names_it(
    target_folder, tmp_path, monkeypatch, arguments, variables, message
):
    monkeypatch.delenv("RANK", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = ["capture", *QUICK, f"target.name={target_folder}", "data.limit=2", f"out={tmp_path}"]
    assert message in error_line(*command, *arguments.split())


@pytest.mark.parametrize(
    ("project", "variables", "cause"),
    [("a/b", {}, "Invalid project name"), ("good", {"WANDB_RESUME": "perhaps"}, "resume")],
)
def test_a_setting_that_wandb_rejects_gets_one_line(trained, tmp_path, project, variables, cause):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG")}
    arguments = [f"data.path={trained / 'store'}", "train.max_steps=1", "tracker=wandb", f"tracker.project={project}"]
    process = start("train", *QUICK, *arguments, f"out={tmp_path / 'run'}", **offline, **folders, **variables)
    output = process.communicate(timeout=300)[0]
    last_line = output.splitlines()[-1]
    assert last_line.startswith(f"error: tracker=wandb cannot start with tracker.project={project}: "), output
    assert cause in last_line
    assert "Traceback" not in output


def test_a_damaged_training_log_gets_one_line_that_names_it(trained, tmp_path):
    command = ["train", *QUICK, f"data.path={trained / 'store'}", f"out={tmp_path}"]
    main([*command, "train.max_steps=1"])
    with (tmp_path / "train_log.jsonl").open("a") as log:
        log.write('{"step": }\n')
    assert f"line 2 of {tmp_path / 'train_log.jsonl'} is not valid JSON" in error_line(*command, "train.max_steps=2")


FAULTY = """
from eagle.commands.training import ExportCommand
from eagle.errors import UserError

def broken_run(self):
    raise {kind}("the reason")

ExportCommand.run = broken_run
"""


@pytest.mark.parametrize("kind", ["ValueError", "UserError"])
def test_a_fault_in_the_code_keeps_its_traceback_and_a_users_mistake_is_one_line(tmp_path, kind):
    (tmp_path / "faulty.py").write_text(FAULTY.format(kind=kind))
    process = start("export", "plugins=[faulty]", f"out={tmp_path}", PYTHONPATH=str(tmp_path))
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1
    if kind == "UserError":
        assert output == "error: the reason\n"
    else:
        assert "Traceback (most recent call last)" in output
        assert 'faulty.py", line 6, in broken_run' in output
        assert output.endswith("ValueError: the reason\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_keys(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0
    assert "trust_remote_code: false" in capsys.readouterr().out


def test_every_config_file_and_recipe_composes_into_valid_settings():
    choices = [f"{path.parent.name}={path.stem}" for path in (ROOT / "configs").glob("*/*.yaml")]
    choices += [f"+recipe={path.stem}" for path in (ROOT / "train" / "recipe").glob("*.yaml")]
    assert len(choices) > 15
    with initialize_config_module("eagle.configs", version_base="1.3"):
        for choice in choices:
            config = compose("sweep", [choice, "out=x", f"hydra.searchpath=[file://{ROOT / 'train'}]"])
            assert isinstance(OmegaConf.to_object(config), COMMANDS["sweep"])


def test_the_library_needs_neither_hydra_nor_datasets_and_the_command_line_starts_without_torch():
    blocked = "import sys; sys.modules.update(dict.fromkeys({})); {}"
    for modules, code in (
        (["hydra", "omegaconf", "datasets"], "from eagle import Engine, evaluate, train"),
        (["torch"], "import eagle.cli"),
    ):
        subprocess.run([sys.executable, "-c", blocked.format(modules, code)], check=True)


def test_the_config_reference_names_every_key():
    text, sections = (ROOT / "docs" / "config.md").read_text(), [OmegaConf.structured(c) for c in COMMANDS.values()]
    keys = {key for config in sections for name in config for key in _leaves(config, name)}
    assert len(keys) > 70
    assert {key for key in keys if f"`{key}`" not in text} == set()


def _leaves(config, name):
    return list(config[name]) if OmegaConf.is_dict(config[name]) else [name]


@pytest.mark.parametrize(
    ("command", "settings", "expected"),
    [
        ("chat", [], True),
        ("serve", [], True),
        ("chat", ["decode.lookup=false"], False),
        ("chat", ["decode=plain"], False),
        ("serve", ["decode=chain"], False),
        ("serve", ["decode=chain", "decode.lookup=true"], True),
        *((command, [], False) for command in ("eval", "demo", "sweep", "costs")),
    ],
)
def test_only_chat_and_serve_use_lookup_unasked_and_only_under_auto(target, trained_head, command, settings, expected):
    with initialize_config_module("eagle.configs", version_base=None):
        decode = OmegaConf.to_object(compose(command, settings).decode)
    assert bool(Engine(target, trained_head).planner.plan(decode).drafters) == expected
