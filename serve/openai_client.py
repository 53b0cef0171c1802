"""Ask a running `drafthead serve`: python serve/openai_client.py http://127.0.0.1:8000/v1 "Why is the sky blue?" """

import os
import sys

from openai import OpenAI

url, prompt = sys.argv[1:]
client = OpenAI(base_url=url, api_key=os.environ.get("DRAFTHEAD_API_KEY", "none"))
model, messages = client.models.list().data[0].id, [{"role": "user", "content": prompt}]
for chunk in client.chat.completions.create(
    model=model, messages=messages, stream=True, stream_options={"include_usage": True}
):
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    elif details := chunk.usage.completion_tokens_details:
        print(f"\n\n{details.accepted_prediction_tokens} of {chunk.usage.completion_tokens} tokens were drafted")
