"""When a newer torch or Numba breaks a fast path, the eager one runs, and a message says so."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from eagle import Engine
from eagle.backends import cpu, flash, flash_unroll, kernels, packing, training
from tests import tiny
from tests.processes import ROOT, environment

PROMPTS = tiny.prompts(3)
needs_kernels = pytest.mark.skipif(not cpu.SUPPORTED, reason="the kernels do not run on this machine")


@pytest.fixture(scope="module")
def small():
    return tiny.model(num_hidden_layers=2)


def decodes_rightly(stock, **settings):
    """Returns the target, once an engine on it has given transformers' tokens."""
    target = tiny.target(stock, **settings)
    found = Engine(target, tiny.head(target)).generate(PROMPTS, mode="static_tree", batch_size=2, max_new_tokens=8)
    assert [generation.token_ids for generation in found] == [tiny.greedy(stock, prompt, 8) for prompt in PROMPTS]
    return target


@needs_kernels
def test_with_a_broken_numba_the_eager_path_decodes():
    code = """if True:
        import sys
        sys.modules["numba"] = None
        from tests import tiny
        from tests.backends.test_fallbacks import decodes_rightly
        described = decodes_rightly(tiny.model(num_hidden_layers=2), pack=True).describe()
        assert (described["kernel"], described["tuning"]) == ("sdpa", [])
    """
    done = subprocess.run([sys.executable, "-c", code], env=environment(), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "runs without the attention kernel native, which is slower" in done.stderr
    assert "runs without packed weights, which is slower" in done.stderr


def test_a_private_operator_that_has_gone_is_replaced(small, monkeypatch, caplog):
    monkeypatch.setattr(flash, "aten", SimpleNamespace())
    assert decodes_rightly(small, kernel="torch_flash").describe()["kernel"] == "sdpa"
    assert "runs without the attention kernel torch_flash" in caplog.text
    assert "AttributeError" in caplog.text


def test_a_kernel_that_has_become_wrong_is_replaced(small, monkeypatch, caplog):
    monkeypatch.setitem(kernels.KERNELS, "torch_flash", lambda *arguments: flash.torch_flash(*arguments) * 1.01)
    assert decodes_rightly(small, kernel="torch_flash").describe()["kernel"] == "sdpa"
    assert "differs from the eager one by 1.0%" in caplog.text


def test_of_several_kernels_the_fastest_that_is_right_runs(target, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(
        kernels, "_time_kernel", lambda name, _: {"torch_flash": 1e-3, "sdpa": 2e-3, "dense": 3e-3}[name]
    )
    names = ["dense", "flash_attn", "sdpa", "torch_flash"]
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())  # as flash-attn 4 leaves it
    assert kernels.fastest_kernel(names, target.specs) == "torch_flash"
    assert "runs without the attention kernel flash_attn" in caplog.text
    assert "kernel torch_flash; a round's takes dense 3.00 ms, sdpa 2.00 ms, torch_flash 1.00 ms" in caplog.text
    monkeypatch.setitem(kernels.KERNELS, "torch_flash", lambda *arguments: flash.torch_flash(*arguments) * 1.01)
    assert kernels.fastest_kernel(names, target.specs) == "sdpa"


@needs_kernels
def test_packing_that_changes_the_result_is_undone(small, monkeypatch, caplog):
    fuse = packing._fuse
    monkeypatch.setattr(packing, "_fuse", lambda weights, *rest: fuse(weights[::-1], *rest))
    target = decodes_rightly(small, pack=True)
    assert "runs without packed weights" in caplog.text
    assert target.describe()["tuning"] == []
    torch.testing.assert_close(target.model.state_dict(), small.state_dict(), atol=0, rtol=0)


def test_a_compiler_that_fails_is_done_without(small, monkeypatch, caplog):
    def broken(*_, **__):
        raise TypeError("unexpected option guard_filter_fn")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    assert decodes_rightly(small, kernel="sdpa", compile=True).describe()["tuning"] == []
    assert "runs without compiled layers, which is slower: unexpected option" in caplog.text


def test_training_attends_densely_when_the_flash_operators_have_gone(target, monkeypatch, caplog):
    head = tiny.head(target)
    batch = tiny.packed(target, head, [[1, 2, 3, 4, 5], [6, 7, 8]])
    expected = head.unroll(batch, 3)
    monkeypatch.setattr(flash_unroll, "aten", SimpleNamespace())
    monkeypatch.setattr(training, "_flash_unroll_works", training._flash_unroll_works.__wrapped__)
    torch.testing.assert_close(head.unroll(batch, 3), expected, atol=1e-4, rtol=1e-4)
    assert "Training runs without flash attention" in caplog.text


def test_a_first_step_in_bfloat16_keeps_flash_attention(target, monkeypatch, caplog):
    head = tiny.head(target)
    monkeypatch.setattr(training, "_flash_unroll_works", training._flash_unroll_works.__wrapped__)
    with torch.autocast("cpu", torch.bfloat16):
        head.unroll(tiny.packed(target, head, [[1, 2, 3]]), 2)
    assert "runs without" not in caplog.text
