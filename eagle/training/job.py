"""A training request, checked as far as it can be before the target's weights are read."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from eagle.checkpoints import Checkpoint
from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import data_settings
from eagle.data.mixing import check_sources
from eagle.data.store import Store, is_store
from eagle.errors import UserError
from eagle.methods import Architecture, derive_architecture
from eagle.target.loading import canonical_name
from eagle.training.callbacks import Callback
from eagle.training.losses import LOSSES, Loss
from eagle.training.optimiser import launcher_precision, uses_deepspeed
from eagle.training.recipe import resolve_recipe

FIXED_BY_A_STORE = ("turns", "answers", "online", "max_length", "temperature")


@dataclass
class TrainingJob:
    target: TargetConfig
    head: HeadConfig
    data: DataConfig
    train: TrainConfig
    tracker: TrackerConfig
    checkpoint: str | Path | None
    seed: int
    losses: Mapping[str, Loss] = field(default_factory=lambda: LOSSES.entries)  # that `train.losses` can name
    callbacks: Sequence[Callback] = ()
    owns_process: bool = False  # it is a command, and so may hold signals that already have a handler

    def __post_init__(self) -> None:
        self.store = _open_store(self.data) if is_store(self.data.path) else None
        self.start = Checkpoint(self.checkpoint) if self.checkpoint else None
        if self.store:
            self.target = self.store.target_settings(self.target)
        if self.start:
            self.target = self.start.target_settings(self.target)

    def check(self, config: PreTrainedConfig) -> Architecture:
        """Refuse what cannot work on a target with this config, and return the head's architecture."""
        if self.start:
            arch, _ = self.start.read(config)
            if self.head not in (HeadConfig(), HeadConfig(kind=arch.kind)):
                raise UserError(
                    "a head that starts from a checkpoint keeps its architecture; leave the head settings out"
                )
        else:
            arch = derive_architecture(self.head, config)
        resolve_recipe(self.train, arch, known_losses=self.losses)
        if self.train.optimiser == "muon" and uses_deepspeed():
            raise UserError("train.optimiser=muon needs whole matrices, which DeepSpeed splits; use adamw, or DDP")
        if launcher_precision() not in ("no", "bf16"):
            raise UserError(f"the launcher's mixed precision {launcher_precision()} is not supported; use bf16 or no")
        if self.tracker.kind != "none" and not find_spec(self.tracker.kind):
            raise UserError(f"tracker={self.tracker.kind} needs the {self.tracker.kind} package")
        if self.store:
            self._check_store(self.store, arch)
        else:
            check_sources(self.data)
        return arch

    def settings(self, processes: int) -> dict[str, Any]:
        """Everything that decides the weights, and so must not change when a run continues."""
        if self.store:
            samples = self.store.train
            data = {"store": self.store.manifest["settings"], "shards": len(samples.paths), "samples": len(samples)}
        else:
            data = {"store": None} | data_settings(self.data)
        target = self.target
        return {
            "target": {
                "name": canonical_name(target),
                "dtype": target.dtype,
                "template_args": target.template_args,
                "quantize": target.quantize,
            },
            "head": asdict(self.head),
            "data": data,
            "train": asdict(self.train),
            "checkpoint": str(self.checkpoint) if self.checkpoint else None,
            "seed": self.seed,
            "processes": processes,
        }

    def _check_store(self, store: Store, arch: Architecture) -> None:
        store.check_taps(arch.taps)
        stored = store.manifest["settings"]["data"] | {"online": not store.taps}
        for key in FIXED_BY_A_STORE:
            value = getattr(self.data, key)
            if value not in (getattr(DataConfig, key), stored[key]):
                raise UserError(f"data.{key}={value} cannot change the store {self.data.path}; give it to capture")


def _open_store(data: DataConfig) -> Store:
    store = Store(str(data.path))
    # The limit that a store was made with counts conversations, which may have given more samples.
    if data.limit in (None, store.manifest["settings"]["data"]["limit"]):
        return store
    return Store(store.folder, data.limit)
