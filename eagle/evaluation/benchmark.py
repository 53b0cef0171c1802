"""Times the ways to decode against each other."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from eagle.decoding import Generation
from eagle.engine import Engine
from eagle.evaluation.baseline import StockGenerate

# (prompts, a seed for each, max_new_tokens) -> each prompt's new tokens
Baseline = Callable[[list[list[int]], list[int], int], list[list[int]]]

WARM_UP_TOKENS = 8


@dataclass
class Turn:
    """One answer, as each way to decode gave it. The ways are "head", "plain" and "transformers"."""

    generation: Generation  # with the head
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # its share of its batch's time


class Benchmark:
    """Runs each batch of prompts through every way to decode in turn, so that all meet the same machine."""

    def __init__(self, engine: Engine, plain: bool, transformers: bool) -> None:
        self.engine = engine
        self.turns: dict[int, Turn] = {}  # by the id of the generation
        self.phases: Counter[str] = Counter()  # the seconds of each phase, with the head
        self.rounds = 0  # with the head, each over the whole batch
        self.report: Callable[[], None] = lambda: None  # called after each batch
        self.baselines: dict[str, Baseline] = {}
        if plain:
            self.baselines["plain"] = partial(_decode_plainly, engine)
        if transformers:
            stock = StockGenerate(engine.target, engine.settings)
            self.baselines["transformers"] = lambda prompts, _, max_new_tokens: stock(prompts, max_new_tokens)

    def warm_up(self) -> None:
        """Run every way once, so that none is timed while it compiles or measures."""
        prompts = [self.engine.target.chat.user_turn_start()[:WARM_UP_TOKENS]]
        self.engine.generate(prompts, max_new_tokens=WARM_UP_TOKENS)
        for baseline in self.baselines.values():
            baseline(prompts, [0], WARM_UP_TOKENS)

    def __call__(self, prompts: list[list[int]], seeds: list[int]) -> list[Generation]:
        """Decode the prompts in every way, and return the generations with the head."""
        # A batch needs a queue behind it to stay full, so the ways alternate prompt by prompt only at batch size 1.
        if self.engine.settings.batch_size > 1 and prompts:
            return self._run(prompts, seeds)
        generations = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            generations += self._run([prompt], [seed])
        return generations

    def _run(self, prompts: list[list[int]], seeds: list[int]) -> list[Generation]:
        start = time.perf_counter()
        generations = self.engine.generate(prompts, seed=seeds)
        seconds = time.perf_counter() - start
        self.phases.update(self.engine.seconds)
        self.rounds += self.engine.rounds

        decoded = [index for index, generation in enumerate(generations) if not generation.error]
        turns = [Turn(generations[index]) for index in decoded]
        _record(turns, "head", [turn.generation.token_ids for turn in turns], seconds)
        decoded_prompts = [prompts[index] for index in decoded]
        decoded_seeds = [seeds[index] for index in decoded]
        for name, baseline in self.baselines.items():
            start = time.perf_counter()
            answers = baseline(decoded_prompts, decoded_seeds, self.engine.settings.max_new_tokens)
            _record(turns, name, answers, time.perf_counter() - start)

        self.turns |= {id(turn.generation): turn for turn in turns}
        self.report()
        return generations


def _decode_plainly(engine: Engine, prompts: list[list[int]], seeds: list[int], max_new_tokens: int) -> list[list[int]]:
    generations = engine.generate(
        prompts, seed=seeds, mode="plain", lookup=False, drafters=[], max_new_tokens=max_new_tokens
    )
    return [generation.token_ids for generation in generations]


def _record(turns: Sequence[Turn], way: str, answers: list[list[int]], seconds: float) -> None:
    """Note one way's answers. They share the batch's time in proportion to their lengths."""
    total_tokens = sum(map(len, answers))
    for turn, tokens in zip(turns, answers, strict=True):
        turn.token_ids[way] = tokens
        turn.seconds[way] = seconds * len(tokens) / total_tokens
