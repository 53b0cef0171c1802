"""Peak memory of `drafthead train` as the data set grows tenfold, with features stored and computed online.

The target is a small random model, so that the data, not the model, would be what shows.

python experiments/data_memory.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from eagle.config import DEFAULT_TARGET


def save_target(folder: Path) -> None:
    """A small random Llama, with the default target's tokenizer."""
    config = LlamaConfig(
        vocab_size=49152, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(folder)


def write_data(path: Path, count: int) -> None:
    """Prompts and answers of 40 random words each."""
    words = Path(__file__).read_text().split()
    with path.open("w") as file:
        for _ in range(count):
            record = {key: " ".join(random.choices(words, k=40)) for key in ("prompt", "answer")}
            file.write(json.dumps(record) + "\n")


def training_peak_mib(target: Path, data: Path, out: Path, online: bool) -> float:
    """Train for one epoch in a new process, and return that process's peak memory."""
    settings = [
        f"target.name={target}",
        "target.compile=false",
        "data=given_answers",
        f"data.path={data}",
        f"data.online={online}",
        "data.heldout=2",
        "head.draft_vocab_size=512",
        "train.unroll=1",
        "train.epochs=1",
        "train.evaluations=1",
        f"out={out}",
    ]
    process = subprocess.Popen([sys.executable, "-m", "eagle.cli", "train", *settings], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        target = folder / "target"
        data = folder / "data.jsonl"
        save_target(target)
        for count in (500, 5000):
            write_data(data, count)
            for online in (False, True):
                out = folder / f"{count}-{online}"
                peak = training_peak_mib(target, data, out, online)
                store = sum(path.stat().st_size for path in (out / "store").iterdir()) / 2**20
                print(f"{count:5} rows, online={online}: peak {peak:.0f} MiB, store {store:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
