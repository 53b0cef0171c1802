"""Turns conversations into training samples, with the target's answers and features."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from eagle.backends.noise import gumbel
from eagle.config import DataConfig
from eagle.data.answers import Answers, count_turns, given_answers, target_answers
from eagle.data.conversations import Conversation, Rejects
from eagle.data.omissions import Omissions, row_counts
from eagle.data.samples import Sample, count_losses, join_turns
from eagle.decoding import Generation
from eagle.decoding.prefixes import PrefixCache, common_length
from eagle.decoding.seeds import derive_seed
from eagle.engine import Engine
from eagle.errors import UserError
from eagle.target import Target

SEQUENCE_TOKENS = 512  # `data.batch_size` sequences of this length share the cache; longer ones go in smaller batches
PROMPT_TOKENS = 96  # the most in a prompt that the target writes
FIRST_TOKENS = 256  # such a prompt starts with one of this many likeliest tokens
FIRST_TEMPERATURE = 4.0  # at which that token is drawn
OPENING_TOKENS = 12  # of the text that a base model is asked to continue


def compute_features(target: Target, tokens: Sequence[int], taps: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Run the target over `tokens`, and return its features [tokens - 1, taps * H], rounded as in a store."""
    _, features = target.read(tokens[:-1], taps)
    return features.to(dtype, copy=True)  # a copy is no inference tensor, and so can be trained on


class Writer:
    """Makes samples with the target. With no taps they hold tokens alone.

    `omissions` counts what `write` drops from the conversations that it keeps.
    """

    def __init__(self, target: Target, data: DataConfig, taps: Sequence[int]) -> None:
        self.engine = Engine(target)
        self.target = target
        self.data = data
        self.taps = taps
        self.dtype: torch.dtype = getattr(torch, data.dtype)
        self.max_length = min(data.max_length, target.max_positions)
        self.omissions = Omissions()
        self.forget()

    def forget(self) -> None:
        """Empty the prefix cache. Reused entries differ from fresh ones in the last bits, so each shard starts so."""
        self._prefixes = PrefixCache(self.data.batch_size * SEQUENCE_TOKENS // 4)

    def prompts(self, name: str, number: int, seed: int) -> list[Conversation]:
        """Have the target write `number` prompts, and return those that are distinct and fit.

        Given its chat template up to the start of a user's turn, a chat model writes that turn (Magpie).
        """
        chat = self.target.chat
        turn_start = chat.user_turn_start()
        first_tokens = self._first_tokens(turn_start, number, derive_seed(seed, name))
        openings = [[*turn_start, token] for token in first_tokens]
        seeds = [derive_seed(seed, name, index) for index in range(number)]
        longest = min(PROMPT_TOKENS if chat.templated else OPENING_TOKENS, self.max_length // 4)
        generations = self._generate(openings, seeds, temperature=1.0, max_new_tokens=max(1, longest - 1))
        texts = [
            chat.decode([token, *generation.token_ids]).strip()
            for token, generation in zip(first_tokens, generations, strict=True)
        ]

        conversations: list[Conversation] = []
        for text in dict.fromkeys(texts):
            message = {"role": "user", "content": text}
            if text and len(chat.prompt_ids([message])) < self.max_length:
                origin = f"{name} prompt {len(conversations) + 1}"
                unanswered = {"role": "assistant", "content": None}
                conversations.append(Conversation(origin, [message, unanswered], written=True))
        return conversations

    def write(self, conversations: Sequence[Conversation], seed: int, heldout: bool, rejects: Rejects) -> list[Sample]:
        """Return the samples of these conversations. One that is unusable is added to `rejects` instead.

        Held-out answers are always the target's greedy ones, which is what acceptance is measured on.
        """
        chat = self.target.chat
        rewrite = heldout or self.data.answers == "rewrite"
        if rewrite:
            openings = [self._opening(conversation) for conversation in conversations]
            temperature = 0.0 if heldout else self.data.temperature
            generate = partial(self._generate, temperature=temperature, max_new_tokens=self.data.max_new_tokens)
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
            shortened = rewrite and openings[index] is not conversation
            self._count_omissions(conversation, answers, shortened)
        return samples

    def most_tokens(self, conversation: Conversation) -> int:
        """Return how many tokens the conversation adds to a store, if every rewritten answer runs to its limit."""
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
        """Draw the first token of `number` prompts, each of which follows `start`.

        The distribution is flattened: left alone, SmolLM2 opens nine prompts in ten with "Can" or "I".
        """
        final, _ = self.target.read(start)
        logits = self.target.logits(final[None])[0].cpu()
        likely = logits.topk(min(FIRST_TOKENS, len(logits)))
        noise = gumbel(torch.tensor(seed), torch.arange(number)[:, None], likely.indices)
        drawn = (likely.values / FIRST_TEMPERATURE + noise).argmax(-1)
        return likely.indices[drawn].tolist()

    def _supervise_prompt(self, sample: Sample, prompt: str) -> None:
        """Supervise a prompt that the target wrote, except for its first token, which was drawn differently."""
        chat = self.target.chat
        start = common_length(sample.tokens, chat.user_turn_start())
        prompt_length = len(chat.encode_plain(prompt, start=False))
        end = min(start + prompt_length, len(sample.mask))
        for index in range(start + 1, end):
            sample.mask[index] = True

    def _opening(self, conversation: Conversation) -> Conversation:
        """Return the conversation with a long piece of plain text cut, to leave the target room to continue it."""
        if not conversation.plain:
            return conversation
        chat = self.target.chat
        message, *rest = conversation.messages
        tokens = chat.encode_plain(message["content"], start=False)
        if len(tokens) <= self.max_length // 2:
            return conversation
        opening = chat.decode(tokens[: self.max_length // 2])
        return replace(conversation, messages=[message | {"content": opening}, *rest])

    def _generate(
        self, prompts: list[list[int]], seeds: list[int], temperature: float, max_new_tokens: int
    ) -> list[Generation]:
        """Decode the prompts in batches of similar length. One that leaves no room gets an empty generation."""
        generations = [Generation(prompt) for prompt in prompts]

        def batch_divisor(index: int) -> int:
            """The power of two by which the batch must shrink for sequences as long as this one can become."""
            length = min(len(prompts[index]) + max_new_tokens, self.max_length)
            return 2 ** math.ceil(math.log2(max(1, length / SEQUENCE_TOKENS)))

        fitting = [index for index, prompt in enumerate(prompts) if len(prompt) < self.max_length]
        fitting.sort(key=batch_divisor)
        for divisor, group in groupby(fitting, batch_divisor):
            indices = list(group)
            shortest = min(len(prompts[index]) for index in indices)
            updates = self.engine.stream(
                [prompts[index] for index in indices],
                seed=[seeds[index] for index in indices],
                capture=self.taps,
                prefixes=self._prefixes,
                mode="plain",
                temperature=temperature,
                max_new_tokens=min(max_new_tokens, self.max_length - shortest),
                batch_size=max(1, self.data.batch_size // divisor),
            )
            for update in updates:
                generation = update.generation
                if generation.features is not None:
                    generation.features = generation.features.to(self.dtype)
                generations[indices[update.index]] = generation
        return generations

    def _with_features(self, sample: Sample) -> Sample:
        """Compute the sample's features, unless decoding has captured them, and check that they are finite."""
        if self.taps and sample.features is None:
            sample.features = compute_features(self.target, sample.tokens, self.taps, self.dtype).cpu()
        if sample.features is not None and not sample.features.isfinite().all():
            raise UserError("the target's features for it are not finite")
        return sample
