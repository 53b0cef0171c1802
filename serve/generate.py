"""Stream an answer from a trained head: python serve/generate.py runs/demo/head "Why is the sky blue?" """

import sys

from eagle import Engine

checkpoint, prompt = sys.argv[1:]
for update in Engine.from_pretrained(checkpoint).stream(prompt):
    print(update.text, end="", flush=True)
print(f"\n\nacceptance length {update.generation.acceptance_length:.2f}")
