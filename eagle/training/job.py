"""A training request, checked as far as it can be before the target's weights are read."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from eagle.config import DataConfig, HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.capture import data_settings
from eagle.data.mixing import check_sources
from eagle.data.store import Store, is_store
from eagle.heads import Architecture, Checkpoint, derive_architecture
from eagle.target.loading import canonical_name
from eagle.training.optimiser import launcher_precision, uses_deepspeed
from eagle.training.recipe import resolve_recipe


@dataclass
class Job:
    target: TargetConfig
    head: HeadConfig
    data: DataConfig
    train: TrainConfig
    tracker: TrackerConfig
    checkpoint: str | Path | None
    seed: int

    def __post_init__(self) -> None:
        self.store = Store(str(self.data.path)) if is_store(self.data.path) else None
        # The limit that a store was made with counts conversations, which may have given more samples.
        if self.store and self.data.limit not in (None, self.store.manifest["settings"]["data"]["limit"]):
            self.store = Store(self.store.folder, self.data.limit)
        self.start = Checkpoint(self.checkpoint) if self.checkpoint else None
        if self.store:
            self.target = self.store.target_settings(self.target)
        if self.start:
            self.target = self.start.target_settings(self.target)

    def check(self, config: PreTrainedConfig) -> Architecture:
        """Refuse what cannot work, and return the head's architecture."""
        arch = self.start.read(config)[0] if self.start else derive_architecture(self.head, config)
        if self.start and self.head not in (HeadConfig(), HeadConfig(kind=arch.kind)):
            raise ValueError("a head that starts from a checkpoint keeps its architecture; leave the head settings out")
        resolve_recipe(self.train, arch)
        if self.train.optimiser == "muon" and uses_deepspeed():
            raise ValueError("train.optimiser=muon needs whole matrices, which DeepSpeed splits; use adamw, or DDP")
        if launcher_precision() not in ("no", "bf16"):
            raise ValueError(f"the launcher's mixed precision {launcher_precision()} is not supported; use bf16 or no")
        if self.tracker.kind != "none" and not find_spec(self.tracker.kind):
            raise ValueError(f"tracker={self.tracker.kind} needs the {self.tracker.kind} package")
        if not self.store:
            check_sources(self.data)
            return arch
        self.store.check_taps(arch.taps)
        stored = self.store.manifest["settings"]["data"] | {"online": not self.store.taps}
        for key in ("turns", "answers", "online", "max_length", "temperature"):
            if (value := getattr(self.data, key)) not in (getattr(DataConfig, key), stored[key]):
                raise ValueError(f"data.{key}={value} cannot change the store {self.data.path}; give it to capture")
        return arch

    def settings(self, processes: int) -> dict[str, Any]:
        """Everything that decides the weights, and so must not change when a run continues."""
        target, store = self.target, self.store
        sizes = {"shards": len(store.train.paths), "samples": len(store.train)} if store else {}
        stored = store and {"store": store.manifest["settings"], **sizes}
        return {
            "target": {"name": canonical_name(target), "dtype": target.dtype, "template_args": target.template_args},
            "head": asdict(self.head),
            "data": stored or {"store": None} | data_settings(self.data),
            "train": asdict(self.train),
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "seed": self.seed,
            "processes": processes,
        }
