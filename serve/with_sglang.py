"""Decode with an exported head in SGLang, from an environment that has it. This needs a GPU, and has never run.

drafthead export checkpoint=runs/demo/head format=sglang out=runs/for-sglang
python serve/with_sglang.py HuggingFaceTB/SmolLM2-135M-Instruct runs/for-sglang "Why is the sky blue?"
"""

import json
import sys
from pathlib import Path

from sglang import Engine
from transformers import AutoTokenizer

if __name__ == "__main__":  # SGLang starts further processes
    target, head, prompt = sys.argv[1:]
    eagle3 = "Eagle3" in json.loads(Path(head, "config.json").read_text())["architectures"][0]
    engine = Engine(
        model_path=target,
        speculative_algorithm="EAGLE3" if eagle3 else "EAGLE",
        speculative_draft_model_path=head,
        speculative_num_steps=3,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=4,
    )
    messages = [{"role": "user", "content": prompt}]
    text = AutoTokenizer.from_pretrained(target).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    print(engine.generate(text, {"temperature": 0, "max_new_tokens": 256})["text"])
    engine.shutdown()
