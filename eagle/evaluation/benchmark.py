"""Times the ways to decode against each other."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from eagle.decoding import Generation
from eagle.engine import Engine
from eagle.evaluation.baseline import StockGenerate


@dataclass
class Turn:
    generation: Generation
    written: dict[str, list[int]] = field(default_factory=dict)  # by each way to decode
    seconds: dict[str, float] = field(default_factory=dict)  # its share of its batch's


class Benchmark:
    """Runs each batch of prompts through every way to decode in turn, so that all meet the same machine."""

    def __init__(self, engine: Engine, plain: bool, transformers: bool) -> None:
        self.engine, self.turns = engine, dict[int, Turn]()
        self.phases: Counter[str] = Counter()
        self.steps = 0  # rounds of the whole batch
        self.others: dict[str, Callable[[list[list[int]], list[int], int], list[list[int]]]] = {}
        if plain:
            self.others["plain"] = lambda prompts, seeds, most: [
                generation.token_ids
                for generation in engine.generate(
                    prompts, seed=seeds, mode="plain", lookup=False, drafters=[], max_new_tokens=most
                )
            ]
        if transformers:
            stock = StockGenerate(engine.target, engine.settings)
            self.others["transformers"] = lambda prompts, _, most: stock(prompts, most)
        self.report: Callable[[], None] = lambda: None

    def warm_up(self) -> None:
        prompts = [self.engine.target.chat.user_turn_start()[:8]]
        self.engine.generate(prompts, max_new_tokens=8)
        for other in self.others.values():
            other(prompts, [0], 8)

    def __call__(self, prompts: list[list[int]], seeds: list[int]) -> list[Generation]:
        # A batch needs a queue behind it to stay full, so only single rows alternate one by one.
        size = 1 if self.engine.settings.batch_size == 1 else max(len(prompts), 1)
        starts = range(0, len(prompts), size)
        return [g for at in starts for g in self._run(prompts[at : at + size], seeds[at : at + size])]

    def _run(self, prompts: list[list[int]], seeds: list[int]) -> list[Generation]:
        start = time.perf_counter()
        generations = self.engine.generate(prompts, seed=seeds)
        seconds = time.perf_counter() - start
        self.phases.update(self.engine.seconds)
        self.steps += self.engine.rounds
        good = [index for index, generation in enumerate(generations) if not generation.error]
        turns = [Turn(generations[index]) for index in good]
        _record(turns, "head", [turn.generation.token_ids for turn in turns], seconds)
        for name, other in self.others.items():
            start = time.perf_counter()
            written = other([prompts[i] for i in good], [seeds[i] for i in good], self.engine.settings.max_new_tokens)
            _record(turns, name, written, time.perf_counter() - start)
        self.turns |= {id(turn.generation): turn for turn in turns}
        self.report()
        return generations


def _record(turns: Sequence[Turn], name: str, written: list[list[int]], seconds: float) -> None:
    total = sum(map(len, written))
    for turn, tokens in zip(turns, written, strict=True):
        turn.written[name], turn.seconds[name] = tokens, seconds * len(tokens) / total
