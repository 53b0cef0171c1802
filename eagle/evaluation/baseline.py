"""transformers' own `generate`, as an outside baseline."""

import torch
from transformers import GenerationConfig

from eagle.config import DecodeConfig
from eagle.target import Target
from eagle.target.loading import load_model, read_config


class StockGenerate:
    """A second, untouched copy of the target, with this run's settings and none of its own."""

    def __init__(self, target: Target, decode: DecodeConfig) -> None:
        settings = target.settings.filled(target.name, {})
        self.target, self.decode, self.model = target, decode, load_model(settings, read_config(settings))
        self._pad = min(target.end_tokens, default=0)
        sampling = {key: getattr(decode, key) for key in ("temperature", "top_k", "top_p", "min_p")}
        self.model.generation_config = GenerationConfig(
            eos_token_id=sorted(target.end_tokens) or None,
            pad_token_id=self._pad,
            repetition_penalty=float(decode.repetition_penalty),
            stop_strings=decode.stop or None,
            **(sampling | {"do_sample": True} if decode.temperature else {}),
        )

    def __call__(self, prompts: list[list[int]], most: int) -> list[list[int]]:
        """The new tokens for each prompt, in left-padded batches."""
        written, target = [], self.target
        for start in range(0, len(prompts), self.decode.batch_size):
            batch = prompts[start : start + self.decode.batch_size]
            width = max(map(len, batch))
            tokens = torch.tensor([[self._pad] * (width - len(prompt)) + prompt for prompt in batch])
            mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
            output = self.model.generate(
                tokens.to(target.device),
                attention_mask=mask.to(target.device),
                max_new_tokens=min(most, target.max_positions - width),
                tokenizer=target.chat.tokenizer,
            )
            for row in output[:, width:].tolist():
                written.append(row[: next((i + 1 for i, token in enumerate(row) if token in target.end_tokens), None)])
        return written
