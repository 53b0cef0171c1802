"""Integer products, and `target.quantize=int8`."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from eagle import DataConfig, Engine, TargetConfig, TrainConfig, train
from eagle.backends import cpu
from eagle.cli import main
from eagle.data.capture import capture
from eagle.data.store import Store
from eagle.errors import Refusal, UserError
from eagle.target import LazyTarget, load_target
from tests import tiny
from tests.processes import ROOT, environment
from tests.target.test_families import FAMILIES

if not cpu.SUPPORTED:
    pytest.skip("the kernels do not run on this machine", allow_module_level=True)

from eagle.backends.cpu.modules import PackedLinear

DATA = DataConfig(limit=4, heldout=2, max_new_tokens=8, max_length=64, dtype="float32")


def test_a_product_is_that_of_the_rounded_weights_and_inputs_and_ignores_a_tokens_neighbours():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(20):
        inputs, outputs, tokens = rng.randint(1, 300), rng.randint(1, 130), rng.choice([1, 2, 5, 7, 12, 13, 200])
        weight = torch.randn(outputs, inputs) * torch.randn(outputs, inputs).exp()
        bias, x = torch.randn(outputs), torch.randn(tokens, inputs) * torch.randn(tokens, 1).exp()
        torch.set_num_threads(rng.randint(1, 3))
        layer = PackedLinear(weight, bias, quantized=True)
        found = layer(x)
        torch.set_num_threads(1)

        largest = F.pad(weight, (0, -inputs % 64)).abs().unflatten(1, (-1, 64)).amax(-1)
        half_step = largest.repeat_interleave(64, 1)[:, :inputs] / 127 / 2
        assert ((layer.weight - weight).abs() <= 1.005 * half_step).all()
        scale = x.abs().amax(1, keepdim=True).double() / 32767
        expected = (x / scale).round() * scale @ layer.weight.double().T + bias
        assert (found - expected).norm() < 5e-6 * expected.norm()
        assert torch.equal(found[-1:], layer(x[-1:]))


def test_extreme_inputs_neither_overflow_nor_hide():
    layer = PackedLinear(torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 4096), None, quantized=True)
    x = torch.tensor([[1e30], [-1e-20], [0.0], [1.0], [1.0]]).repeat(1, 4096)
    x[3, 100], x[4, 100] = torch.nan, torch.inf
    found = layer(x)
    torch.testing.assert_close(found[:3], x[:3, :1] * torch.tensor([4096, -4096, 0]), atol=0, rtol=4e-3)
    assert found[3:].isnan().all()


@pytest.mark.parametrize(
    ("name", "features", "instruction"),
    [
        ("alderlake", "+avx2,+fma,+f16c,+avxvnni", r"vpdpwssd\s+%ymm"),
        ("znver4", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", r"vpdpwssd\s+%zmm"),
        ("skylake-avx512", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl", r"vpmaddwd\s+%zmm"),
    ],
)
def test_the_tile_compiles_to_the_instruction_that_each_cpu_has(name, features, instruction):
    code = f"""if True:
        import re, numba
        from eagle.backends.cpu.tiles import make_panel_tile
        tile = make_panel_tile("int8", keep=True)
        run = numba.njit("void(int64)")(lambda n: tile(n, n, (n, n), (n, n), (n, n), (n, n, n), (n, n)))
        assert re.search({instruction!r}, run.inspect_asm(run.signatures[0]))
    """
    env = environment(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "quantize"), [("llama3", "int8"), ("gemma2", "int8"), ("gpt2", "int8"), ("mistral", None)]
)
def test_every_draft_batch_and_chunk_gives_plain_decodings_features_to_the_last_bit(name, quantize):
    """Few tokens, so that a random head is often right, and accepted paths run through every part of a tree."""
    family, changes = FAMILIES[name]
    changes = changes | {"sliding_window": 60} if "sliding_window" in changes else changes
    stock = tiny.model(family, num_hidden_layers=2, vocab_size=6, bos_token_id=None, eos_token_id=None, **changes)
    target = tiny.target(stock, pack=True, quantize=quantize)
    engine = Engine(target, tiny.head(target))
    prompts = tiny.prompts(5, longest=110, vocab=6)
    for sampling in ({}, {"temperature": 1.5, "top_p": 0.9}):
        common = {"max_new_tokens": 40, "capture": [1, 2], **sampling}
        expected = engine.generate(prompts, mode="plain", **common)
        for settings in (
            {"mode": "dynamic_tree", "branches": 4},
            {"mode": "static_tree", "batch_size": 3, "prefill_chunk": 7},
            {"mode": "auto", "lookup": True, "batch_size": 2},
        ):
            found = engine.generate(prompts, **settings, **common)
            assert any(round_.accepted for generation in found for round_ in generation.rounds)
            assert [generation.token_ids for generation in found] == [own.token_ids for own in expected]
            assert all(torch.equal(one.features, own.features) for one, own in zip(found, expected, strict=True))


def test_its_logits_are_near_the_exact_ones_but_not_them(stock):
    target = tiny.target(stock, pack=True, quantize="int8")
    assert target.describe()["tuning"] == ["packed 8-bit weights", "recorded passes"]
    tokens = list(range(40, 90))
    found = target.logits(target.read(tokens, [target.final_tap])[1])
    with torch.no_grad():
        expected = stock(torch.tensor([tokens])).logits[0]
    assert 1e-3 < (found - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"pack": False}, "needs the CPU kernels"),
        ({}, {"pack": True, "kernel": "sdpa"}, "needs the CPU kernels"),
        ({"hidden_act": "mish"}, {"pack": True}, "needs recorded passes"),
    ],
)
def test_where_it_could_not_be_exact_it_is_refused(changes, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.target(tiny.model(num_hidden_layers=1, **changes), quantize="int8", **settings)


def test_stores_runs_and_results_record_it_and_are_not_mixed_with_exact_ones(target_folder, tmp_path):
    exact, quantized = TargetConfig(target_folder), TargetConfig(target_folder, quantize="int8")
    steps = TrainConfig(max_steps=2, precision="float32", evaluations=1)
    result = train(tmp_path, quantized, data=DATA, train=steps)
    store = Store(tmp_path / "store")
    assert store.manifest["settings"]["quantize"] == "int8"
    sample = store.train.read(0, store.taps)
    assert torch.equal(sample.features, result.target.read(sample.tokens[:-1], store.taps)[1])
    with pytest.raises(Refusal, match="quantize was int8 and is now None"):
        train(tmp_path, exact, data=DATA, train=steps)
    with pytest.raises(Refusal, match="quantize was int8 and is now None"):
        capture(load_target(exact), DATA, store.taps, store.folder)

    for name, setting in (("int8", ["target.quantize=int8"]), (None, [])):
        out = tmp_path / f"eval-{name}"
        main(
            ["eval", f"checkpoint={result.head}", "prompts.limit=2", "decode.max_new_tokens=8", f"out={out}", *setting]
        )
        metrics = json.loads((out / "metrics.json").read_text())
        assert (metrics["quantize"], metrics["matches_plain"]) == (name, True)
        assert "packed 8-bit weights" in metrics["head"]["tuning"]


def test_a_store_from_before_the_setting_counts_as_exact(tmp_path):
    released = ROOT / "tests" / "released"
    folder = shutil.copytree(released / "v1" / "store", tmp_path / "store")
    settings = Store(folder).manifest["settings"]
    data = DataConfig(**{key: value for key, value in settings["data"].items() if key != "contents"})
    quantized = LazyTarget(TargetConfig(str(released / "v1" / "target"), quantize="int8"))
    with pytest.raises(Refusal, match=r"\(quantize was None and is now int8\)"):
        capture(quantized, data, settings["taps"], folder, settings["seed"])
