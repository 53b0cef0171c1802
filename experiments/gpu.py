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
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs from a bare checkout

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from eagle import DataConfig, DecodeConfig, Engine, HeadConfig, TargetConfig, TrackerConfig, TrainConfig, train
from eagle.attention import AttentionMetadata, CachedAttention, CacheSpans, KVCache, LayerSpec, Span, UnrollAttention
from eagle.backends import choose_kernels
from eagle.backends.flash_unroll import FlashUnroll
from eagle.backends.hardware import hardware
from eagle.backends.kernels import KERNELS
from eagle.backends.tuning import can_compile
from eagle.checkpoints import Checkpoint
from eagle.data.samples import Sample
from eagle.decoding import Generation, acceptance_length
from eagle.errors import UserError
from eagle.evaluation.cost_model import time_rounds
from eagle.methods import Head, derive_architecture, new_head
from eagle.target import Target
from eagle.training.batches import pack
from eagle.training.objective import Objective
from eagle.training.optimiser import Optimiser, compute_dtype, start_accelerator
from eagle.training.recipe import resolve_recipe

TIME_LIMIT_SECONDS = 420
SMALL = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TREE = {"mode": "dynamic_tree", "depth": 6, "nodes": 32, "branches": 8}
DRAFTS = [
    {"mode": "plain"},
    {"mode": "chain", "depth": 4, "lookup": True},
    {"mode": "static_tree", "batch_size": 3},
    TREE | {"batch_size": 4},
    {"mode": "chain", "temperature": 0.7, "top_p": 0.9},
    {"mode": "auto"},
]


class Result(NamedTuple):
    name: str
    value: Any
    is_right: bool | None = None  # None for a figure that is only reported


class Checks:
    """Each method in `parts` checks or times one thing, and yields its results."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32  # what a target has by default
        self.kernels = []
        for name in ("triton", "flash_attn", "torch_flash", "sdpa"):
            with suppress(UserError):  # it cannot run here
                self.kernels += choose_kernels(name, device, self.dtype)
        self.spec = LayerSpec(kv_heads=2, head_dim=64, scale=0.125, dtype=self.dtype, device=device)
        self.stock = self.model(SMALL, torch.float32, initializer_range=0.05)
        self.prompts = [[0, *range(7, 7 + length)] for length in (0, 3, 40, 11, 90)]
        self.head_folder: Path | None = None  # `train_a_head` sets it, for the parts after it

    def parts(self) -> list[Callable[[], Iterator[Result]]]:
        return [
            self.kernels_against_dense,
            self.training_gradients,
            self.train_a_head,
            self.decode_in_fp32,
            self.decode_in_a_small_cache,
            self.decode_in_16_bits,
            self.waits_in_a_round,
            self.time_llama_8b,
        ]

    def kernels_against_dense(self) -> Iterator[Result]:
        """Each kernel on random trees over a ragged cache, with the static sizes that a CUDA graph gives it."""
        spans = CacheSpans.of([Span(512, 300, 512), Span(0, 0, 256), Span(256, 17, 256)], self.device)
        for nodes in (1, 9):
            cache = KVCache([self.spec], 1024)
            cache.layers[0].normal_()
            mask = (torch.rand(3, nodes, nodes, device=self.device) < 0.5).tril_()
            mask |= torch.eye(nodes, dtype=torch.bool, device=self.device)
            depths = mask.sum(-1) - 1
            inputs = self.query_key_value(3 * nodes)
            eager = AttentionMetadata.masked(spans, mask, depths)
            expected = CachedAttention(cache, 0, eager, KERNELS["dense"])(*inputs)
            for kernel in self.kernels:
                static = AttentionMetadata.masked(spans.static(scratch=64), mask, depths)
                found = CachedAttention(cache, 0, static, KERNELS[kernel])(*inputs)
                yield _close(f"{kernel}, {nodes} nodes: error", found, expected)

    def training_gradients(self) -> Iterator[Result]:
        """Three steps of the training unroll on flash kernels, against the dense definition."""
        bounds = [0, 1, 130, 200]
        steps = [self.query_key_value(200) for _ in range(3)]
        inputs = [tensor.requires_grad_() for step in steps for tensor in step]
        weights = torch.randn(3, 200, 8, 64, device=self.device)

        def outputs_and_gradients(kernel: FlashUnroll | None) -> list[torch.Tensor]:
            attend = UnrollAttention(self.spec, bounds, kernel)
            outputs = torch.cat([attend(*step) for step in steps])
            gradients = torch.autograd.grad((outputs * weights).sum(), inputs)
            return [outputs, *(torch.cat(gradients[part::3]) for part in range(3))]

        flash = outputs_and_gradients(FlashUnroll(bounds, self.spec.scale, self.device))
        dense = outputs_and_gradients(None)
        for name, found, expected in zip(("output", "query", "key", "value"), flash, dense, strict=True):
            yield _close(f"flash unroll, {name}: error", found, expected)

    def train_a_head(self) -> Iterator[Result]:
        data = DataConfig(limit=256 if self.on_gpu else 24, heldout=8, max_new_tokens=48, max_length=128)
        settings = TrainConfig(
            max_steps=400 if self.on_gpu else 40,
            batch_tokens=1024 if self.on_gpu else 128,
            losses={"greedy_ce": 1},
            evaluations=1,
        )
        result = train(tempfile.mkdtemp(), self.target(self.dtype, compile=False), data=data, train=settings)
        self.head_folder = result.head
        best = result.progress.best or 0
        yield Result("held-out acceptance length", best, best > 1.02)

    def decode_in_fp32(self) -> Iterator[Result]:
        """Graphs against eager rounds, and both against transformers."""
        eager = self.engine(torch.float32, compile=False, graphs=False)
        graphed = self.engine(torch.float32, compile=False, graphs=self.on_gpu)
        for draft in DRAFTS:
            expected = eager.generate(self.prompts, **draft)
            found = graphed.generate(self.prompts, **draft)
            same = _token_ids(found) == _token_ids(expected)
            yield Result(f"{draft}: graphs equal eager", same, same)
            if "temperature" not in draft:
                margin = self.worst_margin(found)
                yield Result(f"{draft}: worst logit margin", margin, margin < 1e-3)
            if draft["mode"] not in ("plain", "auto"):
                length = _acceptance_length(found)
                ratio = length / _acceptance_length(expected)
                yield Result(f"{draft}: acceptance length in graphs", length, abs(ratio - 1) < 0.05)

    def decode_in_a_small_cache(self) -> Iterator[Result]:
        """One long prompt and several short ones, in a cache that holds the long one with only two of the others."""
        long_prompt = [0, *(7 + index * index % 241 for index in range(900))]
        prompts = [self.prompts[1], long_prompt, *self.prompts]
        engine = self.engine(torch.float32, compile=False, graphs=self.on_gpu)
        alone = [engine.generate(prompt, **TREE) for prompt in prompts]

        decode = replace(engine.settings, **TREE)
        plan = engine.planner.plan(decode)
        slots = plan.budget.slots_for(len(long_prompt) + decode.max_new_tokens)
        slots += 2 * plan.budget.slots_for(len(self.prompts[2]) + decode.max_new_tokens)
        if plan.in_graphs:
            slots += plan.budget.slots_for(0)  # the padding of a graph's batch
        cache_gib = slots * plan.budget.bytes_per_slot / 2**30

        generations: dict[int, Generation] = {}
        most_at_once = 0
        for update in engine.stream(prompts, batch_size=len(prompts), cache_gib=cache_gib, **TREE):
            generations[update.index] = update.generation
            most_at_once = max(most_at_once, sum(not each.finish_reason for each in generations.values()))
        same = _token_ids([generations[index] for index in range(len(prompts))]) == _token_ids(alone)
        yield Result(f"small cache: most of {len(prompts)} at once", most_at_once, 1 < most_at_once < len(prompts))
        yield Result("small cache: each answer equals the one alone", same, same)

    def decode_in_16_bits(self) -> Iterator[Result]:
        """Default settings. Rounding may flip a near-tie, so each token need only be nearly the best."""
        for kernel in self.kernels:
            engine = self.engine(self.dtype, kernel=kernel, compile=None if kernel == self.kernels[0] else False)
            margin = self.worst_margin(engine.generate(self.prompts, batch_size=2, **TREE))
            backend = engine.target.backend
            yield Result(f"{kernel}, {backend.describe()}: worst logit margin", margin, margin < 0.15)
            # A kernel that fails its own check is replaced with another, which would pass the check above.
            yield Result(
                f"{kernel}: the kernel that ran", backend.describe_kernel(), backend.describe_kernel() == kernel
            )

    def waits_in_a_round(self) -> Iterator[Result]:
        """The host should wait for the GPU once in a round."""
        updates = self.engine(self.dtype, compile=False).stream(self.prompts[2], **TREE)
        for _ in range(3):
            next(updates)
        with torch.profiler.profile() as profile:
            next(updates)
        waits = sum(event.count for event in profile.key_averages() if "StreamSynchronize" in event.key)
        yield Result("host synchronisations in a round", waits, waits == 1 if self.on_gpu else None)

    def time_llama_8b(self) -> Iterator[Result]:
        """Random weights give costs, never acceptance."""
        model = self.model(LLAMA_8B if self.on_gpu else SMALL, self.dtype)
        target = Target(model, _tokenizer(), TargetConfig(device=str(self.device)))
        settings = HeadConfig(draft_vocab_size=min(32000, target.vocab_size))
        head = new_head(derive_architecture(settings, model.config), target)
        yield from self.time_training(target, copy.deepcopy(head, {id(target.embedding): target.embedding}))

        engine = Engine(target, head, DecodeConfig(**TREE))
        yield Result("tuning", [target.backend.describe_kernel(), *target.backend.describe()])
        for batch_size in (1, 8):
            timing = time_rounds(engine, 512, batch_size)
            yield Result(f"batch {batch_size}: plain step, ms", timing.plain_step_ms)
            yield Result(f"batch {batch_size}: round with 32 nodes of depth 6, ms", timing.round_ms)

    def time_training(self, target: Target, head: Head) -> Iterator[Result]:
        """A training step's arithmetic per second, as a share of what one large matrix product reaches."""
        unroll = 7
        length = 2048 if self.on_gpu else 64
        settings = TrainConfig(unroll=unroll, optimiser="adamw")
        dtype = compute_dtype("auto", self.device)
        objective = Objective(head, target, resolve_recipe(settings, head.arch), dtype)
        features = torch.randn(length, 4 * head.arch.hidden_size, dtype=torch.bfloat16)
        sample = Sample("random", torch.randint(256, (length + 1,)).tolist(), [True] * (length + 1), features)
        batch = pack([sample] * 2, head.arch.taps, target)
        if can_compile(self.device):
            objective.compile_step(batch)
        optimiser = Optimiser(start_accelerator(self.device, TrackerConfig(), Path()), objective, settings)
        seconds = _median_seconds(lambda: optimiser.step([batch], [0], 1 / length, 1e-5))

        layer = sum(weight.numel() for weight in head.layers.parameters())
        output = head.lm_head.weight.numel()
        fusion = head.fc.weight.numel()
        # Two operations a weight and pass. The frozen output layer has no weight gradient; attention is not counted.
        operations_per_token = 2 * (unroll * (3 * layer + 2 * output) + 2 * fusion + output)
        step_rate = len(batch.tokens) * operations_per_token / seconds

        size = 8192 if self.on_gpu else 256
        square = torch.randn(size, size, dtype=dtype, device=self.device)
        matrix_rate = 2 * size**3 / _median_seconds(lambda: (square @ square)[0, 0].item())
        yield Result("matrix rate, TFLOP/s", matrix_rate / 1e12)
        yield Result("training step's share of that", step_rate / matrix_rate)

    def query_key_value(self, tokens: int) -> list[torch.Tensor]:
        return [torch.randn(1, tokens, heads, 64, dtype=self.dtype, device=self.device) for heads in (8, 2, 2)]

    def model(self, sizes: dict[str, int], dtype: torch.dtype, **changes: Any) -> Any:
        """A Llama with random weights and no end token."""
        config = LlamaConfig(**sizes, **changes, max_position_embeddings=8192, bos_token_id=0, eos_token_id=None)
        torch.manual_seed(0)
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def target(self, dtype: torch.dtype, **settings: Any) -> Target:
        """A new target with the weights of `stock`."""
        model = self.model(SMALL, dtype)
        model.load_state_dict(self.stock.state_dict())
        return Target(model, _tokenizer(), TargetConfig(device=str(self.device), **settings))

    def engine(self, dtype: torch.dtype, **settings: Any) -> Engine:
        """A new target with these settings, and the trained head."""
        target = self.target(dtype, **settings)
        head = Checkpoint(str(self.head_folder)).load(target)
        return Engine(target, head, DecodeConfig(max_new_tokens=40, window=60))

    @torch.no_grad()
    def worst_margin(self, generations: list[Generation]) -> float:
        """How far any token's logit lies below the best, by transformers' own fp32 pass over the same text."""
        margins = []
        for generation in generations:
            prompt_length = len(generation.prompt_ids)
            tokens = torch.tensor([generation.prompt_ids + generation.token_ids], device=self.device)
            logits = self.stock(tokens).logits[0, prompt_length - 1 : -1]
            chosen = logits.gather(1, tokens[0, prompt_length:, None])[:, 0]
            margins.append((logits.amax(-1) - chosen).max().item())
        return max(margins)


def _tokenizer() -> Any:
    """One token a character."""
    core = Tokenizer(models.BPE({chr(0x4E00 + index): index for index in range(SMALL["vocab_size"])}, []))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def _token_ids(generations: list[Generation]) -> list[list[int]]:
    return [generation.token_ids for generation in generations]


def _acceptance_length(generations: list[Generation]) -> float:
    return acceptance_length([round_ for generation in generations for round_ in generation.rounds])


def _close(name: str, found: torch.Tensor, expected: torch.Tensor) -> Result:
    """The relative error, and whether rounding explains it."""
    error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    tolerance = 2e-2 if found.dtype == torch.bfloat16 else 1e-5
    return Result(name, error, error < tolerance)


def _median_seconds(job: Callable[[], object]) -> float:
    """Of five runs, after two that warm up. `job` must wait for its own result."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def _run_part(part: Callable[[], Iterator[Result]], start: float) -> Iterator[Result]:
    """A part's results. If it is too late for it, or it raises, that is a wrong result."""
    if time.monotonic() - start >= TIME_LIMIT_SECONDS:
        yield Result(part.__name__, "out of time", False)
        return
    try:
        yield from part()
    except Exception as error:  # the other parts are still worth their time
        traceback.print_exc()
        yield Result(part.__name__, repr(error), False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--parts", nargs="+", help="the names of those to run; by default all")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit("error: there is no CUDA device")

    start = time.monotonic()
    checks = Checks(torch.device(arguments.device))
    print(hardware(checks.device), "torch", torch.__version__, "kernels", checks.kernels)
    results = []
    for part in checks.parts():
        if arguments.parts and part.__name__ not in arguments.parts:
            continue
        for result in _run_part(part, start):
            results.append(result)
            verdict = {True: "ok", False: "WRONG", None: ""}[result.is_right]
            print(f"{time.monotonic() - start:4.0f} s {verdict:5} {result.name}: {result.value}", flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=1))
    wrong = [result for result in results if result.is_right is False]
    if wrong:
        sys.exit(f"{len(wrong)} wrong")


if __name__ == "__main__":
    main()
