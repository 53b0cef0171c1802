"""The CPU kernels and recorded passes, against torch's own results."""

import random
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from eagle import Engine
from eagle.backends import cpu
from tests import tiny
from tests.processes import ROOT, environment

if not cpu.SUPPORTED:
    pytest.skip("the kernels do not run on this machine", allow_module_level=True)

from eagle.backends.cpu.modules import PackedLinear
from eagle.backends.cpu.program import RecordedPass

SCALE = torch.linspace(-2, 2, 42)
FUNCTIONS = {
    "rms norm": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * SCALE,
    "layer norm": lambda x: F.layer_norm(x.unflatten(-1, (2, 21)), (21,), SCALE[:21], SCALE[21:]),
    "gated": lambda x: F.silu(x[..., :21]) * x[..., 21:],
    "gelu": lambda x: F.gelu(x) - F.gelu(-x, approximate="tanh") + F.relu(x) / 3,
    "saturated": lambda x: (x * 100).sigmoid() + (x * 100).tanh(),
    "rotated halves": lambda x: torch.cat([-x.unflatten(-1, (3, 14))[..., 7:], x.unflatten(-1, (3, 14))[..., :7]], -1),
    "rotated pairs": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * x.cos() + x.sin(),
    "transposed": lambda x: x.unflatten(-1, (2, 3, 7)).transpose(-1, -3).flatten(-3) + x,
    "in place": lambda x: (x * 2).add_(x).mul_(SCALE).sub(x, alpha=2),
    "unused": lambda x: (x.sort(), x)[1],
}


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_packed_product_is_exact_and_a_tokens_result_ignores_its_neighbours(dtype, threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        inputs, outputs, tokens = rng.randint(2, 90), rng.randint(2, 130), rng.choice([1, 2, 5, 12, 13, 25, 200])
        weight, bias, x = (
            torch.randn(outputs, inputs).to(dtype).float(),
            torch.randn(outputs),
            torch.randn(tokens, inputs),
        )
        layer = PackedLinear(weight, bias)
        assert layer.panels.planes.dtype == dtype
        assert torch.equal(layer.weight, weight)
        torch.testing.assert_close(layer(x), (x.double() @ weight.double().T + bias).float(), atol=3e-5, rtol=0)
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))


def test_a_packed_product_refuses_an_input_that_it_would_read_past():
    with pytest.raises(RuntimeError, match="8 fp32 inputs"):
        PackedLinear(torch.ones(4, 8), None)(torch.ones(2, 7))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_recorded_on_one_token_serves_any_number(name, threads):
    torch.manual_seed(0)
    function = FUNCTIONS[name]
    program = RecordedPass(lambda _, x: [function(x)], [torch.ones(1, 1, 42)])
    for tokens in (1, 7):
        x = torch.randn(1, tokens, 42) * 3
        torch.testing.assert_close(program(None, None, [x])[0], function(x), atol=3e-6, rtol=3e-6)


@pytest.mark.parametrize("name", ["rms norm", "gated", "gelu"])
def test_nan_stays_nan(name):
    program = RecordedPass(lambda _, x: [FUNCTIONS[name](x)], [torch.ones(1, 1, 42)])
    assert program(None, None, [torch.full((1, 1, 42), torch.nan)])[0].isnan().all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.softmax(-1), "softmax"),
        (lambda x: x.long().float(), "_to_copy"),
        (lambda x: x.add(x, alpha=2), "add"),
        (lambda x: x.mean(), "mean"),
        (lambda x: torch.zeros(1, 1, 8).add_(x), "add_"),
        (lambda x: x * 2 if x.sum() > 0 else x, "branches"),
    ],
)
def test_what_no_step_can_do_is_refused(function, message):
    layer = PackedLinear(torch.eye(8), None)
    with pytest.raises(NotImplementedError, match=message):
        RecordedPass(lambda _, x: [function(layer(x))], [torch.ones(1, 1, 8)])


def test_a_model_that_cannot_be_recorded_runs_from_python_and_its_report_says_so():
    stock = tiny.model(num_hidden_layers=2, hidden_act="mish")
    engine = Engine(tiny.target(stock, pack=True))
    assert engine.target.backend.describe() == ["packed 32-bit weights"]
    assert engine.generate([1, 2, 3], max_new_tokens=8).token_ids == tiny.greedy(stock, [1, 2, 3], 8)


def test_the_kernels_compile_with_no_folder_to_cache_in_and_for_avx2_give_the_same_tokens(tmp_path):
    """Two things in one test, since each needs the kernels compiled afresh, which is slow."""
    shutil.copytree(ROOT / "eagle", tmp_path / "eagle", ignore=shutil.ignore_patterns("__pycache__"))
    # Not even root can make a folder where a file is.
    blocked = tmp_path / "eagle" / "backends" / "cpu" / "__pycache__"
    blocked.touch()
    code = """if True:
        from eagle import Engine
        from eagle.backends.cpu.simd import LANES
        from tests import tiny
        stock = tiny.model(num_hidden_layers=2).bfloat16().float()
        target, prompts = tiny.target(stock, pack=True), tiny.prompts(3, longest=120)
        found = Engine(target, tiny.head(target)).generate(prompts, mode="static_tree", batch_size=3, max_new_tokens=12)
        assert LANES == 8 and target.backend.tuning.recorded
        assert [g.token_ids for g in found] == [tiny.greedy(stock, prompt, 12) for prompt in prompts]
    """
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    env = environment(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c", PYTHONPATH=str(ROOT), **folders)
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "set NUMBA_CACHE_DIR to a writable folder" in done.stderr


def test_torchs_default_dtype_does_not_change_what_the_kernels_write_to():
    weight, x = torch.randn(8, 8), torch.randn(1, 3, 8)
    torch.set_default_dtype(torch.bfloat16)
    try:
        layer = PackedLinear(weight, None)
        (found,) = RecordedPass(lambda _, x: [layer(x).relu() * x[..., :1]], [x[:, :1]])(None, None, [x])
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, (x @ weight.T).relu() * x[..., :1])
