"""speed-up = acceptance length x plain step time / round time, with both times from a short timing.

The times hardly depend on what a head has learnt, so an untrained one tells how good a trained one must be.
"""

import statistics
import time
from dataclasses import dataclass, replace

from eagle.config import DecodeConfig
from eagle.decoding import Engine
from eagle.decoding.prefixes import Prefixes
from eagle.decoding.scheduler import Scheduler
from eagle.decoding.sequence import Row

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


def time_rounds(engine: Engine, context: int, rows: int | None = None) -> Timing:
    """With the engine's own draft and, unless `rows` is given, batch size; each row has `context` tokens."""
    if not (depth := engine.fixed_depth()):
        raise ValueError("the cost model needs a draft of one shape: decode=chain, static_tree or dynamic_tree")
    room = engine.target.max_positions - 2 * (depth + 1)
    if not 0 < context < room:
        raise ValueError(f"context={context} must be from 1 to {room - 1}, for this target and draft")
    decode = replace(engine.settings, lookup=False, stop=[], max_new_tokens=engine.target.max_positions)
    decode = replace(decode, batch_size=rows or decode.batch_size)
    ways = [_filled(engine, settings, context) for settings in (decode.plain(), decode)]
    times: list[list[float]] = [[], []]
    for _ in range(TURNS):
        for scheduler, found in zip(ways, times, strict=True):
            for _ in range(ROUNDS):
                if scheduler.busy:
                    start = time.perf_counter()
                    scheduler.step()
                    found.append(time.perf_counter() - start)
    return Timing(context, *(1000 * statistics.median(found) for found in times))


def _filled(engine: Engine, decode: DecodeConfig, context: int) -> Scheduler:
    """A full batch, past its prompts. They are all the same, so only one is computed."""
    scheduler = engine.scheduler(replace(decode, prefill_chunk=context + decode.batch_size), prefixes=Prefixes(0))
    prompt = [(11 + 37 * place) % min(engine.target.vocab_size, 997) for place in range(context)]
    for index in range(decode.batch_size):
        scheduler.waiting.append(row := Row(index, prompt, decode, index, engine.target))
        row.end_tokens = frozenset()
    while scheduler.waiting:
        scheduler.step()
    return scheduler
