"""The exact CPU path beside `target.quantize=int8`: speed in the shapes that llama.cpp's benchmarks use, and accuracy.

python experiments/int8.py HuggingFaceTB/SmolLM2-135M-Instruct --prompts mt_bench.jsonl
"""

import argparse
import statistics
from collections import defaultdict
from typing import Any

import torch

from eagle import Engine, PromptsConfig, TargetConfig
from eagle.evaluation.prompts import Prompts
from eagle.target import Target

# Each is (sequences, prompt tokens, new tokens, the phases that count).
DECODING = ("draft", "verify", "commit")
SHAPES = {
    "decode": (1, 64, 128, DECODING),
    "batch 16": (16, 64, 128, DECODING),
    "prefill": (1, 512, 1, ("prefill",)),
}


def tokens_per_second(engine: Engine, shape: str) -> float:
    sequences, prompt_tokens, new_tokens, phases = SHAPES[shape]
    prompts = torch.randint(1000, (sequences, prompt_tokens)).tolist()
    engine.generate(prompts, batch_size=sequences, max_new_tokens=new_tokens, prefill_chunk=1024)
    tokens = sequences * (new_tokens - 1 or prompt_tokens)
    return tokens / sum(engine.seconds[phase] for phase in phases)


@torch.inference_mode()
def log_probabilities(target: Target, tokens: list[int], first: int) -> torch.Tensor:
    """[len(tokens) - first, V]: the target's prediction of each token from `first` on."""
    _, final = target.read(tokens[:-1], [target.final_tap])
    return target.logits(final[first - 1 :]).double().log_softmax(-1)


def accuracy(exact: Engine, quantized: Engine, prompts: list[Any]) -> str:
    """Over the exact target's own answers, sampled at temperature 1, since greedy ones often loop."""
    divergences = []
    agreements = []
    for answer in exact.generate(prompts, batch_size=16, temperature=1.0, max_new_tokens=128):
        text = answer.prompt_ids + answer.token_ids
        log_p, log_q = (log_probabilities(each.target, text, len(answer.prompt_ids)) for each in (exact, quantized))
        divergences += (log_p.exp() * (log_p - log_q)).sum(-1).tolist()
        agreements += (log_p.argmax(-1) == log_q.argmax(-1)).tolist()
    mean_kl, agreement = statistics.fmean(divergences), statistics.fmean(agreements)
    return f"mean KL from fp32 {mean_kl:.5f}, the same best token {agreement:.1%}, on {len(divergences):,} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompts", help="for the accuracy; by default the built-in ones")
    parser.add_argument("--count", type=int, default=32, help="of those prompts, spread over the file")
    arguments = parser.parse_args()

    engines = {
        name: Engine.from_pretrained(target=TargetConfig(arguments.target, quantize=quantize), mode="plain")
        for name, quantize in (("exact", None), ("int8", "int8"))
    }
    if arguments.count:
        conversations = Prompts.read(PromptsConfig(arguments.prompts, turns=1)).conversations
        chosen = conversations[:: max(1, len(conversations) // arguments.count)][: arguments.count]
        print(accuracy(*engines.values(), [conversation.messages[:-1] for conversation in chosen]), flush=True)

    torch.manual_seed(0)
    for engine in engines.values():
        engine.target.end_tokens = frozenset()  # so that every answer has its full length
    for shape in arguments.shapes:
        rates = defaultdict(list)
        for _ in range(arguments.repeats):
            for name, engine in engines.items():
                rates[name].append(tokens_per_second(engine, shape))
        exact, quantized = (statistics.median(own) for own in rates.values())
        print(f"{shape:9} exact {exact:7.1f} tokens/s  int8 {quantized:7.1f}  {quantized / exact:.2f}x", flush=True)


if __name__ == "__main__":
    main()
