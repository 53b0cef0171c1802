"""The feature store: a manifest and safetensors shards, read through memory maps. docs/data.md has the format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle.config import TargetConfig
from eagle.data.samples import Sample
from eagle.files import atomic, check_version, read_json

VERSION = 1
MANIFEST = "store.json"
HELDOUT = "heldout"


def is_store(path: str | Path | None) -> bool:
    return path is not None and (Path(path).expanduser() / MANIFEST).is_file()


def shard_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def write_shard(path: Path, samples: Sequence[Sample], taps: Sequence[int], notes: dict[str, Any]) -> None:
    """Each tap is a tensor of its own, so a head reads only the ones that it uses."""
    tensors = {
        "lengths": torch.tensor([len(sample.tokens) for sample in samples], dtype=torch.int32),
        "tokens": torch.tensor([token for sample in samples for token in sample.tokens], dtype=torch.int32),
        "mask": torch.tensor([flag for sample in samples for flag in sample.mask], dtype=torch.bool),
    }
    parts = [sample.features.chunk(len(taps), -1) for sample in samples if sample.features is not None]
    for tap, states in zip(taps, zip(*parts, strict=True), strict=False):
        tensors[f"features.{tap}"] = torch.cat(states)
    notes = notes | {"origins": [sample.origin for sample in samples]}
    with atomic(path) as scratch:
        save_file(tensors, scratch, {"notes": json.dumps(notes)})


def open_shard(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def shard_notes(path: Path) -> dict[str, Any]:
    with open_shard(path) as shard:
        return json.loads(shard.metadata()["notes"])


class Split:
    """Samples by number. Only their lengths are held in memory."""

    def __init__(self, paths: Sequence[Path], limit: int | None = None) -> None:
        self.paths = paths
        places = [np.zeros((0, 4), np.int64)]
        for number, path in enumerate(paths):
            with open_shard(path) as shard:
                lengths = shard.get_tensor("lengths").numpy().astype(np.int64)
            rows = np.arange(len(lengths))
            places.append(np.stack([np.full_like(rows, number), rows, lengths.cumsum() - lengths, lengths], 1))
        self._places = np.concatenate(places)[:limit]
        self.lengths = self._places[:, 3]

    def __len__(self) -> int:
        return len(self._places)

    def read(self, index: int, taps: Sequence[int]) -> Sample:
        """With no taps, only tokens and mask."""
        number, row, start, length = self._places[index].tolist()
        # Mapped for this read alone, so that pages already read do not pile up in the process.
        with open_shard(self.paths[number]) as shard:
            tokens, mask = (shard.get_slice(name)[start : start + length].tolist() for name in ("tokens", "mask"))
            states = [shard.get_slice(f"features.{tap}")[start - row : start - row + length - 1] for tap in taps]
            origin = json.loads(shard.metadata()["notes"])["origins"][row]
            return Sample(origin, tokens, mask, torch.cat(states, -1) if taps else None)

    def token_counts(self, vocab_size: int) -> Tensor:
        """[V]: how often each token is supervised."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for number, path in enumerate(self.paths):
            with open_shard(path) as shard:
                used = slice(self.lengths[self._places[:, 0] == number].sum())
                tokens, mask = shard.get_tensor("tokens")[used], shard.get_tensor("mask")[used]
                counts += tokens[mask].bincount(minlength=vocab_size)
        return counts


class Store:
    """A finished store. One with no taps holds tokens only, and its features are computed as needed."""

    def __init__(self, folder: str | Path, limit: int | None = None) -> None:
        """`limit` keeps only the first so many training samples."""
        self.folder = Path(folder).expanduser()
        self.manifest = read_json(self.folder / MANIFEST)
        check_version(self.manifest.get("format_version"), VERSION, self.folder)
        if self.manifest["shards"] is None:
            raise ValueError(f"the capture in {self.folder} is unfinished; run its command again to finish it")
        self.taps: list[int] = self.manifest["settings"]["taps"]
        self.dtype: torch.dtype = getattr(torch, self.manifest["settings"]["data"]["dtype"])
        self.train = Split([shard_path(self.folder, name) for name in self.manifest["shards"]], limit)
        self.heldout = Split([shard_path(self.folder, HELDOUT)])

    def target_settings(self, settings: TargetConfig) -> TargetConfig:
        return settings.filled(self.manifest["target"], self.manifest["settings"]["template_args"])

    def check_taps(self, taps: Sequence[int]) -> None:
        if self.taps and not set(taps) <= set(self.taps):
            raise ValueError(f"{self.folder} holds taps {self.taps}, but this head reads {list(taps)}")
