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
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from http.client import HTTPConnection
from typing import Any

import torch

from eagle import DataConfig, Engine, PromptsConfig
from eagle.attention import CachedAttention, KVCache, causal
from eagle.data.conversations import Rejects
from eagle.data.writer import Writer
from eagle.decoding import Generation, acceptance_length
from eagle.evaluation.baseline import StockGenerate
from eagle.evaluation.metrics import loops
from eagle.evaluation.prompts import Prompts
from eagle.evaluation.provenance import hardware

PARTS = ("short", "long", "passes", "batch", "capture", "cli", "http")
COMMAND = [sys.executable, "-m", "eagle.cli"]
WAYS: dict[str, dict[str, Any]] = {
    "plain": {"mode": "plain"},
    "head": {},
    "head and lookup": {"lookup": True},
    "plain, temperature 1": {"mode": "plain", "temperature": 1.0},
    "head, temperature 1": {"temperature": 1.0},
}


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.tokens = arguments, arguments.tokens
        self.engine = Engine.from_pretrained(arguments.checkpoint, max_new_tokens=self.tokens)

    @cached_property
    def stock(self) -> StockGenerate:
        stock = StockGenerate(self.engine.target, self.engine.settings)
        stock([[1, 2, 3]], 4)
        return stock

    def prompts(self, path: str | None, count: int, shortest: int = 0) -> list[Any]:
        """First turns, spread over the file."""
        every = [c.messages[:-1] for c in Prompts.read(PromptsConfig(path, turns=1)).conversations]
        every = [messages for messages in every if len(self.engine.encode(messages)) >= shortest]
        return [every[index * len(every) // count] for index in range(count)] if every else []

    def short(self) -> None:
        self.race([[prompt] for prompt in self.prompts(self.arguments.short, self.arguments.count)], WAYS, 4)

    def long(self) -> None:
        if prompts := self.prompts(self.arguments.long, max(1, self.arguments.count // 5), shortest=800):
            self.race([[prompt] for prompt in prompts], dict(list(WAYS.items())[:3]), 4)
        else:
            print("  --long must name a file with prompts of 800 tokens or more")

    def batch(self) -> None:
        for size in (4, 16):
            ways = {f"{name}, batch {size}": WAYS[name] | {"batch_size": size} for name in ("plain", "head")}
            self.race([self.prompts(self.arguments.short, 3 * size)], ways)

    def race(self, groups: list[list[Any]], ways: dict[str, dict[str, Any]], stock_every: int = 0) -> None:
        """transformers is slow, so it decodes only every so many groups, and is compared on those."""
        engine, seconds, written = self.engine, defaultdict(list), defaultdict[str, list[list[Generation]]](list)
        phases, same = defaultdict[str, Counter](Counter), True
        for settings in ways.values():
            engine.generate("Hello", **settings | {"max_new_tokens": 16})
        for number, group in enumerate(groups):
            for name, settings in ways.items():
                written[name].append(timed(partial(engine.generate, group, seed=number, **settings), seconds[name]))
                phases[name].update(engine.seconds)
            if stock_every and number % stock_every == 0:
                found = timed(partial(self.stock, [engine.encode(group[0])], self.tokens), seconds["transformers"])
                same &= all(found[0] == written[name][-1][0].token_ids for name in ways if "temperature" not in name)

        def rate(name: str, every: int = 1, clock: str | None = None) -> float:
            tokens = sum(len(g.token_ids) for group in written[name][::every] for g in group)
            return tokens / sum(seconds[clock] if clock else seconds[name][::every])

        if stock_every:
            stock = rate("plain", stock_every, "transformers")
            print(f"  {'transformers':22} {stock:6.1f} tokens/s  the same tokens: {same}")
        for name in ways:
            generations, spent = [g for group in written[name] for g in group], phases[name]
            plain = "plain" + "".join(name.partition(",")[1:])
            around = (spent["draft"] + spent["commit"]) / (spent.total() - spent["prefill"])
            print(
                f"  {name:22} {rate(name):6.1f} tokens/s  {rate(name) / rate(plain):.2f}x plain"
                + (f"  {rate(name, stock_every) / stock:.2f}x transformers" if stock_every else ""),
                f" acceptance {acceptance_length([r for g in generations for r in g.rounds]):.2f}",
                f" drafting and bookkeeping {around:.0%}  prefill {spent['prefill'] / spent.total():.0%}",
                f" {statistics.fmean(loops(g.token_ids) for g in generations):.0%} loop",
            )

    @torch.inference_mode()
    def passes(self) -> None:
        """With 200 tokens cached. The matrix products alone are the recorded pass without its other steps."""
        from eagle.native.steps import Op

        target = self.engine.target
        cache, program = KVCache(target.specs), target.recording(())
        target.prefill(cache, 0, list(range(200)))
        tables = program.steps, program.steps[program.steps["op"] == Op.PRODUCT]
        for size in (1, 4, 8, 16, 64):
            tokens, times = torch.arange(size)[None], ([], [])
            final = torch.randn(1, size, target.config.hidden_size)

            def run(tokens: torch.Tensor = tokens, final: torch.Tensor = final) -> None:
                target.forward(tokens, CachedAttention(cache, target.kernel, causal(1, tokens.shape[1], target.device)))
                target.logits(final)

            for turn in range(1, 41):
                program.steps = tables[turn % 2]
                timed(run, times[turn % 2])
            whole, products = (1000 * statistics.median(found) for found in times)
            print(f"  {size:2} nodes: {whole:5.2f} ms, {whole / products:.2f}x its products' {products:5.2f} ms")

    def capture(self) -> None:
        """Supervised tokens, with the time that the target takes to write its own prompts."""
        target, seconds = self.engine.target, list[float]()
        writer = Writer(target, DataConfig(max_new_tokens=self.tokens), [*self.engine.head.arch.taps, target.final])
        count = 3 * self.arguments.count
        samples = timed(lambda: writer.write(writer.prompts("speed", count, 1), 1, False, Rejects()), seconds)
        with torch.inference_mode():
            for sample in samples[:16]:
                timed(partial(self.stock.model, torch.tensor([sample.tokens]), output_hidden_states=True), seconds)
        ours = sum(sum(sample.mask) for sample in samples) / seconds[0]
        stock = sum(len(sample.tokens) for sample in samples[:16]) / sum(seconds[1:])
        print(f"  {ours:.0f} tokens/s with features, {ours / stock:.2f}x transformers' forward pass at {stock:.0f}")

    def cli(self) -> None:
        chat = [*COMMAND, "chat", f"checkpoint={self.arguments.checkpoint}", f"decode.max_new_tokens={self.tokens}"]
        for name, command in (("--help", [*COMMAND, "--help"]), ("chat", [*chat, "Why is the sky blue?"])):
            pipes, seconds = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}, []
            with subprocess.Popen(command, **pipes) as process:
                timed(partial(process.stdout.read, 1), seconds)
                figures = process.communicate()[1].decode().strip().rpartition("\n")[2]
            print(f"  {name}: first output after {seconds[0]:.2f} s  {figures}")

    def http(self) -> None:
        """The clients share the machine's cores with the server."""
        prompts, checkpoint = self.prompts(self.arguments.short, 32), f"checkpoint={self.arguments.checkpoint}"
        servers = {"head": [checkpoint], "plain": [checkpoint, "decode=plain"]}
        for name, settings in (servers | {other: [f"checkpoint={other}"] for other in self.arguments.heads}).items():
            with _server(settings) as port:
                ask = partial(_ask, port, self.tokens)
                if name == "head":
                    over_http, direct = list[float](), list[float]()
                    for prompt in prompts[:: max(1, 160 // self.arguments.count)] * 2:
                        timed(partial(ask, prompt), over_http)
                        timed(partial(self.engine.generate, prompt), direct)
                    print(f"  HTTP keeps {sum(direct) / sum(over_http):.0%} of the Python API's tokens/s")
                for clients in (1, 4, 16):
                    asked, seconds = prompts[:: {1: 6, 4: 3, 16: 1}[clients]], list[float]()
                    with ThreadPoolExecutor(clients) as pool:
                        firsts, counts = timed(lambda: zip(*pool.map(ask, asked), strict=True), seconds)  # noqa: B023
                    rate, first = sum(counts) / seconds[0], 1000 * statistics.median(firsts)
                    print(f"  {name}, {clients:2} clients: {rate:6.1f} tokens/s, median first token {first:4.0f} ms")


def timed(job: Callable[[], Any], seconds: list[float]) -> Any:
    start, result = time.perf_counter(), job()
    seconds.append(time.perf_counter() - start)
    return result


@contextmanager
def _server(settings: list[str]) -> Iterator[int]:
    with subprocess.Popen([*COMMAND, "serve", "port=0", *settings], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(next(line for line in process.stderr if line.startswith("Serving")).rpartition(":")[2])
        finally:
            process.terminate()


def _ask(port: int, tokens: int, messages: Any) -> tuple[float, int]:
    """The seconds to a streamed answer's first token, and its length."""
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    connection, start = HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    response.readline()
    first, lines = time.perf_counter() - start, response.read().split(b"data: ")
    connection.close()
    return first, json.loads(lines[-2])["usage"]["completion_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--short", help="a file of prompts; by default the built-in ones")
    parser.add_argument("--long", help="a file with prompts of 800 tokens or more")
    parser.add_argument("--heads", nargs="+", default=[], help="further heads to serve")
    parser.add_argument("--count", type=int, default=40, help="short prompts; the other parts scale with it")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments)
    print(hardware(benchmark.engine.target.device), benchmark.engine.target.describe())
    for part in arguments.parts:
        print(part, flush=True)
        if part == "passes" and not benchmark.engine.target.speed.recorded:
            print("  this part is for recorded passes on a CPU; experiments/gpu.py times a GPU's")
        else:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
