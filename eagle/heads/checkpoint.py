"""Saving heads, and loading them strictly from any layout. docs/checkpoints.md has the format."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from eagle.config import TargetConfig
from eagle.files import atomic, check_version, read_json, write_json
from eagle.heads import layouts
from eagle.heads.architecture import Architecture
from eagle.heads.base import Head, head_digest
from eagle.heads.build import build_head
from eagle.target import Target

log = logging.getLogger(__name__)

VERSION = 1
WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def save_head(head: Head, target: Target, folder: str | Path, **notes: Any) -> None:
    """`notes`, such as the recipe and the measured acceptance, go into the config."""
    arch = head.arch
    record = {
        "format_version": VERSION,
        "kind": arch.kind,
        "own_embedding": arch.own_embedding,
        "own_output": arch.own_output,
        **target.record(),
        "template_args": target.chat.template_args,
        "trained_length": head.trained_length,
    }
    config = layouts.write_config(arch, target.stored_dtype) | {"drafthead": record | notes}
    tensors = {
        layouts.disk_name(name, arch): tensor for name, tensor in with_membership(head.state_dict(), arch).items()
    }
    write_checkpoint(Path(folder), config, tensors)


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    with atomic(folder / WEIGHTS[0]) as scratch:
        save_file(
            {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, scratch, {"format": "pt"}
        )
    write_json(folder / "config.json", config)


def with_membership(tensors: dict[str, Tensor], arch: Architecture) -> dict[str, Tensor]:
    """Adds `t2d`, which says of each target token whether the draft vocabulary has it. A full one needs no map."""
    if arch.draft_vocab_size == arch.vocab_size:
        return {name: tensor for name, tensor in tensors.items() if name != "d2t"}
    ids = torch.arange(arch.draft_vocab_size) + tensors["d2t"].cpu()
    return tensors | {"t2d": torch.zeros(arch.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)}


class Checkpoint:
    """A head in a folder, in a training run's folder, or on the hub."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.folder = str(name), _find(str(name))
        self.config = read_json(self.folder / "config.json")
        self.record: dict[str, Any] = self.config.get("drafthead", {})
        if self.record:
            check_version(self.record.get("format_version"), VERSION, self.folder)

    def target_settings(self, settings: TargetConfig) -> TargetConfig:
        verifier = self.config.get("speculators_config", {}).get("verifier", {})
        name = settings.name or self.record.get("target") or verifier.get("name_or_path")
        if not name:
            raise ValueError(f"checkpoint={self.name} does not say which model it drafts for; give target.name")
        return settings.filled(name, self.record.get("template_args", {}))

    @cached_property
    def _tensors(self) -> dict[str, tuple[str, Tensor]]:
        """By name in the module: the name on disk, and the values."""
        tensors: dict[str, tuple[str, Tensor]] = {}
        for file in _weight_files(self.folder):
            try:
                read = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
            except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
                raise ValueError(
                    f"{file.name} is damaged, or holds more than tensors ({type(error).__name__})"
                ) from error
            for on_disk, tensor in read.items():
                if (name := layouts.module_name(on_disk)) in tensors or not isinstance(tensor, Tensor):
                    raise ValueError(f"its entry {on_disk} is given twice, or is no tensor")
                if name:
                    tensors[name] = on_disk, tensor
        return tensors

    @cached_property
    def digest(self) -> dict[str, str]:
        with self._blamed():
            return head_digest({name: tensor for name, (_, tensor) in self._tensors.items()})

    def provenance(self) -> dict[str, Any]:
        """What a head that starts from this one records of it."""
        known = {key: self.record.get(key) for key in ("target", "recipe", "started_from")}
        return {"checkpoint": self.name, "weights": self.digest, **known}

    def read(self, target: PreTrainedConfig) -> tuple[Architecture, dict[str, Tensor]]:
        """The architecture and the module's tensors, checked against each other and the target's config."""
        with self._blamed():
            arch = layouts.read_architecture(self.config, self._tensors, target.get_text_config())
            tensors = {name: tensor for name, (_, tensor) in self._tensors.items()}
            # An engine that cannot leave a bias out is given zeros.
            tensors = {n: t for n, t in tensors.items() if not (n.endswith("o_proj.bias") and not t.any())}
            membership = tensors.pop("t2d", None)
            if arch.kind == "eagle3" and arch.draft_vocab_size == arch.vocab_size:
                tensors.setdefault("d2t", torch.zeros(arch.vocab_size, dtype=torch.long))
            with torch.device("meta"):
                expected = build_head(arch).state_dict()
            if missing := [layouts.disk_name(name, arch) for name in expected if name not in tensors]:
                raise ValueError(f"it lacks the tensor {', '.join(missing)}")
            for name, tensor in tensors.items():
                on_disk = self._tensors.get(name, (name,))[0]
                if name not in expected:
                    raise ValueError(f"it has the unexpected tensor {on_disk}")
                if tensor.shape != expected[name].shape:
                    raise ValueError(f"{on_disk} has shape {list(tensor.shape)}, not {list(expected[name].shape)}")
                if tensor.is_floating_point() != expected[name].is_floating_point() or not tensor.isfinite().all():
                    raise ValueError(f"{on_disk} has values of the wrong type ({tensor.dtype}), or not finite")
            if "d2t" in tensors:
                _check_vocabulary(tensors["d2t"], membership, arch.vocab_size)
        return arch, tensors

    def load(self, target: Target, share_output: bool = True) -> Head:
        """An fp32 head attached to `target`. An EAGLE-3 head that will be trained keeps its own output layer."""
        arch, tensors = self.read(target.config)
        arch, tensors = share_equal(arch, tensors, target, share_output)
        if self.record and (differences := target.differences(self.record)):
            log.warning(
                "The head was trained for %s, and %s has %s. The output is unaffected, but fewer drafts may be "
                "accepted until the head is trained for this target.",
                self.record["target"],
                target.name,
                " and ".join(differences),
            )
        head = build_head(arch)
        head.load_state_dict(tensors)
        head.trained_length = self.record.get("trained_length")
        head.to(target.device).attach(target)
        return head

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"checkpoint={self.name} does not load: {error}") from error


def share_equal(
    arch: Architecture, tensors: dict[str, Tensor], target: Target, share_output: bool = True
) -> tuple[Architecture, dict[str, Tensor]]:
    """Drop the head's embedding or output layer where the target's gives the very same results."""

    def equal(name: str, theirs: Tensor) -> bool:
        return torch.equal(tensors[name], theirs.to("cpu", tensors[name].dtype))

    if arch.own_embedding and not arch.narrow and equal("embed_tokens.weight", target.embedding_table()):
        arch = replace(arch, own_embedding=False)
    # The target's output layer comes with the target's logit scale or cap. That suits EAGLE-1, which predicts the
    # target's final state. Any other head with an output layer of its own was trained without them.
    logits = torch.tensor([-100.0, 1.0, 100.0])
    may_share_output = arch.kind == "eagle1" or (share_output and torch.equal(target.finish_logits(logits), logits))
    if arch.own_output and may_share_output and not arch.narrow and arch.draft_vocab_size == arch.vocab_size:
        weight, bias = target.output_weights()
        arch = replace(arch, own_output=bool(bias.any()) or not equal("lm_head.weight", weight))
    owned = {"embed_tokens.weight": arch.own_embedding, "lm_head.weight": arch.own_output}
    return arch, {name: tensor for name, tensor in tensors.items() if owned.get(name, True)}


def _check_vocabulary(offsets: Tensor, membership: Tensor | None, vocab_size: int) -> None:
    ids = torch.arange(len(offsets)) + offsets
    if ids.min() < 0 or ids.max() >= vocab_size or (ids.diff() <= 0).any():
        raise ValueError(f"d2t does not hold offsets to distinct, ascending ids below {vocab_size}")
    if membership is not None and (
        membership.shape != (vocab_size,) or not torch.equal(membership.nonzero()[:, 0], ids)
    ):
        raise ValueError("d2t and t2d name different tokens")


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    for folder in (path / "head", path):
        if (folder / "config.json").is_file():
            return folder
    if path.exists() or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise ValueError(f"checkpoint={name} is not a folder with a config.json")
    try:
        safe = any(file.endswith(".safetensors") for file in list_repo_files(name))
        return Path(
            snapshot_download(name, allow_patterns=["*.json", "model*.safetensors" if safe else "pytorch_model*.bin"])
        )
    except Exception as error:  # the hub client and the network raise many kinds
        try:
            return Path(snapshot_download(name, local_files_only=True))
        except (OSError, ValueError):
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"checkpoint={name} is neither a folder nor a hub id that loads: {cause}") from error


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / Path(shard).name for shard in sorted(set(read_json(index)["weight_map"].values()))]
    raise ValueError(f"it has neither {' nor '.join(WEIGHTS)}")
