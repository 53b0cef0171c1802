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
from eagle.heads import derive_architecture, new_head
from eagle.target import Target, load_target
from eagle.training.batches import Packed, pack
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.recipe import resolve_recipe


def job(target: Target, length: int, vocabulary: int, train: TrainConfig) -> tuple[Objective, Packed]:
    """A plain EAGLE-3 head, and one sample of random features with every token supervised."""
    settings = HeadConfig(draft_vocab_size=vocabulary, fc_norm=False, norm_output=False)
    head = new_head(derive_architecture(settings, target.config), target)
    tokens, features = torch.randint(vocabulary, (length + 1,)).tolist(), torch.randn(length, 4 * head.arch.hidden_size)
    batch = pack([Sample("random", tokens, [True] * len(tokens), features)], head.arch.taps, target)
    dtype = compute_dtype(train.precision, target.device)
    return Objective(head, target, resolve_recipe(train, head.arch), dtype), batch


def step_rate(target: Target, train: TrainConfig) -> float:
    objective, batch = job(target, 512, 8192, train)
    optimiser = Optimiser(
        start_accelerator(target.device, TrackerConfig(), Path(tempfile.gettempdir())), objective, train
    )
    times = []
    for _ in range(10):
        start = time.perf_counter()
        optimiser.step([batch], [0], 1 / 512, 1e-4)
        times.append(time.perf_counter() - start)
    return 512 / statistics.median(times[2:])


def loss_memory(target: Target) -> None:
    """The same unroll with a tiny vocabulary and a large one: the difference is what the loss adds."""
    config = type(target.config)(**target.config.to_dict() | {"vocab_size": 150_000, "num_hidden_layers": 8})
    wide = Target(AutoModelForCausalLM.from_config(config), target.chat.tokenizer)
    for vocabulary in (64, 150_000):
        objective, batch = job(wide, 2048, vocabulary, TrainConfig(unroll=7, precision="float32"))
        before = reset_peak()
        objective(batch).backward()
        print(f"length 2048, unroll 7, vocabulary {vocabulary:7}: forward and backward add {peak() - before:.0f} MiB")


def main() -> None:
    target = load_target(TargetConfig(device="cpu"))
    for precision in ("float32", "auto"):
        for unroll in (3, 7):
            rate = step_rate(target, TrainConfig(unroll=unroll, precision=precision, train_output=True))
            print(f"precision {precision:8} unroll {unroll}: {rate:.0f} tokens/s", flush=True)
    loss_memory(target)


if __name__ == "__main__":
    main()
