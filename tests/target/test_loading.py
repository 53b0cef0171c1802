"""A 16-bit checkpoint runs in fp32 on a CPU without an fp32 copy."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from eagle import DataConfig, Engine, HeadConfig, TargetConfig, TrainConfig, train
from eagle.backends import cpu
from eagle.backends.stored import StoredLinear
from eagle.errors import UserError
from eagle.target import load_target
from tests import tiny
from tests.processes import ROOT, environment
from tests.target.test_families import FAMILIES

pytestmark = pytest.mark.skipif(not cpu.SUPPORTED, reason="weights are not packed on this machine")

TOKENS = list(range(40, 80))


def check_features(folder):
    """Before packing and after it, all states must be those of transformers in fp32. Returns the target."""
    with torch.no_grad():
        own = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            torch.tensor([TOKENS]), output_hidden_states=True
        )
    target = load_target(TargetConfig(str(folder)))
    for _ in range(2):
        final, features = target.read(TOKENS, range(target.final_tap + 1))
        torch.testing.assert_close(features, torch.cat(own.hidden_states, -1)[0], atol=1e-4, rtol=1e-4)
        with torch.inference_mode():
            torch.testing.assert_close(target.logits(final), own.logits[0, -1], atol=1e-4, rtol=1e-4)
        target.prepare()
    return target


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in ("llama3", "qwen2", "gemma3", "mixtral", "phi", "gpt2")]
    + [(name, torch.float16) for name in ("qwen2", "opt")],
)
def test_its_states_are_transformers_in_fp32(name, dtype, tmp_path):
    family, changes = FAMILIES[name]
    if name == "gemma3":  # whose embedding is scaled by the root of this, which 16 bits would round
        changes = changes | {"hidden_size": 48}
    tiny.save(tiny.model(family, num_hidden_layers=4, **changes).to(dtype), tmp_path)
    target = check_features(tmp_path)
    assert target.backend.tuning.recorded == (name != "mixtral")
    assert "packed 16-bit weights" in target.backend.describe()


@pytest.mark.parametrize("wide", ["norm.weight", "layers.1.mlp.up_proj.weight"])
def test_tensors_that_are_wider_than_the_config_says_keep_their_precision(wide, tmp_path):
    stock = tiny.model(num_hidden_layers=2)
    exact = {name: tensor.clone() for name, tensor in stock.state_dict().items() if name.endswith(wide)}
    tiny.save(stock.bfloat16(), tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | exact, path, {"format": "pt"})
    assert isinstance(check_features(tmp_path).output, StoredLinear) == ("norm" in wide)


def test_weights_that_were_read_into_memory_are_never_dropped(tmp_path, monkeypatch):
    """Dropped pages that no file backs would come back as zeros."""
    tiny.save(tiny.model(num_hidden_layers=2).bfloat16(), tmp_path)
    load = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k, disable_mmap=True))
    assert isinstance(check_features(tmp_path).output, StoredLinear)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_load_time_check_still_runs(tmp_path, monkeypatch, quantize):
    tiny.save(tiny.model(num_hidden_layers=2).bfloat16(), tmp_path)
    monkeypatch.setattr("eagle.target.model.Target.finish_logits", lambda _, logits: logits * 1.01)
    with pytest.raises(UserError, match="differ from its own forward pass"):
        Engine.from_pretrained(target=TargetConfig(str(tmp_path), quantize=quantize))


@pytest.mark.parametrize("kind", ["eagle1", "eagle3"])
def test_training_gives_the_head_that_it_gives_on_an_fp32_copy(kind, tmp_path):
    folder = tiny.save(tiny.model(num_hidden_layers=4, tie_word_embeddings=True).bfloat16(), tmp_path / "target")
    data = DataConfig(limit=8, heldout=2, max_new_tokens=12, max_length=64, dtype="float32")
    store = train(tmp_path / "first", folder, data=data, train=TrainConfig(max_steps=1)).head.with_name("store")
    heads = []
    for pack in (True, False):
        steps = TrainConfig(max_steps=3, precision="float32", evaluations=1)
        settings = TargetConfig(folder, pack=pack), HeadConfig(kind), DataConfig(path=str(store)), steps
        heads.append(train(tmp_path / str(pack), *settings).head)
    torch.testing.assert_close(*(load_file(head / "model.safetensors") for head in heads), atol=0, rtol=0)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert Engine.from_pretrained(heads[0]).generate(TOKENS, max_new_tokens=9).token_ids == tiny.greedy(
        stock, TOKENS, 9
    )


def test_the_peak_memory_is_about_that_of_the_packed_weights(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 32, "initializer_range": 0.02}
    tiny.save(tiny.model(**sizes).bfloat16(), tmp_path / "large")
    tiny.save(tiny.model(num_hidden_layers=1).bfloat16(), tmp_path / "small")
    file_mib = (tmp_path / "large" / "model.safetensors").stat().st_size / 2**20

    def peak_over_file_size(quantize):
        """Each in a new process, after a small model has paid the one-time costs."""
        code = f"""if True:
            from eagle import Engine, TargetConfig
            from experiments.memory import peak, reset_peak
            for size in ("small", "large"):
                before = reset_peak()
                engine = Engine.from_pretrained(target=TargetConfig("{tmp_path}/" + size, quantize={quantize!r}))
                engine.generate([1, 2], mode="plain", max_new_tokens=2)
            print(peak() - before)
        """
        done = subprocess.run([sys.executable, "-c", code], env=environment(), cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return float(done.stdout) / file_mib

    quantized, exact = peak_over_file_size("int8"), peak_over_file_size(None)
    assert quantized < 1.4  # int8 weights beside the file's own would be 1.5
    assert 0.9 < exact < 1.8  # an fp32 copy alone would be 2
