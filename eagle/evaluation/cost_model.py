"""speed-up = acceptance length x plain step time / round time, with both times from a short timing.

The times hardly depend on what a head has learnt, so an untrained one tells how good a trained one must be.
"""

import statistics
import time
from dataclasses import dataclass, replace

from eagle.config import DecodeConfig
from eagle.decoding import Sequence
from eagle.decoding.prefixes import PrefixCache
from eagle.decoding.scheduler import Scheduler
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.target.check import probe_tokens

TURNS, ROUNDS = 6, 5  # the two ways to decode take turns, of this many rounds each


@dataclass(frozen=True)
class Timing:
    context: int
    plain_step_ms: float
    round_ms: float

    @property
    def break_even(self) -> float:
        """The acceptance length below which drafting loses."""
        return self.round_ms / self.plain_step_ms

    def speedup(self, acceptance_length: float, prefill_share: float = 0.0) -> float:
        """`prefill_share` is the part of plain decoding's time that goes to prompts, which no draft shortens."""
        return 1 / (prefill_share + (1 - prefill_share) * self.break_even / acceptance_length)


def time_rounds(engine: Engine, context: int, batch_size: int | None = None) -> Timing:
    """With the engine's own draft and, unless it is given, batch size. Each sequence starts with `context` tokens."""
    depth = engine.fixed_depth()
    if not depth:
        raise UserError("the cost model needs a draft of one shape: decode=chain, static_tree or dynamic_tree")
    room = engine.target.max_positions - 2 * (depth + 1)
    if not 0 < context < room:
        raise UserError(f"context={context} must be from 1 to {room - 1}, for this target and draft")
    batch_size = batch_size or engine.settings.batch_size
    speculative = replace(
        engine.settings,
        lookup=False,
        drafters=[],
        stop=[],
        batch_size=batch_size,
        prefill_chunk=context + batch_size,
        max_new_tokens=(TURNS * ROUNDS + 3) * (depth + 1),
    )
    budget = engine.planner.plan(speculative).budget
    speculative = replace(speculative, cache_gib=budget.gib / 2)  # the two ways to decode each have a cache
    schedulers = [_past_prefill(engine, decode, context) for decode in (speculative.plain(), speculative)]
    seconds: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for scheduler, own_seconds in zip(schedulers, seconds, strict=True):
            for _ in range(ROUNDS):
                if scheduler.busy:
                    start = time.perf_counter()
                    scheduler.step()
                    own_seconds.append(time.perf_counter() - start)
    plain_step, round_ = (statistics.median(own_seconds) for own_seconds in seconds)
    return Timing(context, 1000 * plain_step, 1000 * round_)


def _past_prefill(engine: Engine, decode: DecodeConfig, context: int) -> Scheduler:
    """A full batch that has read its prompts. They are all the same, so only one is computed."""
    target = engine.target
    prompt = probe_tokens(context, target.vocab_size, target.device).tolist()
    sequences = [Sequence(index, prompt, decode, index, target) for index in range(decode.batch_size)]
    max_lengths = [sequence.max_length for sequence in sequences]
    scheduler = engine.planner.scheduler(decode, max_lengths, prefixes=PrefixCache(0))
    for sequence in sequences:
        sequence.end_tokens = frozenset()
        scheduler.add(sequence)
    scheduler.step()
    if scheduler.waiting:
        raise UserError(
            f"{len(sequences)} sequences of {context} tokens do not fit in the cache; raise decode.cache_gib"
        )
    while any(sequence.in_prefill for sequence in sequences):
        scheduler.step()
    return scheduler
