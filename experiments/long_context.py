"""Time per round and memory against the length of the context.

python experiments/long_context.py runs/demo/head
"""

import argparse
import statistics
import time
from itertools import pairwise

from memory import peak, reset_peak

from eagle import Engine
from eagle.evaluation.prompts import BUILT_IN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 5000])
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(arguments.checkpoint, max_new_tokens=48, mode="chain", depth=3)
    engine.target.end_tokens = frozenset()
    text = engine.target.chat.encode(BUILT_IN.read_text())
    per_token = sum(2 * spec.kv_heads * spec.head_dim * spec.dtype.itemsize for spec in engine.target.specs)
    engine.generate(text[:8])
    for context in arguments.contexts:
        before = reset_peak()
        start = time.perf_counter()
        times = [time.perf_counter() for _ in engine.stream((text * context)[:context])]
        print(
            f"context {context:5}: first token {times[0] - start:.2f} s, "
            f"round {statistics.median(b - a for a, b in pairwise(times)) * 1e3:.1f} ms, "
            f"peak memory +{peak() - before:.0f} MiB for a cache of {context * per_token / 2**20:.0f} MiB"
        )


if __name__ == "__main__":
    main()
