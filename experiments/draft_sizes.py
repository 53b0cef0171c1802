"""Is `decode=auto` as fast as the best fixed draft? Settings take turns on the same prompts.

python experiments/draft_sizes.py runs/demo/head --prompts mt_bench.jsonl
"""

import argparse
import time
from collections import Counter
from typing import Any

from eagle import Engine, PromptsConfig
from eagle.decoding import acceptance_length
from eagle.evaluation.prompts import Prompts
from eagle.heads import new_head


def tree(depth: int, nodes: int) -> dict[str, Any]:
    return {"mode": "dynamic_tree", "depth": depth, "nodes": nodes, "branches": 3}


def chain(depth: int) -> dict[str, Any]:
    return {"mode": "chain", "depth": depth}


FIXED = {
    1: [chain(2), chain(3), chain(5), tree(3, 6), tree(4, 8), tree(5, 12)],
    4: [chain(1), chain(2), chain(3), tree(2, 4)],
    16: [chain(1), chain(2)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--prompts")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=list(FIXED), choices=list(FIXED))
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--count", type=int, default=16, help="prompts, spread over the file; twice that at batch 16")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(arguments.checkpoint, max_new_tokens=arguments.tokens)
    assert engine.head
    random = Engine(engine.target, new_head(engine.head.arch, engine.target), engine.settings)
    every = [c.messages[:-1] for c in Prompts.read(PromptsConfig(arguments.prompts, turns=1)).conversations]
    for batch_size in arguments.batch_sizes:
        count = max(arguments.count, 2 * batch_size)
        prompts = [every[index * len(every) // count] for index in range(count)]
        runs = {"plain": (engine, {"mode": "plain"}), "auto": (engine, {}), "auto, random head": (random, {})}
        runs |= {
            " ".join(f"{key}={value}" for key, value in fixed.items()): (engine, fixed) for fixed in FIXED[batch_size]
        }
        tokens, seconds, rounds = Counter[str](), dict.fromkeys(runs, 0.0), {name: [] for name in runs}
        for runner, settings in runs.values():
            runner.generate("Hello", batch_size=batch_size, max_new_tokens=4, **settings)
        group = 1 if batch_size == 1 else 2 * batch_size
        # A batch is one long measurement, so it is repeated to let the machine's noise even out.
        for start in [*range(0, count, group)] * (1 if batch_size == 1 else arguments.repeats):
            for name, (runner, settings) in runs.items():
                began = time.perf_counter()
                generations = runner.generate(prompts[start : start + group], batch_size=batch_size, **settings)
                seconds[name] += time.perf_counter() - began
                tokens[name] += sum(len(generation.token_ids) for generation in generations)
                rounds[name] += [round_ for generation in generations for round_ in generation.rounds]
        for name in runs:
            rate, plain = tokens[name] / seconds[name], tokens["plain"] / seconds["plain"]
            nodes = sum(round_.drafted for round_ in rounds[name]) / len(rounds[name])
            print(
                f"batch {batch_size:2}  {name:48} {rate:6.1f} tokens/s  {rate / plain:.2f}x plain  "
                f"acceptance {acceptance_length(rounds[name]):.2f}  {nodes:.1f} nodes",
                flush=True,
            )


if __name__ == "__main__":
    main()
