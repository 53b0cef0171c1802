"""Finds a checkpoint's folder, here or on the hub, and reads its tensors without running any code."""

import pickle
from pathlib import Path

import torch
from huggingface_hub import list_repo_files, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle.errors import UserError
from eagle.files import read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def find_folder(name: str) -> Path:
    """`name` is a head's folder, a training run's folder or a hub id."""
    path = Path(name).expanduser()
    for folder in (path / "head", path):
        if (folder / "config.json").is_file():
            return folder
    if path.exists() or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise UserError(f"checkpoint={name} is not a folder with a config.json")
    try:
        has_safetensors = any(file.endswith(".safetensors") for file in list_repo_files(name))
        weights = "model*.safetensors" if has_safetensors else "pytorch_model*.bin"
        return Path(snapshot_download(name, allow_patterns=["*.json", weights]))
    except Exception as error:  # the hub client and the network raise many kinds
        try:
            return Path(snapshot_download(name, local_files_only=True))
        except (OSError, ValueError):
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"checkpoint={name} is neither a folder nor a hub id that loads: {cause}") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """By their names on disk."""
    tensors: dict[str, Tensor] = {}
    for file in _weight_files(folder):
        try:
            entries = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise UserError(f"{file.name} is damaged, or holds more than tensors ({type(error).__name__})") from error
        for name, tensor in entries.items():
            if name in tensors or not isinstance(tensor, Tensor):
                raise UserError(f"its entry {name} is given twice, or is no tensor")
            tensors[name] = tensor
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict):
                raise UserError(f"its {index.name} has no weight_map")
            shards = sorted(set(weight_map.values()))
            return [folder / Path(shard).name for shard in shards]
    raise UserError(f"it has neither {' nor '.join(WEIGHT_FILES)}")
