"""Decode with an exported head in vLLM, from an environment that has it.

drafthead export checkpoint=runs/demo/head format=vllm out=runs/for-vllm
python serve/with_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct runs/for-vllm "Why is the sky blue?"
"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":  # vLLM starts further processes
    target, head, prompt = sys.argv[1:]
    eagle3 = "Eagle3" in json.loads(Path(head, "config.json").read_text())["architectures"][0]
    drafts = {"method": "eagle3" if eagle3 else "eagle", "model": head, "num_speculative_tokens": 3}
    engine = LLM(target, speculative_config=drafts, max_model_len=2048, gpu_memory_utilization=0.5)
    (answer,) = engine.chat([{"role": "user", "content": prompt}], SamplingParams(temperature=0, max_tokens=256))
    print(answer.outputs[0].text)
