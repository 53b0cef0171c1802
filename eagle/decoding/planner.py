"""From decode settings to a scheduler that is ready for sequences."""

import logging
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

from eagle.attention import KVCache
from eagle.backends.cpu.graphs import CpuGraphs
from eagle.backends.cuda.graphs import CudaGraphs
from eagle.backends.graphs import Graphs
from eagle.config import DecodeConfig
from eagle.decoding.cost_files import costs_path, load_costs, save_costs
from eagle.decoding.costs import RoundCosts
from eagle.decoding.draft_stats import Calibration, DraftStats
from eagle.decoding.drafter import DRAFTERS, NODES_PER_DRAFTER, DraftContext, Drafter, DraftHead
from eagle.decoding.memory import free_memory
from eagle.decoding.policy import SizePolicy
from eagle.decoding.pool import CacheBudget, CachePool
from eagle.decoding.prefixes import PrefixCache
from eagle.decoding.runner import Runner
from eagle.decoding.scheduler import Scheduler
from eagle.decoding.shapes import EAGLE1_PATHS, PLAIN, DynamicTree, StaticTree, TreeShape
from eagle.decoding.timing import measure_costs
from eagle.decoding.tuner import TreeSizeTuner, graph_sizes
from eagle.errors import UserError
from eagle.ranks import Ranks
from eagle.target import Target

log = logging.getLogger(__name__)

DEFAULT_DEPTH = {"chain": 3, "static_tree": 64, "dynamic_tree": 6, "auto": 8}
DEFAULT_BRANCHES = 10
CACHE_SHARE = 0.5  # of the free memory; the rest is left for activations, features and other programs


class Plan(NamedTuple):
    """What follows from decode settings before anything is timed or allocated."""

    shape: TreeShape  # of every round; under `auto`, the largest
    head: DraftHead | None  # None if it does not draft
    drafters: list[type[Drafter]]  # the others
    budget: CacheBudget
    in_graphs: bool

    @property
    def storage_key(self) -> tuple:
        return self.head, self.in_graphs


class _Storage(NamedTuple):
    """What the next batch reuses. Graphs hold the addresses of their caches, so the three stay together."""

    target_cache: KVCache
    head_cache: KVCache
    graphs: Graphs | None

    @property
    def slots(self) -> int:
        return self.target_cache.slots


class Planner:
    """Keeps what outlasts a batch: what `auto` has measured and learnt, the emptied caches, and their graphs.

    `head_for` gives the head as some settings need it, or None if there is no head.
    """

    def __init__(self, target: Target, head_for: Callable[[DecodeConfig], DraftHead | None]) -> None:
        self.target = target
        self._head_for = head_for
        self._costs: dict[tuple, RoundCosts] = {}
        self._stats: dict[tuple, DraftStats] = {}
        self._calibration = Calibration()
        self._idle: dict[tuple, _Storage] = {}  # by `Plan.storage_key`
        self._free_memory = cache(free_memory)  # once, so that this engine's own cache does not shrink its budget
        self._warn = cache(log.warning)  # each message once

    def plan(self, decode: DecodeConfig) -> Plan:
        head = None if decode.mode == "plain" else self._head_for(decode)
        # A fixed shape, or a CUDA graph, verifies all that lookup proposes, however unlikely.
        cannot_lose = decode.mode == "auto" and not self.target.backend.tuning.graphs
        uses_lookup = cannot_lose if decode.lookup is None else decode.lookup
        names = dict.fromkeys(["lookup", *decode.drafters] if uses_lookup else decode.drafters)
        drafters = [DRAFTERS.get(name, "decode.drafters") for name in names]
        shape = self._shape(decode, head, has_other_drafters=bool(drafters))
        if not shape.depth:
            head = None

        scratch = shape.scratch + NODES_PER_DRAFTER * (len(drafters) + (head is not None))
        specs = [*self.target.specs, *(head.specs if head else ())]
        budget = CacheBudget.of(specs, scratch, lambda device: self._cache_bytes(decode, device))
        in_graphs = self._can_use_graphs([head.drafter_type, *drafters] if head else drafters)
        if in_graphs:
            budget = replace(budget, slots=budget.slots - budget.slots_for(0))  # the pool's padding
        slots = Ranks(self.target.settings.tensor_parallel > 1).least(budget.slots)  # ranks must admit alike
        return Plan(shape, head, drafters, replace(budget, slots=slots), in_graphs)

    def scheduler(
        self,
        decode: DecodeConfig,
        max_lengths: Iterable[int] | None = None,
        capture: Iterable[int] = (),
        prefixes: PrefixCache | None = None,
    ) -> Scheduler:
        """`max_lengths` are those of all the sequences that it will get, if they are known."""
        plan = self.plan(decode)
        policy = self._policy(decode, plan)
        if max_lengths is None:
            max_lengths = [self.target.max_positions] * decode.batch_size
        storage = self._storage(plan, plan.budget.pool_slots(max_lengths, decode.batch_size))
        pool = CachePool(storage.target_cache, storage.head_cache, plan.budget, padded=plan.in_graphs)
        context = DraftContext(self.target, decode, pool)
        head_drafter = plan.head.drafter(context) if plan.head else None
        others = [drafter(context) for drafter in plan.drafters]
        runner = Runner(context, policy, head_drafter, others, storage.graphs, capture, prefixes)
        weakref.finalize(runner, self._keep_storage, plan, storage, pool)
        return Scheduler(runner)

    def _shape(self, decode: DecodeConfig, head: DraftHead | None, has_other_drafters: bool) -> TreeShape:
        if decode.mode == "plain":
            return PLAIN
        if head is None:
            if decode.mode != "auto":
                raise UserError(f"decode={decode.mode} needs a head: give a checkpoint")
            return DynamicTree(0, 1, decode.nodes) if has_other_drafters else PLAIN

        depth = DEFAULT_DEPTH[decode.mode] if decode.depth is None else decode.depth
        depth = min(depth, head.max_depth or depth)
        vocab_size = len(head.vocabulary)
        if decode.mode in ("auto", "dynamic_tree"):
            return DynamicTree(depth, min(decode.branches or DEFAULT_BRANCHES, vocab_size), decode.nodes)
        if not depth:
            return PLAIN
        chain = [[0] * length for length in range(1, depth + 1)]
        paths = chain if decode.mode == "chain" else decode.paths or EAGLE1_PATHS
        shape = StaticTree([path for path in paths if len(path) <= depth], self.target.device)
        if shape.branches > vocab_size:
            raise UserError(f"decode.paths asks for {shape.branches} children of a head that knows {vocab_size} tokens")
        return shape

    def _policy(self, decode: DecodeConfig, plan: Plan) -> SizePolicy:
        if decode.mode != "auto" or not isinstance(plan.shape, DynamicTree):
            return SizePolicy(plan.shape)
        if plan.in_graphs and not plan.head:  # a graph verifies all that the other drafters propose
            return SizePolicy(PLAIN)
        timed = (decode.batch_size, plan.head and len(plan.head.vocabulary), plan.in_graphs)
        if timed not in self._costs:
            self._costs[timed] = self._find_costs(plan, decode.batch_size)
        stats = self._stats.setdefault((decode.temperature > 0, plan.head), DraftStats())
        sizes = graph_sizes(plan.shape) if plan.in_graphs else None
        return TreeSizeTuner(plan.shape, sizes, self._costs[timed], self._calibration, stats, self.target.device)

    def _find_costs(self, plan: Plan, batch_size: int) -> RoundCosts:
        """Those that an earlier process left, or new ones. What the rounds make of them is saved at the end."""
        measure = partial(measure_costs, self.target, plan.head, batch_size, plan.budget, self._new_graphs(plan))
        if self.target.settings.tensor_parallel > 1:  # ranks must choose alike, so none may follow its own clock
            return replace(measure(), learns=False)
        path = costs_path(self.target, plan.head, batch_size, plan.in_graphs)
        costs = load_costs(path) or measure()
        weakref.finalize(self, save_costs, path, costs)
        return costs

    def _cache_bytes(self, decode: DecodeConfig, device: torch.device) -> int:
        if decode.cache_gib is None:
            return int(CACHE_SHARE * self._free_memory(device))
        return int(decode.cache_gib * 2**30)

    def _can_use_graphs(self, drafters: list[type[Drafter]]) -> bool:
        if not self.target.backend.tuning.graphs:
            return False
        for drafter in drafters:
            if not drafter.graph_safe:
                self._warn("Decoding runs without CUDA graphs, which is slower: %s is not graph_safe", drafter.__name__)
                return False
        return True

    def _storage(self, plan: Plan, slots: int) -> _Storage:
        """Reuse an earlier batch's where it suits. Capturing its graphs again would take longer than most answers."""
        padding = plan.budget.slots_for(0) if plan.in_graphs else 0
        key = plan.storage_key
        if key in self._idle and slots <= self._idle[key].slots - padding <= plan.budget.slots:
            return self._idle.pop(key)
        self._idle.pop(key, None)
        # A power of two leaves room, so that the next call's longer prompt seldom needs a new one.
        slots = min(1 << (slots - 1).bit_length(), max(plan.budget.slots, slots)) + padding
        if slots + sum(idle.slots for idle in self._idle.values()) > plan.budget.slots + padding:
            self._idle.clear()
        head_cache = KVCache(plan.head.specs if plan.head else [], slots)
        return _Storage(KVCache(self.target.specs, slots), head_cache, self._new_graphs(plan))

    def _new_graphs(self, plan: Plan) -> Graphs | None:
        if plan.in_graphs:
            return CudaGraphs(self.target.device)
        return CpuGraphs() if self.target.backend.tuning.recorded else None

    def _keep_storage(self, plan: Plan, storage: _Storage, pool: CachePool) -> None:
        pool.free_all()  # of a stream that was abandoned
        self._idle[plan.storage_key] = storage
