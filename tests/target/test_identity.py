"""A fine-tune never passes for its base model, and the same weights always pass for themselves."""

import copy
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle import DataConfig, Engine, TargetConfig, TrainConfig, train
from eagle.checkpoints.export import export
from eagle.cli import main
from eagle.target import LazyTarget
from eagle.target.identity import same_weights, weight_digests
from tests import tiny
from tests.processes import QUICK, refusal

DATA = ["data.limit=4", "data.heldout=1", "data.max_new_tokens=4", "data.max_length=64"]
TRAIN = ["train.max_steps=2", "train.precision=float32"]
EVAL = ["prompts.limit=1", "decode=chain", "decode.max_new_tokens=4"]
SHORT = TrainConfig(max_steps=1, precision="float32")


def identity(folder):
    return LazyTarget(TargetConfig(str(folder))).identity


@torch.no_grad()
def fine_tuned(stock, size=1e-4):
    """With an update of rank 1 merged into each value projection."""
    tuned, generator = copy.deepcopy(stock), torch.Generator().manual_seed(0)
    for layer in tuned.model.layers:
        weight = layer.self_attn.v_proj.weight
        weight += size * torch.outer(*(torch.randn(length, generator=generator) for length in weight.shape))
    return tuned


def change(folder, stock, what):
    if what == "other weights":
        tiny.save(fine_tuned(stock), folder)
    elif what == "another chat template":
        tiny.tokenizer("Be brief. " + tiny.CHATML).save_pretrained(folder)
    elif what == "another tokenizer":
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["the"])
        tokenizer.save_pretrained(folder)
    else:
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] *= 2
        (folder / "config.json").write_text(json.dumps(config))


CHANGES = ["other weights", "another chat template", "another tokenizer", "other rotary settings"]


@pytest.mark.parametrize("what", CHANGES)
def test_each_kind_of_change_is_named(stock, target_folder, tmp_path, what):
    shutil.copytree(target_folder, tmp_path, dirs_exist_ok=True)
    assert identity(tmp_path) == identity(target_folder)
    change(tmp_path, stock, what)
    assert identity(tmp_path).differences(identity(target_folder)) == [what]


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {}), ("gpt2", {})]
)
def test_the_same_weights_pass_in_memory_and_however_they_are_saved(family, changes, tmp_path):
    stock = tiny.model(family, num_hidden_layers=2, **changes)
    expected = identity(tiny.save(stock, tmp_path / "plain"))
    assert tiny.target(stock).identity.weights == expected.weights
    for dtype in (torch.bfloat16, torch.float16):
        copy.deepcopy(stock).to(dtype).save_pretrained(tmp_path / str(dtype), max_shard_size="50KB")
        tiny.tokenizer().save_pretrained(tmp_path / str(dtype))
        assert len(list((tmp_path / str(dtype)).glob("*.safetensors"))) > 2
        assert identity(tmp_path / str(dtype)).differences(expected) == []

    # An old pickle, without the prefix, with tied weights written twice and with constants.
    old = shutil.copytree(tmp_path / "plain", tmp_path / "old")
    tensors = {name.removeprefix("model."): tensor for name, tensor in load_file(old / "model.safetensors").items()}
    constants = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "rotary_emb.inv_freq": torch.rand(8)}
    torch.save(tensors | constants | {"lm_head.weight": stock.lm_head.weight.data}, old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    assert identity(old).differences(expected) == []


@pytest.mark.parametrize("seed", range(20))
def test_a_small_update_of_any_one_tensor_shows_in_any_dtype(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [(rng.randint(64, 600), rng.randint(64, 600)) for _ in range(4)]
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    base = {f"layers.{n}.weight": torch.randn(shape, generator=generator) / 20 for n, shape in enumerate(shapes)}
    base = {name: tensor.to(dtypes[seed % 3]) for name, tensor in base.items()}
    name, dtype = rng.choice(list(base)), rng.choice(dtypes)
    tuned = base | {name: base[name].float() + 1e-5 * torch.randn(base[name].shape, generator=generator)}
    swapped = base | {"layers.0.weight": base["layers.1.weight"], "layers.1.weight": base["layers.0.weight"]}
    digests = [weight_digests((n, t.to(dtype)) for n, t in each.items()) for each in (base, tuned, swapped)]
    assert [same_weights(weight_digests(base.items()), each) for each in digests] == [True, False, False]


@pytest.mark.parametrize("command", ["capture", "train", "demo", "sweep"])
def test_nothing_is_reused_after_a_change_in_the_targets_folder(stock, target_folder, tmp_path, capsys, command):
    folder = shutil.copytree(target_folder, tmp_path / "target")
    settings = {"capture": DATA, "train": DATA + TRAIN}.get(command, DATA + TRAIN + EVAL)
    arguments = [command, *QUICK, f"target.name={folder}", *settings, f"out={tmp_path / 'out'}"]
    main(arguments)
    for what in CHANGES[:2]:
        change(folder, stock, what)
        assert refusal(arguments, tmp_path, capsys).endswith(f"{folder} has {what}; use another out")
        if command == "sweep":  # a new point must not build on the old store either
            assert "store-" in refusal([*arguments, "seed=1"], tmp_path, capsys)
        shutil.copytree(target_folder, folder, dirs_exist_ok=True)
    main(arguments)


def test_a_store_is_refused_for_a_fine_tune_but_serves_another_dtype(stock, trained, tmp_path, capsys):
    tuned = tiny.save(fine_tuned(stock), tmp_path / "tuned")
    half = tiny.save(copy.deepcopy(stock).bfloat16(), tmp_path / "half")
    arguments = ["train", *QUICK, f"data.path={trained / 'store'}", *TRAIN]
    line = refusal([*arguments, f"target.name={tuned}", f"out={tmp_path / 'run'}"], tmp_path, capsys)
    assert line.endswith("has other weights; give the target that wrote it, or capture again")
    main([*arguments, f"target.name={half}", f"out={tmp_path / 'a'}"])
    main([*arguments, "target.dtype=float16", f"out={tmp_path / 'b'}"])


def test_a_store_with_only_a_fingerprint_opens_and_is_refused_for_a_fine_tune(stock, trained, tmp_path):
    store = shutil.copytree(trained / "store", tmp_path / "store")
    manifest, data = json.loads((store / "store.json").read_text()), DataConfig(path=str(store))
    del manifest["identity"]
    (store / "store.json").write_text(json.dumps(manifest))
    tuned = tiny.target(fine_tuned(stock, 5e-4))
    old, new = torch.tensor(manifest["fingerprint"]), torch.tensor(tuned.fingerprint)
    assert (old - new).norm() < 0.05 * old.norm()  # no more than bf16 arithmetic could explain
    with pytest.raises(ValueError, match="has other weights"):
        train(tmp_path / "tuned", tuned, data=data, train=SHORT)

    half = tiny.target(copy.deepcopy(stock).bfloat16())
    assert train(tmp_path / "half", half, data=data, train=SHORT).progress.finished
    (store / "store.json").write_text(json.dumps(manifest | {"fingerprint": half.fingerprint}))
    assert train(tmp_path / "full", tiny.target(stock), data=data, train=SHORT).progress.finished


@pytest.mark.parametrize("what", CHANGES[:2])
def test_a_head_runs_on_a_changed_target_with_a_warning(stock, target_folder, trained, tmp_path, caplog, what):
    shutil.copytree(target_folder, tmp_path, dirs_exist_ok=True)
    change(tmp_path, stock, what)
    engine = Engine.from_pretrained(trained, TargetConfig(str(tmp_path), device="cpu"), mode="chain")
    assert f"{tmp_path} has {what}" in caplog.text
    assert engine.generate([1, 2, 3], max_new_tokens=8).token_ids == tiny.greedy(stock, [1, 2, 3], 8)


def test_only_a_heads_own_figures_go_on_its_card(stock, target, target_folder, trained, tmp_path, capsys):
    other = train(tmp_path / "other", target, data=DataConfig(path=str(trained / "store")), train=SHORT).head
    export(trained, "speculators", tmp_path / "copy")
    for name, settings in {
        "own": [f"checkpoint={tmp_path / 'copy'}"],
        "other": [f"checkpoint={other}", f"target.name={target_folder}"],
        "tuned": [f"checkpoint={trained}", f"target.name={tiny.save(fine_tuned(stock), tmp_path / 'tuned')}"],
    }.items():
        main(["eval", *QUICK, *EVAL, *settings, f"out={tmp_path / 'evaluations' / name}"])

    def arguments(name):
        metrics = tmp_path / "evaluations" / name / "metrics.json"
        return ["export", f"checkpoint={trained}", f"metrics={metrics}", f"out={tmp_path / 'out'}"]

    assert "was not measured with this head" in refusal(arguments("other"), tmp_path, capsys)
    assert "has other weights; run drafthead eval" in refusal(arguments("tuned"), tmp_path, capsys)
    main(arguments("own"))
    assert "on the built-in prompts" in (tmp_path / "out" / "README.md").read_text()


def test_a_run_or_a_point_is_not_reused_once_its_checkpoint_is_another_head(target, trained, tmp_path, capsys):
    head = shutil.copytree(trained / "head", tmp_path / "head")
    data = f"data.path={trained / 'store'}"
    commands = [
        ["train", *QUICK, f"checkpoint={head}", data, *TRAIN, f"out={tmp_path / 'run'}"],
        ["sweep", *QUICK, f"checkpoint={head}", *EVAL, f"out={tmp_path / 'sweep'}"],
    ]
    for command in commands:
        main(command)
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"] * 1.1}, head / "model.safetensors")
    for command in commands:
        assert f"another head than {head} is now" in refusal(command, tmp_path, capsys)
