"""Samples packed end to end. The shift between features, tokens and labels is made here and nowhere else."""

import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, count

import numpy as np
import torch

from eagle.attention import upload
from eagle.data.samples import Sample
from eagle.data.store import Split, Store
from eagle.errors import UserError
from eagle.methods import PackedBatch
from eagle.target import Target

log = logging.getLogger(__name__)

READ_AHEAD = {"cpu": 0, "cuda": 3}  # batches; on a CPU, reading would only take cores from training


def pack(samples: Sequence[Sample], taps: Sequence[int], target: Target) -> PackedBatch:
    """The samples' features are those at `taps`, followed by the final one unless it is the last of them."""
    device = target.device
    width = target.config.hidden_size
    features = torch.cat([s.features.to(device, non_blocking=True) for s in samples if s.features is not None])
    tokens = [token for sample in samples for token in sample.tokens[1:]]
    # A sample's second token is never predicted: a draft needs a feature and the token after it.
    is_supervised = [flag for sample in samples for flag in (False, *sample.mask[2:])]
    sizes = [len(sample.tokens) - 1 for sample in samples]
    return PackedBatch(
        features=features[:, : len(taps) * width],
        final=features[:, -width:],
        tokens=upload(tokens, device),
        positions=torch.cat([torch.arange(size) for size in sizes]).to(device, non_blocking=True),
        labelled=torch.tensor(is_supervised).nonzero()[:, 0].to(device, non_blocking=True),
        bounds=[0, *accumulate(sizes)],
    )


def fill_batches(order: Sequence[int], lengths: np.ndarray, budget: int) -> Iterator[list[int]]:
    """Whole samples in the given order, as many to a batch as fit in `budget` tokens, and at least one."""
    batch: list[int] = []
    tokens = 0
    for index in order:
        if batch and tokens + lengths[index] > budget:
            yield batch
            batch = []
            tokens = 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def epochs(lengths: np.ndarray, budget: int, seed: int) -> Iterator[list[int]]:
    """Batches without end. They depend on the seed alone, so a resumed run skips those that it has had."""
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(len(lengths)).tolist()
        yield from fill_batches(order, lengths, budget)


class Loader:
    """Reads features from the store, or has the target compute them where the store has none."""

    def __init__(self, store: Store, target: Target, taps: Sequence[int], max_rejects: float) -> None:
        self.store = store
        self.target = target
        self.taps = taps
        self.max_rejects = max_rejects
        self.wanted = list(taps) if taps and taps[-1] == target.final_tap else [*taps, target.final_tap]
        store.check_taps(self.wanted)
        if not store.taps:
            target.prepare()
        self._bad: set[str] = set()

    def load(self, split: Split, indices: Sequence[int]) -> PackedBatch:
        return self._batch(self._read(split, indices))

    def stream(self, split: Split, batches: Iterable[Sequence[int]]) -> Generator[PackedBatch, None, None]:
        """These batches in order. For a GPU, threads read the next ones while it trains."""
        ahead = READ_AHEAD[self.target.device.type]
        if not ahead:
            yield from (self.load(split, indices) for indices in batches)
            return
        with ThreadPoolExecutor(ahead) as threads:
            reads: deque[Future[list[Sample]]] = deque()
            for indices in batches:
                reads.append(threads.submit(self._read, split, indices))
                if len(reads) > ahead:
                    yield self._batch(reads.popleft().result())
            yield from (self._batch(read.result()) for read in reads)

    def _read(self, split: Split, indices: Sequence[int]) -> list[Sample]:
        """All that needs no device. Stored features go to pinned memory, from which a GPU copies without a wait."""
        samples = [split.read(index, self.wanted if self.store.taps else ()) for index in indices]
        for sample in samples:
            if sample.features is None:
                continue
            if not sample.features.sum(dtype=torch.float32).isfinite():
                self._skip(sample)
            if self.target.device.type == "cuda":
                with torch.cuda.device(self.target.device):  # a new thread would otherwise start CUDA on the first GPU
                    sample.features = sample.features.pin_memory()
        return samples

    def _batch(self, samples: list[Sample]) -> PackedBatch:
        if not self.store.taps:
            texts = [sample.tokens[:-1] for sample in samples]
            _, features = self.target.read_all(texts, self.wanted)
            by_sample = features.to(self.store.dtype).split([len(text) for text in texts])
            sums = torch.stack([own.sum(dtype=torch.float32) for own in by_sample])
            for sample, own, is_finite in zip(samples, by_sample, sums.isfinite().tolist(), strict=True):
                sample.features = own
                if not is_finite:
                    self._skip(sample)
        return pack(samples, self.taps, self.target)

    def _skip(self, sample: Sample) -> None:
        """It keeps its place with nothing supervised, so that every rank still has a batch to run."""
        if sample.origin not in self._bad and len(self._bad) < 5:
            log.warning("Skipping %s: the target's features for it are not finite", sample.origin)
        self._bad.add(sample.origin)
        if len(self._bad) > self.max_rejects * len(self.store.train):
            raise UserError(
                f"the target's features are not finite for {len(self._bad)} samples, such as {sample.origin}"
            )
        sample.mask = [False] * len(sample.mask)
        sample.features = None if sample.features is None else torch.zeros_like(sample.features)
