"""Time per round and memory against the length of the context.

python experiments/long_context.py runs/demo/head
"""

import argparse
import statistics
import time
from itertools import cycle, islice, pairwise

from memory import peak, reset_peak

from eagle import Engine
from eagle.evaluation.prompts import BUILT_IN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 5000])
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(arguments.checkpoint, max_new_tokens=48, mode="chain", depth=3)
    engine.target.end_tokens = frozenset()  # so that every answer has its full length
    text = engine.target.chat.encode(BUILT_IN.read_text())
    bytes_per_token = sum(spec.bytes_per_token for spec in engine.target.specs)
    engine.generate(text[:8])  # to warm up
    for context in arguments.contexts:
        prompt = list(islice(cycle(text), context))
        before = reset_peak()
        start = time.perf_counter()
        update_times = [time.perf_counter() for _ in engine.stream(prompt)]
        first_token_seconds = update_times[0] - start
        round_ms = 1000 * statistics.median(later - earlier for earlier, later in pairwise(update_times))
        print(
            f"context {context:5}: first token {first_token_seconds:.2f} s, round {round_ms:.1f} ms, "
            f"peak memory +{peak() - before:.0f} MiB for a cache of {context * bytes_per_token / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main()
