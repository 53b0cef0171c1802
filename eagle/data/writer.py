"""Conversations -> finished samples, with the target's answers and features."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from eagle.config import DataConfig
from eagle.data.answers import Answers, count_turns, given_answers, target_answers
from eagle.data.conversations import Conversation, Rejects
from eagle.data.omissions import Omissions, row_counts
from eagle.data.samples import Sample, count_losses, join_turns
from eagle.decoding import Generation
from eagle.decoding.noise import derive_seed, gumbel
from eagle.decoding.prefixes import PrefixCache, common_length
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.target import Target

ROW_TOKENS = 512  # `data.batch_size` rows of this length share the cache; longer rows go in smaller batches
PROMPT_TOKENS = 96
FIRST_TOKENS, FIRST_TEMPERATURE = 256, 4.0
OPENING_TOKENS = 12  # of the text that a base model is asked to continue


def compute_features(target: Target, tokens: Sequence[int], taps: Sequence[int], dtype: torch.dtype) -> Tensor:
    """[tokens - 1, taps * H] from a pass over given text, rounded as a store would round them."""
    _, features = target.read(tokens[:-1], taps)
    return features.to(dtype, copy=True)  # a copy is no inference tensor, and so can be trained on


class Writer:
    """With no taps it writes tokens alone. `omissions` counts what `write` drops from the rows that it keeps."""

    def __init__(self, target: Target, data: DataConfig, taps: Sequence[int]) -> None:
        self.engine, self.target, self.data, self.taps = Engine(target), target, data, taps
        self.dtype: torch.dtype = getattr(torch, data.dtype)
        self.max_length = min(data.max_length, target.max_positions)
        self.omissions = Omissions()
        self.forget()

    def forget(self) -> None:
        """Reused cache rows differ from fresh ones in the last bits, so each shard starts without any."""
        self._prefixes = PrefixCache(self.data.batch_size * ROW_TOKENS // 4)

    def prompts(self, name: str, number: int, seed: int) -> list[Conversation]:
        """Given its chat template up to the start of a user's turn, a chat model writes that turn (Magpie)."""
        chat, start = self.target.chat, self.target.chat.user_turn_start()
        firsts = self._first_tokens(start, number, derive_seed(seed, name))
        seeds = [derive_seed(seed, name, index) for index in range(number)]
        most = max(1, min(PROMPT_TOKENS if chat.templated else OPENING_TOKENS, self.max_length // 4) - 1)
        rests = self._generate([[*start, first] for first in firsts], seeds, temperature=1.0, most=most)
        texts = (chat.decode([first, *rest.token_ids]).strip() for first, rest in zip(firsts, rests, strict=True))
        asked = ({"role": "user", "content": text} for text in filter(None, dict.fromkeys(texts)))
        fitting = (message for message in asked if len(chat.prompt_ids([message])) < self.max_length)
        return [
            Conversation(f"{name} prompt {index}", [message, {"role": "assistant", "content": None}], written=True)
            for index, message in enumerate(fitting, 1)
        ]

    def write(self, conversations: Sequence[Conversation], seed: int, heldout: bool, rejects: Rejects) -> list[Sample]:
        """Held-out answers are always the target's greedy ones, which is what acceptance is measured on."""
        chat = self.target.chat
        rewrite = heldout or self.data.answers == "rewrite"
        if rewrite:
            openings = [self._opening(conversation) for conversation in conversations]
            temperature = 0.0 if heldout else self.data.temperature
            generate = partial(self._generate, temperature=temperature, most=self.data.max_new_tokens)
            rewritten = target_answers(openings, chat, generate, seed, self.max_length)
        samples = []
        for index, conversation in enumerate(conversations):
            try:
                answers = rewritten[index] if rewrite else given_answers(conversation, chat, self.max_length)
                joined = join_turns(conversation.origin, answers.turns, self.max_length)
                if conversation.written and not heldout:
                    self._supervise_prompt(joined[0], conversation.messages[0]["content"])
                samples += [self._with_features(sample) for sample in joined]
            except ValueError as error:
                rejects.add(conversation.origin, error)
                continue
            self._count_omissions(conversation, answers, shortened=rewrite and openings[index] is not conversation)
        return samples

    def most_tokens(self, conversation: Conversation) -> int:
        """How many tokens it will add to a store, if every rewritten answer runs to its limit."""
        chat = self.target.chat
        if self.data.answers == "keep":
            answers = given_answers(conversation, chat, self.max_length)
            samples = join_turns(conversation.origin, answers.turns, self.max_length)
            return sum(len(sample.tokens) for sample in samples)
        messages = self._opening(conversation).messages
        first_answer = [message["role"] for message in messages].index("assistant")
        tokens = len(chat.prompt_ids(messages[:first_answer], conversation.tools))
        if tokens >= self.max_length:
            raise UserError(f"its prompt has {tokens} tokens, and data.max_length is {self.max_length}")
        for message in messages[first_answer:]:
            if message["role"] == "assistant":
                tokens += self.data.max_new_tokens
            else:
                tokens += len(chat.encode_plain(message["content"], start=False))
            if tokens >= self.max_length:
                return self.max_length
        return tokens

    def _count_omissions(self, conversation: Conversation, answers: Answers, shortened: bool) -> None:
        counts = row_counts(answers.left_out)
        counts |= count_losses(answers.turns, count_turns(conversation), self.max_length)
        if shortened:
            counts[f"text(s) were cut to half of data.max_length={self.max_length}, for the target to continue"] = 1
        self.omissions.add(conversation.origin, counts)

    @torch.inference_mode()
    def _first_tokens(self, start: list[int], number: int, seed: int) -> list[int]:
        """Drawn from a flattened distribution: left alone, SmolLM2 opens nine prompts in ten with "Can" or "I"."""
        final, _ = self.target.read(start)
        logits = self.target.logits(final[None])[0].cpu()
        likely = logits.topk(min(FIRST_TOKENS, len(logits)))
        noise = gumbel(torch.tensor(seed), torch.arange(number)[:, None], likely.indices)
        return likely.indices[(likely.values / FIRST_TEMPERATURE + noise).argmax(-1)].tolist()

    def _supervise_prompt(self, sample: Sample, prompt: str) -> None:
        """The target wrote it too, and its features are already there."""
        chat = self.target.chat
        start = common_length(sample.tokens, chat.user_turn_start())
        for index in range(start + 1, min(start + len(chat.encode_plain(prompt, start=False)), len(sample.mask))):
            sample.mask[index] = True

    def _opening(self, conversation: Conversation) -> Conversation:
        """A long piece of plain text is cut, to leave the target room to go on from it."""
        if not conversation.plain:
            return conversation
        chat = self.target.chat
        message, *rest = conversation.messages
        tokens = chat.encode_plain(message["content"], start=False)
        if len(tokens) <= self.max_length // 2:
            return conversation
        opening = chat.decode(tokens[: self.max_length // 2])
        return replace(conversation, messages=[message | {"content": opening}, *rest])

    def _generate(self, prompts: list[list[int]], seeds: list[int], temperature: float, most: int) -> list[Generation]:
        generations = [Generation(prompt) for prompt in prompts]

        def rows_taken(index: int) -> int:
            length = min(len(prompts[index]) + most, self.max_length)
            return 2 ** math.ceil(math.log2(max(1, length / ROW_TOKENS)))

        fitting = [index for index, prompt in enumerate(prompts) if len(prompt) < self.max_length]
        for share, members in groupby(sorted(fitting, key=rows_taken), rows_taken):
            group = list(members)
            for update in self.engine.stream(
                [prompts[index] for index in group],
                seed=[seeds[index] for index in group],
                capture=self.taps,
                prefixes=self._prefixes,
                mode="plain",
                temperature=temperature,
                max_new_tokens=min(most, self.max_length - min(len(prompts[i]) for i in group)),
                batch_size=max(1, self.data.batch_size // share),
            ):
                generation = generations[group[update.index]] = update.generation
                if generation.features is not None:
                    generation.features = generation.features.to(self.dtype)
        return generations

    def _with_features(self, sample: Sample) -> Sample:
        if self.taps and sample.features is None:
            sample.features = compute_features(self.target, sample.tokens, self.taps, self.dtype).cpu()
        if sample.features is not None and not sample.features.isfinite().all():
            raise UserError("the target's features for it are not finite")
        return sample
