"""This module runs transformers' own `generate`, as an outside baseline."""

import torch
from transformers import GenerationConfig

from eagle.config import DecodeConfig
from eagle.target import Target
from eagle.target.loading import load_model, read_config


class StockGenerate:
    """This baseline decodes with a second, untouched copy of the target.

    It uses this run's decode settings, and none from the model's own generation config.
    """

    def __init__(self, target: Target, decode: DecodeConfig) -> None:
        self.target = target
        self.decode = decode
        settings = target.settings.filled(target.name, {})
        self.model = load_model(settings, read_config(settings))
        self._pad_token = min(target.end_tokens, default=0)

        sampling = {}
        if decode.temperature:
            sampling = {key: getattr(decode, key) for key in ("temperature", "top_k", "top_p", "min_p")}
            sampling["do_sample"] = True
        self.model.generation_config = GenerationConfig(
            eos_token_id=sorted(target.end_tokens) or None,
            pad_token_id=self._pad_token,
            repetition_penalty=float(decode.repetition_penalty),
            stop_strings=decode.stop or None,
            **sampling,
        )

    def __call__(self, prompts: list[list[int]], most: int) -> list[list[int]]:
        """Return up to `most` new tokens for each prompt. The prompts are decoded in left-padded batches."""
        answers = []
        for start in range(0, len(prompts), self.decode.batch_size):
            batch = prompts[start : start + self.decode.batch_size]
            answers += self._generate_batch(batch, most)
        return answers

    def _generate_batch(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        width = max(map(len, prompts))
        tokens = []
        mask = []
        for prompt in prompts:
            padding = width - len(prompt)
            tokens.append([self._pad_token] * padding + prompt)
            mask.append([0] * padding + [1] * len(prompt))
        output = self.model.generate(
            torch.tensor(tokens).to(self.target.device),
            attention_mask=torch.tensor(mask).to(self.target.device),
            max_new_tokens=min(max_new_tokens, self.target.max_positions - width),
            tokenizer=self.target.chat.tokenizer,
        )
        return [self._cut_after_end(answer) for answer in output[:, width:].tolist()]

    def _cut_after_end(self, tokens: list[int]) -> list[int]:
        """Drop the padding that follows the first end token."""
        for index, token in enumerate(tokens):
            if token in self.target.end_tokens:
                return tokens[: index + 1]
        return tokens
