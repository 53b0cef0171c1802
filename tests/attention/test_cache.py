"""Seeded property tests of the ragged cache, against a dense copy of each sequence's keys and values."""

import random
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest
import torch

from eagle.attention import AttentionMetadata, CachedAttention, KVCache, LayerSpec, SlotAllocator
from eagle.backends import cpu
from eagle.backends.kernels import KERNELS, kernel_for_layer
from eagle.decoding.pool import CacheBudget, CachePool
from eagle.decoding.step import commit_path
from tests.reference import one_query

CPU = torch.device("cpu")
SPECS = [
    LayerSpec(2, 64, 0.2, torch.float32, CPU),
    LayerSpec(1, 16, 0.3, torch.float32, CPU, window=9),
    LayerSpec(2, 64, 0.2, torch.float32, CPU),
]
HEADS = 4
SCRATCH = 8


class Tracked:
    """What the pool needs of a sequence, and for each layer the dense keys and values [2, tokens, kv_heads, d]."""

    def __init__(self, max_length):
        self.max_length = max_length
        self.dense = [torch.zeros(2, 0, spec.kv_heads, spec.head_dim) for spec in SPECS]

    @property
    def num_cached(self):
        return self.dense[0].shape[1]

    def commit(self, entries):
        self.dense = [torch.cat(pair, 1) for pair in zip(self.dense, entries, strict=True)]


class Simulation:
    """A pool under random passes. Every query of every pass is compared with attention over the dense copy."""

    def __init__(self, seed, kernel):
        torch.manual_seed(seed)
        self.rng = random.Random(seed)
        self.kernels = [KERNELS[kernel_for_layer(kernel, spec)] for spec in SPECS]
        self.bytes = self.rng.randint(200, 500) * sum(spec.bytes_per_token for spec in SPECS)
        self.budget = CacheBudget.of(SPECS, SCRATCH, lambda _: self.bytes)
        self.cache = KVCache(SPECS, self.budget.slots)
        self.pool = CachePool(self.cache, KVCache([], self.budget.slots), self.budget)
        self.running = []
        self.seen = SimpleNamespace(waits=0, moves=0)

    def join(self):
        sequence = Tracked(self.rng.choice([3, 20, 40, 90, 170]))
        starts = [each.extent.start for each in self.running]
        reserved = sum(self.budget.slots_for(each.max_length) for each in [*self.running, sequence])
        admitted = self.pool.allocate(sequence)
        assert admitted == (reserved <= self.budget.slots)  # gaps never keep a sequence out
        self.seen.moves += starts != [each.extent.start for each in self.running]
        self.seen.waits += not admitted
        if admitted:
            self.running.append(sequence)

    def leave(self):
        if self.running:
            self.pool.free(self.running.pop(self.rng.randrange(len(self.running))))

    def prefill(self):
        if sequences := self._choose(room=1):
            counts = [self.rng.randint(1, min(60, each.max_length - each.num_cached)) for each in sequences]
            metadata = AttentionMetadata.causal(self._spans(sequences), counts)
            seen = [[range(token + 1) for token in range(count)] for count in counts]
            entries = self._attend(sequences, metadata, seen, [range(count) for count in counts])
            for sequence, own in zip(sequences, entries, strict=True):
                sequence.commit(own)

    def verify(self):
        """A random tree for each sequence, of which a random path is accepted."""
        size = self.rng.randint(1, SCRATCH)
        if not (sequences := self._choose(room=size)):
            return
        paths = [[[0]] for _ in sequences]
        for own in paths:
            own += ([*self.rng.choice(own), node] for node in range(1, size))
        depths = [[len(path) - 1 for path in own] for own in paths]
        metadata = self._masked(sequences, paths, depths)
        entries = self._attend(sequences, metadata, paths, depths)

        accepted = [self.rng.choice(own) for own in paths]
        longest = max(map(len, accepted))
        commit_path(self.cache, metadata.spans, torch.tensor([path + [0] * (longest - len(path)) for path in accepted]))
        for sequence, own, path in zip(sequences, entries, accepted, strict=True):
            sequence.commit([layer[:, path] for layer in own])

    def draft_block(self):
        """A block whose tokens all see each other, as in a diffusion drafter. Nothing is committed."""
        size = self.rng.randint(2, SCRATCH)
        if sequences := self._choose(room=0):
            seen = [[range(size)] * size] * len(sequences)
            depths = [list(range(size))] * len(sequences)
            self._attend(sequences, self._masked(sequences, seen, depths), seen, depths)

    def check_storage(self):
        extents = sorted((each.extent for each in self.running), key=lambda extent: extent.start)
        assert all(first.end <= second.start for first, second in pairwise(extents))
        assert sum(layer.nbytes for layer in self.cache.layers) <= self.bytes
        for sequence in self.running:
            start = sequence.extent.start
            for layer, dense in zip(self.cache.layers, sequence.dense, strict=True):
                assert torch.equal(layer[:, :, start : start + sequence.num_cached].transpose(1, 2), dense)

    def _choose(self, room):
        able = [each for each in self.running if each.max_length - each.num_cached >= room]
        return self.rng.sample(able, min(len(able), self.rng.randint(1, 4)))

    def _spans(self, sequences):
        return self.pool.spans(sequences, [each.num_cached for each in sequences])

    def _masked(self, sequences, seen, depths):
        mask = torch.tensor([[[node in nodes for node in range(len(own))] for nodes in own] for own in seen])
        return AttentionMetadata.masked(self._spans(sequences), mask, torch.tensor(depths))

    def _attend(self, sequences, metadata, seen, depths):
        """Query q of sequence b sees the new tokens `seen[b][q]`. Returns each sequence's new entries, by layer."""
        entries = [[] for _ in sequences]
        for layer, spec in enumerate(SPECS):
            query = torch.randn(1, metadata.bounds[-1], HEADS, spec.head_dim)
            new = torch.randn(2, metadata.bounds[-1], spec.kv_heads, spec.head_dim)
            output = CachedAttention(self.cache, layer, metadata, self.kernels[layer])(query, new[:1], new[1:])
            for index, (first, end) in enumerate(pairwise(metadata.bounds)):
                own = new[:, first:end]
                entries[index].append(own)
                prefix = sequences[index].dense[layer]
                for token in self.rng.sample(range(end - first), min(2, end - first)):
                    nodes = list(seen[index][token])
                    keys = torch.cat([prefix, own[:, nodes]], 1)
                    key_depths = torch.tensor([*range(-prefix.shape[1], 0), *(depths[index][n] for n in nodes)])
                    in_window = depths[index][token] - key_depths < (spec.window or 999)
                    expected = one_query(query[0, first + token], *keys[:, in_window], spec)
                    torch.testing.assert_close(output[0, first + token], expected, atol=2e-5, rtol=0)
        return entries


@pytest.mark.parametrize("kernel", ["sdpa", "dense", "torch_flash", *["native"] * cpu.SUPPORTED])
def test_random_joins_leaves_acceptances_and_budgets_keep_every_sequence_whole(kernel):
    waits = moves = 0
    for seed in range(6):
        run = Simulation(seed, kernel)
        actions = [run.join] * 4 + [run.leave, run.prefill, run.verify] * 2 + [run.draft_block]
        for _ in range(110):
            run.rng.choice(actions)()
            run.check_storage()
        waits += run.seen.waits
        moves += run.seen.moves
    assert waits > 10
    assert moves > 3


@pytest.mark.parametrize("seed", range(10))
def test_the_allocator_moves_contents_with_their_extents(seed):
    rng = random.Random(seed)
    memory = [None] * rng.randint(20, 90)

    def move(extent, start):
        memory[start : start + extent.capacity] = memory[extent.start : extent.end]

    allocator = SlotAllocator(len(memory))
    owners = {}
    for name in range(300):
        if owners and rng.random() < 0.4:
            allocator.free(owners.pop(rng.choice(list(owners))))
        size = rng.randint(1, 25)
        fits = size + sum(extent.capacity for extent in owners.values()) <= len(memory)
        extent = allocator.allocate(size, move)
        assert (extent is not None) == fits
        if extent:
            assert extent.end <= len(memory)
            owners[name] = extent
            memory[extent.start : extent.end] = [name] * size
        assert all(memory[own.start : own.end] == [owner] * own.capacity for owner, own in owners.items())


def test_a_pass_that_would_write_into_a_neighbour_is_refused():
    run = Simulation(0, "dense")
    sequence = Tracked(8)
    run.pool.allocate(sequence)
    with pytest.raises(RuntimeError, match="past the end of its sequence's cache"):
        AttentionMetadata.causal(run.pool.spans([sequence], [8]), [SCRATCH + 1])


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux takes pages back")
def test_on_a_cpu_memory_follows_the_slots_that_are_written():
    process = psutil.Process()
    spec = LayerSpec(2, 64, 1.0, torch.float32, CPU)  # 1 KiB a token

    def mib_since(start):
        return (process.memory_info().rss - start) / 2**20

    start = process.memory_info().rss
    cache = KVCache([spec] * 4, 2**18)  # 1 GiB
    assert mib_since(start) < 8
    for layer in cache.layers:
        layer[:, :, 1000 : 1000 + 2**14] = 1
    assert 56 < mib_since(start) < 72
    cache.release(1000, 2**14)
    assert mib_since(start) < 8
