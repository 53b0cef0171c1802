"""Is `decode=auto` as fast as the best fixed draft? Settings take turns on the same prompts.

The turns are a few rounds long, since a shared machine's speed drifts by more than the differences in question.

python experiments/draft_sizes.py runs/demo/head --prompts mt_bench.jsonl
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from eagle import Engine, PromptsConfig, TargetConfig
from eagle.decoding import Generation, acceptance_length
from eagle.evaluation.metrics import loops
from eagle.evaluation.prompts import Prompts
from eagle.methods import new_head


def tree(depth: int, nodes: int) -> dict[str, Any]:
    return {"mode": "dynamic_tree", "depth": depth, "nodes": nodes, "branches": 2}


def chain(depth: int) -> dict[str, Any]:
    return {"mode": "chain", "depth": depth}


TURN_TOKENS = 8  # of each sequence
FIXED = {  # the drafts to try at each batch size
    1: [chain(1), chain(2), chain(3), chain(5), tree(3, 4), tree(3, 6), tree(4, 8)],
    4: [chain(1), chain(2), chain(3), tree(2, 4)],
    16: [chain(1), chain(2)],
}


@dataclass
class Run:
    """One engine with one setting, and its totals so far."""

    engine: Engine
    settings: dict[str, Any]
    tokens: int = 0
    seconds: float = 0.0
    answers: dict[int, Generation] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def decode(self, prompts: list[Any], batch_size: int) -> Iterator[None]:
        """Yields after each turn."""
        turn_end = self.tokens + TURN_TOKENS * batch_size
        start = time.perf_counter()
        for update in self.engine.stream(prompts, batch_size=batch_size, **self.settings):
            self.tokens += len(update.token_ids)
            if update.generation.finish_reason:
                self.answers[id(update.generation)] = update.generation
            is_first_token = not update.tree
            if self.tokens >= turn_end or is_first_token:
                self.seconds += time.perf_counter() - start
                yield
                turn_end = self.tokens + TURN_TOKENS * batch_size
                start = time.perf_counter()
        self.seconds += time.perf_counter() - start


def compare(runs: dict[str, Run], prompts: list[Any], batch_size: int, repeats: int) -> None:
    """Let the runs take turns on the prompts, and print a line for each."""
    for run in runs.values():
        run.engine.generate("Hello", batch_size=batch_size, max_new_tokens=4, **run.settings)
    if batch_size == 1:
        groups = [[prompt] for prompt in prompts]
    else:
        size = 2 * batch_size
        groups = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    for group in groups * repeats:
        unfinished = {name: run.decode(group, batch_size) for name, run in runs.items()}
        while unfinished:
            last = min(unfinished, key=lambda name: runs[name].tokens)
            if next(unfinished[last], "ended"):
                del unfinished[last]

    for name, run in runs.items():
        speedup = run.rate / runs["plain"].rate
        rounds = [round_ for answer in run.answers.values() for round_ in answer.rounds]
        nodes = fmean(round_.drafted for round_ in rounds)
        looping = fmean(loops(answer.token_ids) for answer in run.answers.values())
        print(
            f"batch {batch_size:2}  {name:48} {run.rate:6.1f} tokens/s  {speedup:.2f}x plain  "
            f"acceptance {acceptance_length(rounds):.2f}  {nodes:.1f} nodes  {looping:.0%} loop",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--prompts")
    parser.add_argument("--shortest", type=int, default=0, help="tokens that a prompt must have")
    parser.add_argument("--quantize")
    parser.add_argument("--fixed", type=int, help="how many of the fixed drafts to try, from the smallest")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=list(FIXED), choices=list(FIXED))
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--count", type=int, default=16, help="prompts, spread over the file; twice that at batch 16")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(
        arguments.checkpoint, TargetConfig(quantize=arguments.quantize), max_new_tokens=arguments.tokens
    )
    assert engine.head
    untrained = new_head(engine.head.arch, engine.target)
    conversations = Prompts.read(PromptsConfig(arguments.prompts, turns=1)).conversations
    first_turns = [conversation.messages[:-1] for conversation in conversations]
    first_turns = [messages for messages in first_turns if len(engine.encode(messages)) >= arguments.shortest]
    for batch_size in arguments.batch_sizes:
        count = max(arguments.count, 2 * batch_size)
        prompts = [first_turns[index * len(first_turns) // count] for index in range(count)]
        ways = {"plain": {"mode": "plain"}, "auto": {}, "auto and lookup": {"lookup": True}, "auto, random head": {}}
        for settings in FIXED[batch_size][: arguments.fixed]:
            ways[" ".join(f"{key}={value}" for key, value in settings.items())] = settings
        runs = {
            name: Run(Engine(engine.target, untrained if "random" in name else engine.head, engine.settings), settings)
            for name, settings in ways.items()
        }
        compare(runs, prompts, batch_size, arguments.repeats)


if __name__ == "__main__":
    main()
