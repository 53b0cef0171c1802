"""Times each feature through the Python API, the command line and HTTP, beside transformers in the same run.

python experiments/speed.py runs/hour/head --short mt_bench.jsonl --long spec_bench.jsonl

The ways to decode take turns on each prompt, so that a change in the machine's speed falls on all alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from http.client import HTTPConnection
from typing import Any

import torch
from memory import peak

from eagle import DataConfig, Engine, PromptsConfig, TargetConfig
from eagle.attention import AttentionMetadata, CacheSpans, KVCache, Span
from eagle.backends.hardware import hardware
from eagle.data.conversations import Rejects
from eagle.data.writer import Writer
from eagle.decoding import Generation, acceptance_length
from eagle.evaluation.baseline import StockGenerate
from eagle.evaluation.metrics import loops
from eagle.evaluation.prompts import Prompts

PARTS = ("short", "long", "rounds", "passes", "batch", "capture", "cli", "http")
COMMAND = [sys.executable, "-m", "eagle.cli"]
WAYS: dict[str, dict[str, Any]] = {
    "plain": {"mode": "plain"},
    "head": {},
    "head and lookup": {"lookup": True},
    "plain, temperature 1": {"mode": "plain", "temperature": 1.0},
    "head, temperature 1": {"temperature": 1.0},
}


@dataclass
class Measurement:
    """What one way to decode wrote for each group of prompts, and how long that took."""

    generations: list[list[Generation]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    phases: Counter[str] = field(default_factory=Counter)

    def tokens(self, every: int = 1) -> int:
        """In every so many groups."""
        return sum(len(generation.token_ids) for group in self.generations[::every] for generation in group)

    def rate(self, every: int = 1) -> float:
        return self.tokens(every) / sum(self.seconds[::every])

    def details(self) -> str:
        generations = [generation for group in self.generations for generation in group]
        acceptance = acceptance_length([round_ for generation in generations for round_ in generation.rounds])
        total = self.phases.total()
        overhead = (self.phases["draft"] + self.phases["commit"]) / (total - self.phases["prefill"])
        prefill = self.phases["prefill"] / total
        looping = statistics.fmean(loops(generation.token_ids) for generation in generations)
        return (
            f"acceptance {acceptance:.2f}  drafting and bookkeeping {overhead:.0%}  prefill {prefill:.0%}  "
            f"{looping:.0%} loop"
        )


class Benchmarks:
    """Each name in `PARTS` is a method, which prints its figures."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.tokens = arguments.tokens
        target = TargetConfig(quantize=arguments.quantize)
        self.engine = Engine.from_pretrained(arguments.checkpoint, target, max_new_tokens=self.tokens)
        self.keys = [f"target.quantize={arguments.quantize or 'null'}"]  # for the commands

    @cached_property
    def stock(self) -> StockGenerate:
        """transformers' own `generate`, warmed up."""
        stock = StockGenerate(self.engine.target, self.engine.settings)
        stock([[1, 2, 3]], 4)
        return stock

    def prompts(self, path: str | None, count: int, shortest: int = 0) -> list[Any]:
        """First turns of at least `shortest` tokens, spread over the file."""
        conversations = Prompts.read(PromptsConfig(path, turns=1)).conversations
        prompts = [conversation.messages[:-1] for conversation in conversations]
        prompts = [messages for messages in prompts if len(self.engine.encode(messages)) >= shortest]
        if not prompts:
            return []
        return [prompts[index * len(prompts) // count] for index in range(count)]

    def short(self) -> None:
        prompts = self.prompts(self.arguments.short, self.arguments.count)
        self.compare([[prompt] for prompt in prompts], WAYS, stock_every=4)

    def long(self) -> None:
        prompts = self.prompts(self.arguments.long, max(1, self.arguments.count // 5), shortest=800)
        if not prompts:
            print("  --long must name a file with prompts of 800 tokens or more")
            return
        greedy_ways = {name: settings for name, settings in WAYS.items() if "temperature" not in settings}
        self.compare([[prompt] for prompt in prompts], greedy_ways, stock_every=4)

    def batch(self) -> None:
        for size in (4, 16):
            ways = {f"{name}, batch {size}": WAYS[name] | {"batch_size": size} for name in ("plain", "head")}
            self.compare([self.prompts(self.arguments.short, 3 * size)], ways)

    def compare(self, groups: list[list[Any]], ways: dict[str, dict[str, Any]], stock_every: int = 0) -> None:
        """Decode each group of prompts in every way. "NAME, CONDITION" is compared with "plain, CONDITION".

        transformers is slow, so it decodes only every `stock_every` groups, and is compared on those.
        """
        for settings in ways.values():
            self.engine.generate("Hello", **settings | {"max_new_tokens": 16})
        measurements = {name: Measurement() for name in ways}
        greedy = [measurements[name] for name, settings in ways.items() if "temperature" not in settings]
        stock_seconds: list[float] = []
        same = True
        for number, group in enumerate(groups):
            for name, measurement in measurements.items():
                generate = partial(self.engine.generate, group, seed=number, **ways[name])
                measurement.generations.append(timed(generate, measurement.seconds))
                measurement.phases.update(self.engine.seconds)
            if stock_every and number % stock_every == 0:
                (expected,) = timed(partial(self.stock, [self.engine.encode(group[0])], self.tokens), stock_seconds)
                if any(measurement.generations[-1][0].token_ids != expected for measurement in greedy):
                    same = False

        if stock_every:
            stock_rate = measurements["plain"].tokens(stock_every) / sum(stock_seconds)
            print(f"  {'transformers':22} {stock_rate:6.1f} tokens/s  the same tokens: {same}")
        for name, measurement in measurements.items():
            _, comma, condition = name.partition(",")
            plain = measurements[f"plain{comma}{condition}"]
            line = f"  {name:22} {measurement.rate():6.1f} tokens/s  {measurement.rate() / plain.rate():.2f}x plain"
            if stock_every:
                line += f"  {measurement.rate(stock_every) / stock_rate:.2f}x transformers"
            print(f"{line}  {measurement.details()}")

    def rounds(self) -> None:
        """What a round with a chain of 3 costs in plain steps, over whole answers."""
        prompts = self.prompts(self.arguments.short, self.arguments.count)
        for name, sampling in (("greedy", {}), ("temperature 1, top-p 0.9", {"temperature": 1.0, "top_p": 0.9})):
            totals: dict[str, Counter[str]] = {"plain": Counter(), "chain": Counter()}
            for prompt in prompts:
                for mode, total in totals.items():
                    self.engine.generate(prompt, mode=mode, **sampling)
                    total.update(self.engine.seconds | {"prefill": 0, "rounds": self.engine.rounds})
            plain, chain = (1000 * (total.total() - total["rounds"]) / total["rounds"] for total in totals.values())
            draft = 1000 * totals["chain"]["draft"] / totals["chain"]["rounds"]
            print(
                f"  {name}: plain {plain:.2f} ms, round {chain:.2f} ms, {chain / plain:.2f}x; its draft {draft:.2f} ms"
            )

    @torch.inference_mode()
    def passes(self) -> None:
        """With 200 tokens cached. The matrix products alone are the recorded pass without its other steps."""
        target = self.engine.target
        if not target.backend.tuning.recorded:
            print("  this part is for recorded passes on a CPU; experiments/gpu.py times a GPU's")
            return
        from eagle.backends.cpu.steps import Op

        cache = KVCache(target.specs, 512)

        def forward(cached: int, count: int) -> None:
            spans = CacheSpans.of([Span(0, cached, cache.slots)], target.device)
            target.forward(torch.arange(count), cache, AttentionMetadata.causal(spans, [count]))

        def verify(final: torch.Tensor) -> None:
            forward(200, len(final))
            target.logits(final)

        forward(0, 200)
        program = target.backend._programs[()]  # the recorded pass without taps
        all_steps = program.steps
        product_steps = all_steps[all_steps["op"] == Op.PRODUCT]
        for nodes in (1, 4, 8, 16, 64):
            job = partial(verify, torch.randn(nodes, target.config.hidden_size))
            whole_seconds: list[float] = []
            product_seconds: list[float] = []
            for _ in range(20):
                program.steps = product_steps
                timed(job, product_seconds)
                program.steps = all_steps
                timed(job, whole_seconds)
            whole = 1000 * statistics.median(whole_seconds)
            products = 1000 * statistics.median(product_seconds)
            print(f"  {nodes:2} nodes: {whole:5.2f} ms, {whole / products:.2f}x its products' {products:5.2f} ms")

    def capture(self) -> None:
        """Supervised tokens a second, with the time that the target takes to write its own prompts."""
        target = self.engine.target
        writer = Writer(target, DataConfig(max_new_tokens=self.tokens), [*self.engine.head.arch.taps, target.final_tap])
        start = time.perf_counter()
        conversations = writer.prompts("speed", 3 * self.arguments.count, seed=1)
        samples = writer.write(conversations, seed=1, heldout=False, rejects=Rejects())
        rate = sum(sum(sample.mask) for sample in samples) / (time.perf_counter() - start)

        stock_samples = samples[:16]
        seconds: list[float] = []
        with torch.inference_mode():
            for sample in stock_samples:
                timed(partial(self.stock.model, torch.tensor([sample.tokens]), output_hidden_states=True), seconds)
        stock = sum(len(sample.tokens) for sample in stock_samples) / sum(seconds)
        print(f"  {rate:.0f} tokens/s with features, {rate / stock:.2f}x transformers' forward pass at {stock:.0f}")

    def cli(self) -> None:
        """How long a command takes to print its first character, and its peak memory."""
        chat = [*COMMAND, "chat", *self.keys, f"decode.max_new_tokens={self.tokens}", "Why is the sky blue?"]
        commands = {
            "--help": [*COMMAND, "--help"],
            "chat, plain": [*chat, f"target.name={self.engine.target.name}", "decode=plain"],
            "chat": [*chat, f"checkpoint={self.arguments.checkpoint}"],
        }
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        for name, command in commands.items():
            with subprocess.Popen(command, **pipes) as process:
                start = time.perf_counter()
                process.stdout.read(1)
                seconds = time.perf_counter() - start
                gib = peak(process.pid) / 1024 if name != "--help" else 0
                _, errors = process.communicate()
            last_line = errors.decode().strip().rpartition("\n")[2]
            print(f"  {name}: first output after {seconds:.2f} s, with a peak of {gib:.2f} GiB  {last_line}")

    def http(self) -> None:
        """The clients share the machine's cores with the server."""
        prompts = self.prompts(self.arguments.short, 32)
        checkpoint = f"checkpoint={self.arguments.checkpoint}"
        servers = {"head": [checkpoint], "plain": [checkpoint, "decode=plain"]}
        servers |= {other: [f"checkpoint={other}"] for other in self.arguments.heads}
        for name, settings in servers.items():
            with _server([*settings, *self.keys, "decode.lookup=false"]) as port:
                if name == "head":
                    self.http_overhead(port, prompts)
                for clients, every in ((1, 6), (4, 3), (16, 1)):
                    print(f"  {name}, {clients:2} clients: {self.http_figures(port, prompts[::every], clients)}")

    def http_overhead(self, port: int, prompts: list[Any]) -> None:
        every = max(1, 160 // self.arguments.count)
        http_seconds: list[float] = []
        direct_seconds: list[float] = []
        for prompt in prompts[::every] * 2:
            timed(partial(_ask, port, self.tokens, prompt), http_seconds)
            timed(partial(self.engine.generate, prompt), direct_seconds)
        print(f"  HTTP keeps {sum(direct_seconds) / sum(http_seconds):.0%} of the Python API's tokens/s")

    def http_figures(self, port: int, prompts: list[Any], clients: int) -> str:
        with ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            answers = list(pool.map(partial(_ask, port, self.tokens), prompts))
            seconds = time.perf_counter() - start
        rate = sum(tokens for _, tokens in answers) / seconds
        first_token_ms = 1000 * statistics.median(wait for wait, _ in answers)
        return f"{rate:6.1f} tokens/s, median first token {first_token_ms:4.0f} ms"


def timed(job: Callable[[], Any], seconds: list[float]) -> Any:
    """Run the job, append its time to `seconds`, and return its result."""
    start = time.perf_counter()
    result = job()
    seconds.append(time.perf_counter() - start)
    return result


@contextmanager
def _server(settings: list[str]) -> Iterator[int]:
    """Run `drafthead serve` with these settings, and yield its port."""
    with subprocess.Popen([*COMMAND, "serve", "port=0", *settings], stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if line.startswith("Serving"))
            yield int(announcement.rpartition(":")[2])
        finally:
            process.terminate()


def _ask(port: int, tokens: int, messages: Any) -> tuple[float, int]:
    """The seconds to a streamed answer's first token, and its length."""
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    connection = HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    response.readline()
    first_token_seconds = time.perf_counter() - start
    *_, usage_event, _done = response.read().split(b"data: ")
    connection.close()
    return first_token_seconds, json.loads(usage_event)["usage"]["completion_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--short", help="a file of prompts; by default the built-in ones")
    parser.add_argument("--long", help="a file with prompts of 800 tokens or more")
    parser.add_argument("--quantize", help="target.quantize")
    parser.add_argument("--heads", nargs="+", default=[], help="further heads to serve")
    parser.add_argument("--count", type=int, default=40, help="short prompts; the other parts scale with it")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    benchmarks = Benchmarks(arguments)
    target = benchmarks.engine.target
    print(hardware(target.device), target.describe())
    for part in arguments.parts:
        print(part, flush=True)
        getattr(benchmarks, part)()


if __name__ == "__main__":
    main()
