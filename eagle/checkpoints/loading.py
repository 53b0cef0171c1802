"""Loads a head strictly, from any layout that a method knows. A checkpoint never causes an import."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from eagle.checkpoints.files import find_folder, read_tensors
from eagle.checkpoints.saving import VERSION
from eagle.config import TargetConfig
from eagle.errors import UserError
from eagle.files import check_version, read_json
from eagle.methods import METHODS, Architecture, Head, build_head, head_digest
from eagle.methods.registry import Method
from eagle.methods.tensors import Tensors, share_embedding, share_output
from eagle.methods.vocabulary import decode_tokens
from eagle.target import Target

log = logging.getLogger(__name__)


class Checkpoint:
    """A head in a folder, in a training run's folder, or on the hub."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self.folder = find_folder(self.name)
        self.config = read_json(self.folder / "config.json")
        self.record: dict[str, Any] = self.config.get("drafthead", {})  # empty for another tool's head
        if self.record:
            check_version(self.record.get("format_version"), VERSION, self.folder)

    def target_settings(self, settings: TargetConfig) -> TargetConfig:
        """`settings`, with the target that the head remembers wherever the user has named none."""
        verifier = self.config.get("speculators_config", {}).get("verifier", {})
        name = settings.name or self.record.get("target") or verifier.get("name_or_path")
        if not name:
            raise UserError(f"checkpoint={self.name} does not say which model it drafts for; give target.name")
        return settings.filled(name, self.record.get("template_args", {}))

    @cached_property
    def method(self) -> Method:
        """Our own heads name their method. For another tool's, the methods are asked, the latest first."""
        if not self.record:
            methods = reversed(METHODS.entries.values())
            return next(method for method in methods if method.layout.recognises(self.config, self._on_disk))
        kind = self.record.get("kind")
        if kind not in METHODS.entries:
            plugin = self.record.get("plugin", "MODULE")
            raise UserError(f"the head's kind {kind!r} is from a plug-in that is not loaded; add plugins=[{plugin}]")
        return METHODS.entries[kind]

    @cached_property
    def digest(self) -> dict[str, str]:
        with self._named_in_errors():
            return head_digest(self._tensors)

    def provenance(self) -> dict[str, Any]:
        """What a head that starts from this one records of it."""
        known = {key: self.record.get(key) for key in ("target", "recipe", "started_from")}
        return {"checkpoint": self.name, "weights": self.digest, **known}

    def read(self, target: PreTrainedConfig) -> tuple[Architecture, Tensors]:
        """The architecture and the module's tensors, checked against each other and the target's config."""
        with self._named_in_errors():
            head_type, layout = self.method
            arch = layout.read_config(head_type, self.config, self._tensors, target.get_text_config())
            _check_target(arch, target.get_text_config())
            tensors = dict(layout.drop_unused(self._tensors))
            is_in_vocabulary = tensors.pop("t2d", None)
            with torch.device("meta"):
                expected = build_head(arch).state_dict()
            if "d2t" in expected and arch.draft_vocab_size == arch.vocab_size:  # a full vocabulary needs no map
                tensors.setdefault("d2t", torch.zeros(arch.vocab_size, dtype=torch.long))
            self._check_tensors(arch, tensors, expected)
            if "d2t" in tensors:
                _check_vocabulary(tensors["d2t"], is_in_vocabulary, arch.vocab_size)
        return arch, tensors

    def load(self, target: Target, for_training: bool = False) -> Head:
        """An fp32 head that is attached to `target`. It uses the target's layers in place of equal ones of its own."""
        arch, tensors = self.read(target.config)
        arch, tensors = share_embedding(arch, tensors, target)
        # The target's output layer comes with the target's logit scale or cap, which only some heads were trained
        # with. And a head that is trained further keeps its own, to train or to save.
        if self.method.head_type.predicts_final_state or not (for_training or _changes_logits(target)):
            arch, tensors = share_output(arch, tensors, target)
        if self.record and (differences := target.differences(self.record)):
            log.warning(
                "The head was trained for %s, and %s has %s. The output is unaffected, but fewer drafts may be "
                "accepted until the head is trained for this target.",
                self.record["target"],
                target.name,
                " and ".join(differences),
            )
        with torch.random.fork_rng(devices=[]):  # its random start is replaced at once
            head = build_head(arch)
        head.load_state_dict(tensors)
        head.trained_length = self.record.get("trained_length")
        if "frequent_tokens" in self.record:
            with self._named_in_errors():
                head.frequent_tokens = decode_tokens(self.record["frequent_tokens"], arch.vocab_size)
        head.to(target.device).attach(target)
        return head

    @cached_property
    def _on_disk(self) -> Tensors:
        return read_tensors(self.folder)

    @cached_property
    def _disk_names(self) -> dict[str, str]:
        """By name in the module."""
        layout = self.method.layout
        disk_names: dict[str, str] = {}
        for disk_name in self._on_disk:
            name = layout.module_name(disk_name)
            if name in disk_names:
                raise UserError(f"its entry {disk_name} is given twice")
            if name:
                disk_names[name] = disk_name
        return disk_names

    @property
    def _tensors(self) -> Tensors:
        """By name in the module."""
        return {name: self._on_disk[disk_name] for name, disk_name in self._disk_names.items()}

    def _check_tensors(self, arch: Architecture, tensors: Tensors, expected: Tensors) -> None:
        if missing := [self.method.layout.disk_name(name, arch) for name in expected if name not in tensors]:
            raise UserError(f"it lacks the tensor {', '.join(missing)}")
        for name, tensor in tensors.items():
            disk_name = self._disk_names.get(name, name)
            if name not in expected:
                raise UserError(f"it has the unexpected tensor {disk_name}")
            if tensor.shape != expected[name].shape:
                raise UserError(f"{disk_name} has shape {list(tensor.shape)}, not {list(expected[name].shape)}")
            if tensor.is_floating_point() != expected[name].is_floating_point() or not tensor.isfinite().all():
                raise UserError(f"{disk_name} has values of the wrong type ({tensor.dtype}), or not finite")

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UserError(f"checkpoint={self.name} does not load: {error}") from error


def _changes_logits(target: Target) -> bool:
    logits = torch.tensor([-100.0, 1.0, 100.0])
    return not torch.equal(target.finish_logits(logits), logits)


def _check_target(arch: Architecture, target: PreTrainedConfig) -> None:
    sizes = {"width": (arch.target_hidden_size, target.hidden_size), "vocabulary": (arch.vocab_size, target.vocab_size)}
    for name, (made_for, found) in sizes.items():
        if made_for != found:
            raise UserError(f"it was made for a target with a {name} of {made_for}, and this target's is {found}")
    if max(arch.taps, default=0) > target.num_hidden_layers:
        raise UserError(f"it reads the taps {list(arch.taps)}, and this target has {target.num_hidden_layers} layers")


def _check_vocabulary(offsets: Tensor, is_in_vocabulary: Tensor | None, vocab_size: int) -> None:
    ids = torch.arange(len(offsets)) + offsets
    if ids.min() < 0 or ids.max() >= vocab_size or (ids.diff() <= 0).any():
        raise UserError(f"d2t does not hold offsets to distinct, ascending ids below {vocab_size}")
    if is_in_vocabulary is None:
        return
    if is_in_vocabulary.shape != (vocab_size,) or not torch.equal(is_in_vocabulary.nonzero()[:, 0], ids):
        raise UserError("d2t and t2d name different tokens")
