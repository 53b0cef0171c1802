"""Is `decode=auto` as fast as the best fixed draft? Settings take turns on the same prompts.

python experiments/draft_sizes.py runs/demo/head --prompts mt_bench.jsonl
"""

import argparse
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from eagle import Engine, PromptsConfig, TargetConfig
from eagle.decoding import Round, acceptance_length
from eagle.evaluation.metrics import loops
from eagle.evaluation.prompts import Prompts
from eagle.methods import new_head


def tree(depth: int, nodes: int) -> dict[str, Any]:
    return {"mode": "dynamic_tree", "depth": depth, "nodes": nodes, "branches": 2}


def chain(depth: int) -> dict[str, Any]:
    return {"mode": "chain", "depth": depth}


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
    rounds: list[Round] = field(default_factory=list)
    loops: list[bool] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def decode(self, prompts: list[Any], batch_size: int) -> None:
        start = time.perf_counter()
        generations = self.engine.generate(prompts, batch_size=batch_size, **self.settings)
        self.seconds += time.perf_counter() - start
        for generation in generations:
            self.tokens += len(generation.token_ids)
            self.rounds += generation.rounds
            self.loops.append(loops(generation.token_ids))


def compare(runs: dict[str, Run], prompts: list[Any], batch_size: int, repeats: int) -> None:
    """Let the runs take turns on the prompts, and print a line for each."""
    for run in runs.values():
        run.engine.generate("Hello", batch_size=batch_size, max_new_tokens=4, **run.settings)
    if batch_size == 1:
        groups = [[prompt] for prompt in prompts]
    else:
        size = 2 * batch_size
        # A batch is one long measurement, so it is repeated to let the machine's noise even out.
        groups = [prompts[start : start + size] for start in range(0, len(prompts), size)] * repeats
    for group in groups:
        for run in runs.values():
            run.decode(group, batch_size)

    for name, run in runs.items():
        speedup = run.rate / runs["plain"].rate
        nodes = sum(round_.drafted for round_ in run.rounds) / len(run.rounds)
        print(
            f"batch {batch_size:2}  {name:48} {run.rate:6.1f} tokens/s  {speedup:.2f}x plain  "
            f"acceptance {acceptance_length(run.rounds):.2f}  {nodes:.1f} nodes  {fmean(run.loops):.0%} loop",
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
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(
        arguments.checkpoint, TargetConfig(quantize=arguments.quantize), max_new_tokens=arguments.tokens
    )
    assert engine.head
    untrained = Engine(engine.target, new_head(engine.head.arch, engine.target), engine.settings)
    conversations = Prompts.read(PromptsConfig(arguments.prompts, turns=1)).conversations
    first_turns = [conversation.messages[:-1] for conversation in conversations]
    first_turns = [messages for messages in first_turns if len(engine.encode(messages)) >= arguments.shortest]
    for batch_size in arguments.batch_sizes:
        count = max(arguments.count, 2 * batch_size)
        prompts = [first_turns[index * len(first_turns) // count] for index in range(count)]
        runs = {
            "plain": Run(engine, {"mode": "plain"}),
            "auto": Run(engine, {}),
            "auto and lookup": Run(engine, {"lookup": True}),
            "auto, random head": Run(untrained, {}),
        }
        for settings in FIXED[batch_size][: arguments.fixed]:
            name = " ".join(f"{key}={value}" for key, value in settings.items())
            runs[name] = Run(engine, settings)
        compare(runs, prompts, batch_size, arguments.repeats)


if __name__ == "__main__":
    main()
