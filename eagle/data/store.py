"""A feature store is a manifest and safetensors shards, read through memory maps. docs/data.md has the format."""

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
from eagle.errors import UserError
from eagle.files import atomic, check_version, read_json

VERSION = 1
MANIFEST = "store.json"
HELDOUT = "heldout"


def is_store(path: str | Path | None) -> bool:
    """Return whether `path` is a folder with a store's manifest, finished or not."""
    if path is None:
        return False
    return (Path(path).expanduser() / MANIFEST).is_file()


def shard_path(folder: Path, name: str) -> Path:
    """Return the file of a shard that the manifest lists as `name`."""
    return folder / f"{name}.safetensors"


def write_shard(path: Path, samples: Sequence[Sample], taps: Sequence[int], notes: dict[str, Any]) -> None:
    """Write the samples end to end, with `notes` and the samples' origins as metadata.

    Each tap is a tensor of its own, [tokens - samples, H], so a head reads only the ones that it uses.
    """
    lengths = []
    tokens = []
    mask = []
    features_by_sample = []
    for sample in samples:
        lengths.append(len(sample.tokens))
        tokens += sample.tokens
        mask += sample.mask
        if sample.features is not None:
            features_by_sample.append(sample.features.chunk(len(taps), -1))

    tensors = {
        "lengths": torch.tensor(lengths, dtype=torch.int32),
        "tokens": torch.tensor(tokens, dtype=torch.int32),
        "mask": torch.tensor(mask, dtype=torch.bool),
    }
    features_by_tap = zip(*features_by_sample, strict=True)
    for tap, features in zip(taps, features_by_tap, strict=False):  # a shard without samples has no features
        tensors[f"features.{tap}"] = torch.cat(features)
    notes = notes | {"origins": [sample.origin for sample in samples]}
    with atomic(path) as scratch:
        save_file(tensors, scratch, {"notes": json.dumps(notes)})


def open_shard(path: Path) -> Any:
    """Map a shard into memory, for use in a `with` block. Raise UserError if it is damaged."""
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def shard_notes(path: Path) -> dict[str, Any]:
    """Return the metadata that `write_shard` stored, without reading any tensor."""
    with open_shard(path) as shard:
        return json.loads(shard.metadata()["notes"])


class Split:
    """A split reads a store's training or held-out samples by number.

    It holds in memory only where each sample lies and how long it is.
    """

    def __init__(self, paths: Sequence[Path], limit: int | None = None) -> None:
        self.paths = paths
        locations = [np.zeros((0, 4), np.int64)]
        for shard_number, path in enumerate(paths):
            with open_shard(path) as shard:
                lengths = shard.get_tensor("lengths").numpy().astype(np.int64)
            shard_numbers = np.full_like(lengths, shard_number)
            indices = np.arange(len(lengths))
            starts = lengths.cumsum() - lengths
            locations.append(np.stack([shard_numbers, indices, starts, lengths], 1))
        # [samples, 4]: each sample's shard, its index in that shard, its first token there, and its length.
        self._locations = np.concatenate(locations)[:limit]
        self.lengths = self._locations[:, 3]

    def __len__(self) -> int:
        return len(self._locations)

    def read(self, index: int, taps: Sequence[int]) -> Sample:
        """Read one sample with the features of `taps`, [tokens - 1, taps * H]. With no taps it has no features."""
        shard_number, index_in_shard, start, length = self._locations[index].tolist()
        token_span = slice(start, start + length)
        # No sample has features for its last token, so each earlier sample moves the start back by one.
        feature_start = start - index_in_shard
        feature_span = slice(feature_start, feature_start + length - 1)
        # The shard is mapped for this read alone, so that pages already read do not pile up in the process.
        with open_shard(self.paths[shard_number]) as shard:
            tokens = shard.get_slice("tokens")[token_span].tolist()
            mask = shard.get_slice("mask")[token_span].tolist()
            features_by_tap = [shard.get_slice(f"features.{tap}")[feature_span] for tap in taps]
            features = torch.cat(features_by_tap, -1) if taps else None
            notes = json.loads(shard.metadata()["notes"])
        return Sample(notes["origins"][index_in_shard], tokens, mask, features)

    def token_counts(self, vocab_size: int) -> Tensor:
        """Count how often each token of the vocabulary is supervised. The result is [vocab_size]."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for shard_number, path in enumerate(self.paths):
            in_shard = self._locations[:, 0] == shard_number
            used = self.lengths[in_shard].sum()  # the limit may leave out the end of a shard
            with open_shard(path) as shard:
                tokens = shard.get_tensor("tokens")[:used]
                mask = shard.get_tensor("mask")[:used]
                counts += tokens[mask].bincount(minlength=vocab_size)
        return counts


class Store:
    """A store gives the splits `train` and `heldout` of a finished capture.

    One with no taps holds tokens only, and its features are computed as needed.
    """

    def __init__(self, folder: str | Path, limit: int | None = None) -> None:
        """Open the store in `folder`. `limit` keeps only the first so many training samples."""
        self.folder = Path(folder).expanduser()
        self.manifest = read_json(self.folder / MANIFEST)
        check_version(self.manifest.get("format_version"), VERSION, self.folder)
        if missing := {"target", "settings", "shards"} - self.manifest.keys():
            raise UserError(f"{self.folder / MANIFEST} is damaged: it lacks {', '.join(sorted(missing))}")
        if self.manifest["shards"] is None:
            raise UserError(f"the capture in {self.folder} is unfinished; run its command again to finish it")
        self.taps: list[int] = self.manifest["settings"]["taps"]
        self.dtype: torch.dtype = getattr(torch, self.manifest["settings"]["data"]["dtype"])
        self.train = Split([shard_path(self.folder, name) for name in self.manifest["shards"]], limit)
        self.heldout = Split([shard_path(self.folder, HELDOUT)])

    def target_settings(self, settings: TargetConfig) -> TargetConfig:
        """Complete `settings` with the target and the template arguments that the store was made with."""
        return settings.filled(self.manifest["target"], self.manifest["settings"]["template_args"])

    def check_taps(self, taps: Sequence[int]) -> None:
        """Raise UserError if the store holds features, but not those of all of `taps`."""
        if self.taps and not set(taps) <= set(self.taps):
            raise UserError(f"{self.folder} holds taps {self.taps}, but this head reads {list(taps)}")
