"""A default server under an address-space cap, with one long prompt beside 15 short requests. For Linux.

python experiments/mixed_lengths.py runs/demo/head
"""

import argparse
import json
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import httpx
from memory import peak

from eagle import Engine
from eagle.evaluation.prompts import BUILT_IN

SHORT_REQUESTS = 15
NEW_TOKENS = 64


@contextmanager
def capped_server(checkpoint: str, gib: float) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "eagle.cli", "serve", f"checkpoint={checkpoint}", f"port={port}"]
    limit = int(gib * 2**30)
    process = subprocess.Popen(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)))
    url = f"http://127.0.0.1:{port}"
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health", timeout=120)
                break
            time.sleep(0.5)
        yield url, process.pid
    finally:
        process.kill()


def complete(url: str, prompt: list[int]) -> tuple[str | None, float]:
    """The answer's text, or None if the request failed, and the seconds that it took."""
    start = time.perf_counter()
    reply = httpx.post(f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": NEW_TOKENS}, timeout=900)
    text = reply.json()["choices"][0]["text"] if reply.is_success else None
    return text, time.perf_counter() - start


def together(url: str, pid: int, prompts: list[list[int]]) -> tuple[list[str | None], list[float], float]:
    """The texts, the seconds, and the server's peak memory in MiB. The first prompt has a head start."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = [clients.submit(complete, url, prompts[0])]
        time.sleep(0.2)
        replies += [clients.submit(complete, url, prompt) for prompt in prompts[1:]]
        texts, seconds = zip(*(reply.result() for reply in replies), strict=True)
    return list(texts), list(seconds), peak(pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--long", type=int, default=7500, help="tokens in the long prompt")
    parser.add_argument("--cap", type=float, default=8.0, help="GiB of address space; importing torch takes 3.1")
    arguments = parser.parse_args()

    engine = Engine.from_pretrained(arguments.checkpoint)
    lines = BUILT_IN.read_text().splitlines()[:SHORT_REQUESTS]
    short = [engine.encode(json.loads(line)["prompt"]) for line in lines]
    long = list(islice(cycle(engine.target.chat.encode(BUILT_IN.read_text())), arguments.long))
    own_cache = (len(long) + NEW_TOKENS) * engine.planner.plan(engine.settings).budget.bytes_per_slot / 2**20

    with capped_server(arguments.checkpoint, arguments.cap) as (url, pid):
        *_, short_peak = together(url, pid, short)
        texts, seconds, mixed_peak = together(url, pid, [long, *short])
        alone = [complete(url, prompt)[0] for prompt in [long, *short]]
    answered = sum(text is not None for text in texts)
    equal = sum(text is not None and text == own for text, own in zip(texts, alone, strict=True))
    added = mixed_peak - short_peak
    print(f"{answered} of {len(texts)} were answered, {equal} with the text that they get alone")
    print(f"The long one took {seconds[0]:.1f} s, and the slowest short one {max(seconds[1:]):.1f} s")
    print(f"It added {added:.0f} MiB to the peak: {added / own_cache:.2f} times its cache of {own_cache:.0f} MiB")


if __name__ == "__main__":
    main()
