"""The package as users get it: built, installed, and run away from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.processes import QUICK, ROOT, environment, run_program

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    for name in ("eagle", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def demo_from(requirement, target_folder, folder):
    """The dependencies are this environment's, and the package comes before them on the path."""
    subprocess.run([*PIP, "install", "--no-deps", "--target", folder / "site", requirement], check=True)
    small = ["data.limit=4", "data.heldout=2", "data.max_new_tokens=8", "train.max_steps=2", "prompts.limit=2"]
    command = [folder / "site" / "bin" / "drafthead", "demo", *QUICK, *small, f"target.name={target_folder}"]
    command += ["decode.max_new_tokens=8", "target.pack=false", "target.kernel=sdpa"]  # spares compiling the kernels
    subprocess.run(command, cwd=folder, env=environment(PYTHONPATH=str(folder / "site")), check=True)
    return json.loads((folder / "runs" / "demo" / "metrics.json").read_text())


def test_the_wheel_holds_every_file_of_the_library_and_runs_the_demo(source, target_folder, tmp_path):
    files = {path.relative_to(source) for name in ("eagle", "configs") for path in (source / name).rglob("*.*")}
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    found = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("eagle/")}
    assert found == {str(path) if path.parts[0] == "eagle" else f"eagle/{path}" for path in files}
    metrics = demo_from(wheel, target_folder, tmp_path)
    assert (metrics["matches_plain"], metrics["commit"]) == (True, None)  # the checkout would know its commit


def test_an_install_from_a_git_url_runs_the_demo_and_knows_its_commit(source, target_folder, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Test"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert demo_from(f"git+{source.as_uri()}", target_folder, tmp_path)["commit"] == commit


def test_the_gpu_script_needs_none_of_the_optional_packages(tmp_path):
    absent = ["hydra", "omegaconf", "datasets", "numba", "fastapi", "matplotlib", "wandb"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    # A GPU never takes the CPU's kernels.
    output = run_program(
        "experiments/gpu.py", "--device", "cpu", PYTHONPATH=str(tmp_path), ATEN_CPU_CAPABILITY="default"
    )
    assert output.count(" ok ") > 20
    assert "round with 32 nodes of depth 6" in output
