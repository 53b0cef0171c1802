"""Running the command line, in this process and in real others."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from eagle.cli import main

ROOT = Path(__file__).parent.parent
QUICK = ["target.device=cpu"]


def environment(**extra):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    return (
        os.environ
        | {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        | extra
    )


def start(*arguments, **extra):
    command = [sys.executable, "-m", "eagle.cli", *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment(**extra), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run(*arguments, **extra):
    process = start(*arguments, **extra)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def run_program(path, *arguments, **extra):
    """What a program of the repository prints."""
    command = [sys.executable, ROOT / path, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**extra), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
    return done.stdout.decode()


def run_ranks(*arguments, launcher=None):
    """Two ranks on loopback: under torchrun, or under Accelerate with a launch file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    if launcher:
        command = [
            "accelerate.commands.launch",
            "--config_file",
            ROOT / "train" / "launch" / launcher,
            "--num_processes",
            "2",
        ]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    else:
        command = [
            "torch.distributed.run",
            "--nproc-per-node",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ]
    done = subprocess.run(
        [sys.executable, "-m", *map(str, [*command, *arguments])],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def kill_when(process, ready):
    """SIGKILL as soon as `ready()` holds, which must be before the process ends."""
    deadline = time.monotonic() + 200
    while not ready():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate(timeout=5)[0]
        time.sleep(0.005)
    process.kill()
    process.communicate()


@contextmanager
def default_ctrl_c():
    """A shell starts a background job with Ctrl-C ignored, and `train` leaves an ignored signal alone."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def snapshot(folder):
    """Everything under a folder, to show that a command changed nothing."""
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def refusal(arguments, folder, capsys):
    """The one line that a command is refused with, before it loads the target or changes anything under `folder`."""
    before = snapshot(folder)
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("the target was loaded"))
        main(list(map(str, arguments)))
    after = snapshot(folder)
    for files in (before, after):  # Hydra saves a sweep's config anew before any command runs
        files.pop(next((path for path in files if path.name == "multirun.yaml"), None), None)
    assert after == before
    assert "\n" not in stop.value.code
    assert not (printed := capsys.readouterr().err), printed
    return stop.value.code
