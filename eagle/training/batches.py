"""Samples packed end to end. The shift between features, tokens and labels is made here and nowhere else."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from eagle.data.samples import Sample
from eagle.data.store import Split, Store
from eagle.data.writer import compute_features
from eagle.target import Target

log = logging.getLogger(__name__)


@dataclass
class Packed:
    """N rows. Row i of a sample holds the target's feature i and token i + 1.

    So the draft that starts at row i reads row i + k's token at step k, and should predict the token of
    row i + k + 1, whose final feature gives the teacher's distribution for it.
    """

    features: Tensor  # [N, taps * H]
    final: Tensor  # [N, H]
    tokens: Tensor  # [N]
    positions: Tensor  # [N], from 0 in each sample
    labelled: Tensor  # [M]: the rows whose token is supervised
    bounds: list[int]

    def drafts(self, steps: int) -> tuple[Tensor, Tensor]:
        """[steps, M]: the row whose draft predicts each labelled token at each step, and whether it exists."""
        distance = torch.arange(1, steps + 1, device=self.tokens.device)[:, None]
        return (self.labelled - distance).clamp(min=0), self.positions[self.labelled] >= distance


def pack(samples: Sequence[Sample], taps: Sequence[int], target: Target) -> Packed:
    """The samples' features are those at `taps`, followed by the final one unless it is among them."""
    features = torch.cat([sample.features for sample in samples if sample.features is not None]).to(target.device)
    tokens = torch.tensor([token for sample in samples for token in sample.tokens[1:]], device=target.device)
    supervised = torch.tensor([flag for sample in samples for flag in (False, *sample.mask[2:])], device=target.device)
    sizes, width = [len(sample.tokens) - 1 for sample in samples], target.config.hidden_size
    return Packed(
        features=features[:, : len(taps) * width],
        final=features[:, -width:],
        tokens=tokens,
        positions=torch.cat([torch.arange(size, device=target.device) for size in sizes]),
        labelled=supervised.nonzero()[:, 0],
        bounds=[0, *accumulate(sizes)],
    )


def fill(order: Sequence[int], lengths: np.ndarray, budget: int) -> Iterator[list[int]]:
    """Whole samples in the given order, as many to a batch as fit in `budget` tokens, and at least one."""
    batch, used = list[int](), 0
    for index in order:
        if batch and used + lengths[index] > budget:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += lengths[index]
    if batch:
        yield batch


def epochs(lengths: np.ndarray, budget: int, seed: int) -> Iterator[list[int]]:
    """Batches without end. They depend on the seed alone, so a resumed run skips those that it has had."""
    for epoch in count():
        yield from fill(np.random.default_rng([seed, epoch]).permutation(len(lengths)).tolist(), lengths, budget)


class Loader:
    """Reads features from the store, or has the target compute them where the store has none."""

    def __init__(self, store: Store, target: Target, taps: Sequence[int], max_rejects: float) -> None:
        self.store, self.target, self.taps, self.max_rejects = store, target, taps, max_rejects
        self.wanted = list(dict.fromkeys([*taps, target.final]))
        store.check_taps(self.wanted)
        if not store.taps:
            target.tune()
        self._bad: set[str] = set()

    def load(self, split: Split, indices: Sequence[int]) -> Packed:
        samples = [split.read(index, self.wanted if self.store.taps else ()) for index in indices]
        for sample in samples:
            if sample.features is None:
                sample.features = compute_features(self.target, sample.tokens, self.wanted, self.store.dtype)
            if not sample.features.sum(dtype=torch.float32).isfinite():
                self._skip(sample)
        return pack(samples, self.taps, self.target)

    def _skip(self, sample: Sample) -> None:
        """It keeps its place with nothing supervised, so that every rank still has a batch to run."""
        if sample.origin not in self._bad and len(self._bad) < 5:
            log.warning("Skipping %s: the target's features for it are not finite", sample.origin)
        self._bad.add(sample.origin)
        if len(self._bad) > self.max_rejects * len(self.store.train):
            raise ValueError(
                f"the target's features are not finite for {len(self._bad)} samples, such as {sample.origin}"
            )
        sample.mask = [False] * len(sample.mask)
        sample.features = None if sample.features is None else torch.zeros_like(sample.features)
