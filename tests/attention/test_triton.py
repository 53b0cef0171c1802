"""The Triton kernels run in Triton's interpreter, or on a GPU if there is one, and they compile for real GPUs."""

import subprocess
import sys

import pytest
import torch

from tests.processes import ROOT, environment

pytest.importorskip("triton")


def run(*arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=environment(**variables), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernels_equal_their_definitions():
    place = {"CUDA_VISIBLE_DEVICES": "0"} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    run("pytest", "-q", "-W", "ignore", "tests/attention/triton_checks.py", **place)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_kernels_of_a_round_compile_without_spills(capability):
    kernels = [line.split() for line in run("tests.attention.triton_compiling", capability).splitlines()]
    names = {"_write", "_attend", "_merge", "_multiply", "_rank_chunk", "_rank_row", "_nucleus"}
    assert {name for name, *_ in kernels} == names
    assert [name for name, _, spilled, _ in kernels if int(spilled)] == []
    assert max(int(shared) for *_, shared in kernels) <= 99 * 1024  # the least that any card since Ampere has
