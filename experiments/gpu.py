"""Checks every CUDA path against its reference, then times a random-weight target of Llama-3.1-8B's shape.

python experiments/gpu.py [--out results.json]

It needs no network, and only torch, transformers and accelerate. It is meant to take under 8 minutes: a part that would
start after that is skipped. `--device cpu` runs the same code at toy sizes, which proves only the script.
"""

import argparse
import copy
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs from a bare checkout

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from eagle import DataConfig, DecodeConfig, Engine, HeadConfig, TargetConfig, TrackerConfig, TrainConfig, train
from eagle.attention import CachedAttention, KVCache, LayerSpec, UnrollAttention, choose_kernel
from eagle.data.samples import Sample
from eagle.decoding import acceptance_length
from eagle.evaluation.cost_model import time_rounds
from eagle.evaluation.provenance import hardware
from eagle.heads import Checkpoint, derive_architecture, new_head
from eagle.target import Target
from eagle.training.batches import pack
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.recipe import resolve_recipe

SECONDS = 420
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SMALL, LLAMA_8B = (256, 256, 512, 4, 4), (128256, 4096, 14336, 32, 32)
TREE = {"mode": "dynamic_tree", "depth": 6, "nodes": 32, "branches": 8}
DRAFTS = [
    {"mode": "plain"},
    {"mode": "chain", "depth": 4, "lookup": True},
    {"mode": "static_tree", "batch_size": 3},
    TREE | {"batch_size": 4},
    {"mode": "chain", "temperature": 0.7, "top_p": 0.9},
    {"mode": "auto"},
]

Result = tuple[str, Any, bool | None]  # what was measured, its value, and whether that is right; None for a timing


class Parts:
    def __init__(self, device: torch.device) -> None:
        self.device, self.gpu = device, device.type == "cuda"
        self.half = torch.bfloat16 if self.gpu else torch.float32
        self.kernels = []
        for name in ("flash_attn", "torch_flash", "sdpa"):
            with suppress(ValueError):
                self.kernels.append(choose_kernel(name, device, self.half))
        self.stock = self.model(SMALL, torch.float32, initializer_range=0.05)
        self.prompts = [[0, *range(7, 7 + length)] for length in (0, 3, 40, 11, 90)]
        self.head_folder: Path | None = None

    def kernels_against_dense(self) -> Iterator[Result]:
        spec = LayerSpec(2, 64, 0.125, self.half, self.device)
        for size in (1, 9):
            cache = KVCache([spec])
            cache.reserve(3, 512)
            cache.lengths, cache.used = [300, 0, 17], 512
            cache.layers[0].normal_()
            visible = (torch.rand(3, size, size, device=self.device) < 0.5).tril_()
            visible |= torch.eye(size, dtype=torch.bool, device=self.device)
            inputs = [torch.randn(1, 3 * size, heads, 64, dtype=self.half, device=self.device) for heads in (8, 2, 2)]
            expected = CachedAttention(cache, "dense", visible)(*inputs)
            for kernel in self.kernels:
                found = CachedAttention(cache, kernel, visible, cache.slots(0, 3, static=True))(*inputs)
                yield _close(f"{kernel}, {size} nodes: error", found, expected)

    def training_gradients(self) -> Iterator[Result]:
        spec, results = LayerSpec(2, 64, 0.125, self.half, self.device), []
        steps = [
            [torch.randn(1, 200, n, 64, dtype=self.half, device=self.device).requires_grad_() for n in (8, 2, 2)]
            for _ in range(3)
        ]
        weights = torch.randn(3, 200, 8, 64, device=self.device)
        for dense in (False, True):
            attend = UnrollAttention([spec], [0, 1, 130, 200], dense)
            outputs = torch.cat([attend(*step) for step in steps])
            grads = torch.autograd.grad((outputs * weights).sum(), [part for step in steps for part in step])
            results.append([outputs, *(torch.cat(grads[part::3]) for part in range(3))])
        for name, found, expected in zip(("output", "query", "key", "value"), *results, strict=True):
            yield _close(f"flash unroll, {name}: error", found, expected)

    def train_a_head(self) -> Iterator[Result]:
        data = DataConfig(limit=256 if self.gpu else 24, heldout=8, max_new_tokens=48, max_length=128)
        steps, tokens = (400, 1024) if self.gpu else (40, 128)
        settings = TrainConfig(max_steps=steps, batch_tokens=tokens, losses={"greedy_ce": 1}, evaluations=1)
        result = train(tempfile.mkdtemp(), self.target(self.half, compile=False), data=data, train=settings)
        self.head_folder, best = result.head, result.progress.best or 0
        yield "held-out acceptance length", best, best > 1.02

    def decode_in_fp32(self) -> Iterator[Result]:
        """Graphs against eager rounds, and both against transformers."""
        eager, graphed = (self.engine(torch.float32, compile=False, graphs=graphs) for graphs in (False, self.gpu))
        for draft in DRAFTS:
            expected, found = (engine.generate(self.prompts, **draft) for engine in (eager, graphed))
            same = [g.token_ids for g in found] == [g.token_ids for g in expected]
            yield f"{draft}: graphs equal eager", same, same
            if "temperature" not in draft:
                margin = self.worst_margin(found)
                yield f"{draft}: worst logit margin", margin, margin < 1e-3
            if draft["mode"] not in ("plain", "auto"):
                ours, theirs = (acceptance_length([r for g in run for r in g.rounds]) for run in (found, expected))
                yield f"{draft}: acceptance length in graphs", ours, abs(ours / theirs - 1) < 0.05

    def decode_in_16_bits(self) -> Iterator[Result]:
        """Default settings. Rounding may flip a near-tie, so each token need only be nearly the best."""
        for kernel in self.kernels:
            engine = self.engine(self.half, kernel=kernel, compile=None if kernel == self.kernels[0] else False)
            margin = self.worst_margin(engine.generate(self.prompts, batch_size=2, **TREE))
            yield f"{kernel}, {engine.target.tuning}: worst logit margin", margin, margin < 0.15

    def waits_in_a_round(self) -> Iterator[Result]:
        updates = self.engine(self.half, compile=False).stream(self.prompts[2], **TREE)
        for _ in range(3):
            next(updates)
        with torch.profiler.profile() as profile:
            next(updates)
        waits = sum(event.count for event in profile.key_averages() if "StreamSynchronize" in event.key)
        yield "host synchronisations in a round", waits, waits == 1 if self.gpu else None

    def time_llama_8b(self) -> Iterator[Result]:
        """Random weights give costs, never acceptance."""
        model = self.model(LLAMA_8B if self.gpu else SMALL, self.half)
        target = Target(model, _tokenizer(), TargetConfig(device=str(self.device)))
        head = new_head(
            derive_architecture(HeadConfig(draft_vocab_size=min(32000, target.vocab_size)), model.config), target
        )
        yield from self.time_training(target, copy.deepcopy(head, {id(target.embedding): target.embedding}))
        engine = Engine(target, head, DecodeConfig(**TREE))
        yield "tuning", [target.kernel, *(target.tuning or ())], None
        for rows in (1, 8):
            timing = time_rounds(engine, 512, rows)
            yield f"batch {rows}: plain step, ms", timing.plain_step_ms, None
            yield f"batch {rows}: round with 32 nodes of depth 6, ms", timing.round_ms, None

    def time_training(self, target: Target, head: Any) -> Iterator[Result]:
        settings, length = TrainConfig(unroll=7, optimiser="adamw"), 2048 if self.gpu else 64
        dtype, width = compute_dtype("auto", self.device), head.arch.hidden_size
        objective = Objective(head, target, resolve_recipe(settings, head.arch), dtype)
        optimiser = Optimiser(start_accelerator(self.device, TrackerConfig(), Path()), objective, settings)
        features = torch.randn(length, 4 * width, dtype=torch.bfloat16)
        sample = Sample("random", torch.randint(256, (length + 1,)).tolist(), [True] * (length + 1), features)
        batch = pack([sample] * 2, head.arch.taps, target)
        seconds = self.median_seconds(lambda: optimiser.step([batch], [0], 1 / length, 1e-5))
        layer = sum(weight.numel() for weight in head.layers.parameters())
        output, fusion = head.lm_head.weight.numel(), head.fc.weight.numel()
        # Two operations a weight and pass. The frozen output layer has no weight gradient; attention is not counted.
        operations = 2 * length * 2 * (7 * (3 * layer + 2 * output) + 2 * fusion + output)
        square = torch.randn(size := 8192 if self.gpu else 256, size, dtype=dtype, device=self.device)
        rate = 2 * size**3 / self.median_seconds(lambda: (square @ square)[0, 0].item())
        yield "matrix rate, TFLOP/s", rate / 1e12, None
        yield "training step's share of that", operations / seconds / rate, None

    def model(self, sizes: tuple[int, ...], dtype: torch.dtype, **changes: Any) -> Any:
        settings = dict(zip(SIZES, sizes, strict=True)) | {"num_key_value_heads": sizes[-1] // 4} | changes
        config = LlamaConfig(**settings, max_position_embeddings=8192, bos_token_id=0, eos_token_id=None)
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def target(self, dtype: torch.dtype, **settings: Any) -> Target:
        model = self.model(SMALL, dtype)
        model.load_state_dict(self.stock.state_dict())
        return Target(model, _tokenizer(), replace(TargetConfig(device=str(self.device)), **settings))

    def engine(self, dtype: torch.dtype, **settings: Any) -> Engine:
        target = self.target(dtype, **settings)
        return Engine(
            target, Checkpoint(str(self.head_folder)).load(target), DecodeConfig(max_new_tokens=40, window=60)
        )

    @torch.no_grad()
    def worst_margin(self, generations: list[Any]) -> float:
        """How far any token's logit lies below the best, by transformers' own fp32 pass over the same text."""
        margins = []
        for generation in generations:
            tokens = torch.tensor([generation.prompt_ids + generation.token_ids], device=self.device)
            logits, start = self.stock(tokens).logits[0, :-1], len(generation.prompt_ids) - 1
            margins.append((logits.amax(-1) - logits.gather(1, tokens[0, 1:, None])[:, 0])[start:].max().item())
        return max(margins)

    def median_seconds(self, job: Callable[[], object]) -> float:
        """`job` must wait for its own result."""
        times = []
        for _ in range(7):
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])


def _tokenizer() -> Any:
    """One token a character."""
    core = Tokenizer(models.BPE({chr(0x4E00 + index): index for index in range(SMALL[0])}, []))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def _close(name: str, found: torch.Tensor, expected: torch.Tensor) -> Result:
    error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    return name, error, error < (2e-2 if found.dtype == torch.bfloat16 else 1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--out", type=Path)
    arguments, start, results = parser.parse_args(), time.monotonic(), list[Result]()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit("error: there is no CUDA device")
    parts = Parts(torch.device(arguments.device))
    print(hardware(parts.device), "torch", torch.__version__, "kernels", parts.kernels)
    checks = (parts.kernels_against_dense, parts.training_gradients, parts.train_a_head, parts.decode_in_fp32)
    for part in (*checks, parts.decode_in_16_bits, parts.waits_in_a_round, parts.time_llama_8b):
        try:
            for result in part() if time.monotonic() - start < SECONDS else [(part.__name__, "out of time", False)]:
                results.append(result)
                verdict = {True: "ok", False: "WRONG", None: ""}[result[2]]
                print(f"{time.monotonic() - start:4.0f} s {verdict:5} {result[0]}: {result[1]}", flush=True)
        except Exception as error:  # the other parts are still worth their time
            traceback.print_exc()
            results.append((part.__name__, repr(error), False))
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=1))
    sys.exit(f"{wrong} wrong" if (wrong := sum(right is False for *_, right in results)) else 0)


if __name__ == "__main__":
    main()
