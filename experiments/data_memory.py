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


def main() -> None:
    words = Path(__file__).read_text().split()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **shape)).save_pretrained(folder / "target")
        AutoTokenizer.from_pretrained(DEFAULT_TARGET).save_pretrained(folder / "target")
        for rows in (500, 5000):
            texts = ({key: " ".join(random.choices(words, k=40)) for key in ("prompt", "answer")} for _ in range(rows))
            (folder / "rows.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
            for online in (False, True):
                out = folder / f"{rows}-{online}"
                arguments = [f"target.name={folder / 'target'}", f"data.path={folder / 'rows.jsonl'}", f"out={out}"]
                arguments += ["target.compile=false", "data=given_answers", f"data.online={online}", "data.heldout=2"]
                arguments += ["head.draft_vocab_size=512", "train.unroll=1", "train.epochs=1", "train.evaluations=1"]
                command = [sys.executable, "-m", "eagle.cli", "train", *arguments]
                _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
                assert status == 0
                size = sum(path.stat().st_size for path in (out / "store").iterdir()) / 2**20
                print(f"{rows:5} rows, online={online}: peak {usage.ru_maxrss / 1024:.0f} MiB, store {size:.0f} MiB")


if __name__ == "__main__":
    main()
