"""The head's training step from stored features, and the memory of the loss at a large vocabulary.

python experiments/training_step.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from memory import peak, reset_peak
from transformers import AutoModelForCausalLM

from eagle import HeadConfig, TargetConfig, TrackerConfig, TrainConfig
from eagle.data.samples import Sample
from eagle.methods import PackedBatch, derive_architecture, new_head
from eagle.target import Target, load_target
from eagle.training.batches import pack
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.recipe import resolve_recipe

STEP_TOKENS = 512
LARGE_VOCAB_SIZE = 150_000


def objective_and_batch(
    target: Target, length: int, vocab_size: int, train: TrainConfig
) -> tuple[Objective, PackedBatch]:
    """A plain EAGLE-3 head, and one sample of random features with every token supervised."""
    settings = HeadConfig(draft_vocab_size=vocab_size, fc_norm=False, norm_output=False)
    head = new_head(derive_architecture(settings, target.config), target)
    tokens = torch.randint(vocab_size, (length + 1,)).tolist()
    features = torch.randn(length, 4 * head.arch.hidden_size)
    batch = pack([Sample("random", tokens, [True] * len(tokens), features)], head.arch.taps, target)
    dtype = compute_dtype(train.precision, target.device)
    return Objective(head, target, resolve_recipe(train, head.arch), dtype), batch


def step_rate(target: Target, train: TrainConfig) -> float:
    """Tokens a second, from the median of eight steps after two that warm up."""
    objective, batch = objective_and_batch(target, STEP_TOKENS, 8192, train)
    accelerator = start_accelerator(target.device, TrackerConfig(), Path(tempfile.gettempdir()))
    optimiser = Optimiser(accelerator, objective, train)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        optimiser.step([batch], [0], 1 / STEP_TOKENS, 1e-4)
        times.append(time.perf_counter() - start)
    return STEP_TOKENS / statistics.median(times[2:])


def loss_memory(target: Target) -> None:
    """The same unroll with a tiny vocabulary and a large one: the difference is what the loss adds."""
    settings = target.config.to_dict() | {"vocab_size": LARGE_VOCAB_SIZE, "num_hidden_layers": 8}
    config = type(target.config)(**settings)
    wide = Target(AutoModelForCausalLM.from_config(config), target.chat.tokenizer)
    for vocab_size in (64, LARGE_VOCAB_SIZE):
        objective, batch = objective_and_batch(wide, 2048, vocab_size, TrainConfig(unroll=7, precision="float32"))
        before = reset_peak()
        objective(batch).backward()
        print(f"length 2048, unroll 7, vocabulary {vocab_size:7}: forward and backward add {peak() - before:.0f} MiB")


def main() -> None:
    target = load_target(TargetConfig(device="cpu"))
    for precision in ("float32", "auto"):
        for unroll in (3, 7):
            rate = step_rate(target, TrainConfig(unroll=unroll, precision=precision, train_output=True))
            print(f"precision {precision:8} unroll {unroll}: {rate:.0f} tokens/s", flush=True)
    loss_memory(target)


if __name__ == "__main__":
    main()
