"""A user's own head, loss and drafter, from outside the library."""

import csv
import json
import re
import socket
import sys
import time
from dataclasses import replace
from functools import partial

import httpx
import pytest
import torch

from eagle import DataConfig, Engine, HeadConfig, TargetConfig, TrainConfig, register_head, train
from eagle.backends import cpu
from eagle.backends.cuda.graphs import CudaGraphs
from eagle.checkpoints import Checkpoint, save_head
from eagle.cli import main
from eagle.decoding import DraftBudget, Drafter, register_drafter
from eagle.errors import UserError
from eagle.methods.eagle3.head import Eagle3
from experiments import medusa
from tests import tiny
from tests.processes import QUICK, ROOT, start

PLUGIN = "plugins=[experiments.medusa]"
NEW = 20


@pytest.fixture(scope="module")
def medusa_run(trained, target_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("medusa")
    settings = TrainConfig(max_steps=120, batch_tokens=512, precision="float32", losses={"greedy_ce": 1}, evaluations=1)
    data = DataConfig(path=str(trained / "store"))
    train(out, TargetConfig(target_folder, device="cpu"), HeadConfig("medusa", options={"depth": 2}), data, settings)
    return out


@pytest.fixture(scope="module")
def chats(target):
    return [target.chat.prompt_ids([{"role": "user", "content": "ab" * n}]) for n in range(1, 9)]


def test_the_example_is_short():
    assert len((ROOT / "experiments" / "medusa.py").read_text().splitlines()) < 100


@pytest.mark.parametrize("mode", ["chain", "static_tree", "dynamic_tree", "auto"])
def test_the_example_decodes_on_the_tuned_path_and_keeps_the_text(stock, medusa_run, chats, caplog, mode):
    engine = Engine.from_pretrained(medusa_run, TargetConfig(device="cpu"))
    assert type(engine.head) is medusa.Medusa
    assert len(engine.head.blocks) == 2
    found = engine.generate(chats, mode=mode, batch_size=3, max_new_tokens=NEW, lookup=mode == "auto")
    assert [generation.token_ids for generation in found] == [tiny.greedy(stock, chat, NEW) for chat in chats]
    if mode != "auto":
        assert {round_.head for generation in found for round_ in generation.rounds} == {0, 1, 2}
    assert engine.prepared_head.backend.tuning.recorded == cpu.SUPPORTED
    assert "runs without" not in caplog.text


def test_the_example_drafts_what_its_training_forward_predicts(target, chats):
    head = tiny.head(target, kind="medusa")
    updates = list(Engine(target, head).stream(chats[0], mode="chain", max_new_tokens=8))
    text = chats[0] + updates[0].token_ids
    with torch.no_grad():
        outputs = head.unroll(tiny.packed(target, head, [text]), steps=3)[:, -1]
    assert updates[1].tree.tokens[0, 1:].tolist() == head.logits(outputs).argmax(-1).tolist()


def test_the_example_pads_its_batch_for_cuda_graphs(stock, target, chats, monkeypatch):
    batch_sizes = set()

    def run(self, key, function, inputs):
        batch_sizes.add(len(inputs[0].prepared[0]))
        return function(inputs)

    engine = Engine(target, tiny.head(target, kind="medusa"))
    monkeypatch.setattr(CudaGraphs, "run", run)
    monkeypatch.setattr(target.backend, "tuning", replace(target.backend.tuning, graphs=True))
    found = engine.generate(chats[:3], mode="chain", batch_size=3, max_new_tokens=8)
    assert [generation.token_ids for generation in found] == [tiny.greedy(stock, chat, 8) for chat in chats[:3]]
    assert 4 in batch_sizes


def test_a_sweep_trains_and_evaluates_the_example(trained, target_folder, tmp_path, monkeypatch):
    """In a process of its own, which knows the head only through `plugins`."""
    monkeypatch.chdir(ROOT)
    small = ["train.max_steps=3", "train.precision=float32", "prompts.limit=2", "decode.max_new_tokens=6"]
    sweep = ["head.kind=medusa", "head.options.depth=1,2", f"data.path={trained / 'store'}", f"out={tmp_path}"]
    process = start("sweep", PLUGIN, *QUICK, f"target.name={target_folder}", *small, *sweep)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    heads = [json.loads(path.read_text())["head"] for path in tmp_path.rglob("metrics.json")]
    block = 2 * 64 * 64 + 64
    assert {(head["kind"], head["parameters"]) for head in heads} == {("medusa", block), ("medusa", 2 * block)}
    main(["report", f"runs={tmp_path}", f"out={tmp_path / 'report'}"])
    with next((tmp_path / "report").glob("*.csv")).open(encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == 2


def test_the_server_serves_the_example(stock, target, medusa_run, monkeypatch):
    monkeypatch.chdir(ROOT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = start("serve", PLUGIN, *QUICK, f"checkpoint={medusa_run}", f"port={port}", "decode=chain")
    messages = [{"role": "user", "content": "abab"}]
    request = {"messages": messages, "max_tokens": NEW, "temperature": 0}
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline
            try:
                reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request, timeout=120)
                break
            except httpx.TransportError:
                time.sleep(0.2)
    finally:
        process.kill()
        process.communicate()
    expected = tiny.greedy(stock, target.chat.prompt_ids(messages), NEW)
    assert reply.json()["choices"][0]["message"]["content"] == target.chat.decode(expected)
    assert reply.json()["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


def test_a_checkpoint_names_its_missing_plugin_and_never_imports_it(medusa_run, tmp_path, monkeypatch):
    (tmp_path / "head").mkdir()
    (tmp_path / "head" / "model.safetensors").write_bytes((medusa_run / "head" / "model.safetensors").read_bytes())
    config = json.loads((medusa_run / "head" / "config.json").read_text())
    assert config["drafthead"]["plugin"] == "experiments.medusa"
    config["drafthead"] |= {"kind": "unheard_of", "plugin": "importable_plugin"}
    (tmp_path / "head" / "config.json").write_text(json.dumps(config))
    (tmp_path / "importable_plugin.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"'unheard_of' .* add plugins=\[importable_plugin\]"):
        Engine.from_pretrained(tmp_path / "head")
    assert "importable_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plugins=[no_such_module]"], "the plug-in no_such_module cannot be imported"),
        (["plugins=[experiments/medusa.py]"], "give a module's name"),
        (["head.kind=hydra"], "if it comes from a plug-in, add plugins=[MODULE]"),
        (["head.kind=medusa", "head.options.dept=2"], "has no head.options.dept; its options are depth"),
        (["head.kind=medusa", "head.options.depth=deep"], "must be of the type int"),
        (["head.kind=medusa", "head.hidden_size=32"], "head.hidden_size=32 must be left out"),
        (["head.kind=medusa", "train.unroll=4"], "must be at most 3"),
    ],
)
def test_mistakes_about_plugins_get_one_line(target_folder, tmp_path, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(["train", *QUICK, f"target.name={target_folder}", f"out={tmp_path}", *arguments])
    assert message in stop.value.code


@register_head("gated")
class Gated(Eagle3):
    """It mixes its taps by a softmax, which the CPU's recorder has no step for."""

    def __init__(self, arch):
        super().__init__(arch)
        self.gate = torch.nn.Linear(arch.feature_size, arch.feature_size)

    def fuse(self, features):
        return super().fuse(features * self.gate(features).softmax(-1) * features.shape[-1])


def test_a_subclass_of_a_method_reloads_as_itself(target, tmp_path):
    head = tiny.head(target, kind="gated", hidden_size=32, draft_vocab_size=50)
    save_head(head, target, tmp_path)
    loaded = Checkpoint(tmp_path).load(target)
    assert type(loaded) is Gated
    assert loaded.arch == head.arch
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


@pytest.mark.skipif(not cpu.SUPPORTED, reason="there is no recorder on this machine")
def test_a_head_that_cannot_be_recorded_falls_back_and_says_why(stock, chats, caplog):
    target = tiny.target(stock, pack=True)
    engine = Engine(target, tiny.head(target, kind="gated"))
    assert "The head runs without recorded passes, which is slower: it uses" in caplog.text
    assert "softmax" in caplog.text
    assert engine.prepared_head.backend.describe() == ["packed 8-bit weights"]
    assert target.backend.tuning.recorded
    assert engine.generate(chats[0], mode="chain", max_new_tokens=NEW).token_ids == tiny.greedy(stock, chats[0], NEW)


def test_a_loss_and_a_drafter_from_the_working_directory_are_used_by_name(
    trained, target_folder, tmp_path, monkeypatch
):
    (tmp_path / "my_plugin.py").write_text(
        """if True:
        import torch
        from eagle import register_drafter, register_loss
        from eagle.decoding import Drafter

        @register_loss("seven")
        def seven(log_q, p):
            return 7 + 0 * log_q.sum(-1)

        @register_drafter("again")
        class Repeat(Drafter):
            def propose(self, sequences, tree, budget):
                last = torch.tensor([sequence.tokens[-1:] * 2 for sequence in sequences])
                return tree.graft(last, torch.full(last.shape, 0.5))
        """
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    common = ["plugins=[my_plugin]", *QUICK, f"target.name={target_folder}"]
    recipe = ["train.max_steps=2", "train.unroll=1", "train.losses.seven=1"]
    main(["train", *common, f"data.path={trained / 'store'}", *recipe, "out=run"])
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run" / "train_log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([7, 7], rel=0.01)

    decode = ["decode=chain", "decode.depth=0", "decode.drafters=[again]", "decode.max_new_tokens=8"]
    main(["eval", *common, "checkpoint=run", *decode, "prompts.limit=2", "out=eval"])
    metrics = json.loads((tmp_path / "eval" / "metrics.json").read_text())
    assert metrics["matches_plain"]
    assert metrics["nodes_per_round"] > 1


def test_a_drafter_hears_each_sequences_life_and_its_right_tokens_are_accepted(stock, target, chats):
    texts = [chat + tiny.greedy(stock, chat, NEW) for chat in chats]
    events = {index: [] for index in range(len(chats))}
    seen = {index: [] for index in range(len(chats))}

    @register_drafter("oracle")
    class Oracle(Drafter):
        taps = (3,)

        def start(self, sequence):
            events[sequence.index].append("start")

        def observe(self, sequence, features):
            events[sequence.index].append("observe")
            seen[sequence.index].append(features)

        def propose(self, sequences, tree, budget: DraftBudget):
            branch = torch.tensor([(texts[s.index] + [0] * 4)[len(s.tokens) :][:4] for s in sequences])
            return tree.graft(branch, torch.ones(branch.shape))

        def finish(self, sequence):
            events[sequence.index].append("finish")

    settings = {"mode": "plain", "drafters": ["oracle"], "batch_size": 3, "prefill_chunk": 16, "max_new_tokens": NEW}
    for index, generation in enumerate(Engine(target).generate(chats, **settings)):
        assert generation.prompt_ids + generation.token_ids == texts[index]
        assert {round_.accepted for round_ in generation.rounds[:-1]} == {4}
        assert events[index] == ["start", *["observe"] * len(seen[index]), "finish"]
        with torch.no_grad():
            expected = stock(torch.tensor([texts[index][:-1]]), output_hidden_states=True).hidden_states[3][0]
        torch.testing.assert_close(torch.cat(seen[index]), expected, atol=2e-4, rtol=1e-4)


def test_a_plugin_cannot_take_a_name_that_is_in_use():
    with pytest.raises(UserError, match="registers the head 'eagle3', which eagle"):
        register_head("eagle3")(Gated)


def test_the_programs_in_the_docs_run(stock, target, trained, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n((?:from|import) .*?)```", (ROOT / "docs" / "plugins.md").read_text(), re.DOTALL)
    assert len(blocks) == 3
    small = TrainConfig(max_steps=2, precision="float32")
    on_tiny_target = partial(train, data=DataConfig(path=str(trained / "store")), train=small)
    monkeypatch.setattr("eagle.train", on_tiny_target)
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(block, {"__name__": "from_the_docs"})
    assert Checkpoint("runs/mine").record["recipe"]["losses"] == {"reverse_kl": 1}

    engine = Engine(target, tiny.head(target, kind="squashed"))
    found = engine.generate([1, 2, 3], mode="chain", drafters=["repeat"], max_new_tokens=NEW)
    assert found.token_ids == tiny.greedy(stock, [1, 2, 3], NEW)
    assert found.rounds[0].drafted > 3
