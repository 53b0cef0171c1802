"""The Python interface to decoding."""

import logging
from collections import abc
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from eagle.checkpoints import Checkpoint
from eagle.config import DecodeConfig, TargetConfig
from eagle.decoding import Generation, Sequence, Update
from eagle.decoding.planner import Planner
from eagle.decoding.prefixes import PrefixCache
from eagle.decoding.seeds import derive_seed
from eagle.errors import UserError
from eagle.methods import Head, head_digest
from eagle.methods.prepared import PreparedHeads
from eagle.target import Target, load_target, read_config
from eagle.target.markers import unescape
from eagle.target.messages import Message, check_unicode, read_message

log = logging.getLogger(__name__)

Prompt = str | abc.Sequence[Message] | abc.Sequence[int]  # a user's message, a conversation, or token ids
LONGEST_TOKEN = 128  # characters, on average, beyond which a text cannot fit and is not tokenised


class Engine:
    """A target, and optionally a head that drafts for it. The output is the target's own either way.

    Any field of `DecodeConfig` can be given as a keyword, to `from_pretrained` or to a single call. The engine prepares
    the target in place. It decodes with a prepared copy of the head, and `head` stays the one that it was given.
    """

    def __init__(self, target: Target, head: Head | None = None, decode: DecodeConfig | None = None) -> None:
        target.prepare()
        self.target = target
        self.head = head
        self.head_digest = head_digest(head.state_dict()) if head else None
        self.settings = decode or DecodeConfig()
        self.seconds: dict[str, float] = {}  # of the latest call: prefill, draft, verify and commit
        self.rounds = 0  # of the latest call, each over the whole batch
        head_for = PreparedHeads(head, target)
        self.prepared_head = head_for(self.settings)
        self.planner = Planner(target, head_for)
        self._has_warned_of_length = False

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | Path | None = None,
        target: str | TargetConfig | None = None,
        decode: DecodeConfig | None = None,
        **settings: Any,
    ) -> "Engine":
        """Load a head and the target that it remembers. With only `target`, the engine decodes plainly."""
        decode = _override(decode or DecodeConfig(), settings)
        target = TargetConfig.of(target)
        if checkpoint is None:
            return cls(load_target(target, prepared=True), decode=decode)
        saved = Checkpoint(checkpoint)
        target = saved.target_settings(target)
        saved.read(read_config(target))  # a mismatch shows before the weights are read
        loaded = load_target(target, prepared=True)
        return cls(loaded, saved.load(loaded), decode)

    def generate(self, prompts: Prompt | abc.Sequence[Prompt], **settings: Any) -> Any:
        """One prompt gives a `Generation`; a list of prompts gives a list, in the same order.

        A bad prompt raises ValueError when alone. In a list it is logged and comes back with `error` set, and the
        others are decoded. Takes the keywords of `stream`.
        """
        generations = {update.index: update.generation for update in self.stream(prompts, **settings)}
        return generations[0] if _is_single(prompts) else [generations[index] for index in sorted(generations)]

    def stream(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        seed: int | abc.Sequence[int] = 0,
        capture: abc.Sequence[int] = (),
        prefixes: PrefixCache | None = None,
        **settings: Any,
    ) -> abc.Iterator[Update]:
        """Yield new tokens and text as each round finds them.

        Each prompt samples from a stream of its own, made from `seed` and its index; a list gives one seed for each
        prompt instead. `capture` names taps whose features are kept in each `Generation`. `prefixes` keeps what the
        target has computed between calls, for conversations.
        """
        decode = _override(self.settings, settings)
        plan = self.planner.plan(decode)
        is_single = _is_single(prompts)
        listed: abc.Sequence[Any] = [prompts] if is_single else prompts
        sequences = []
        for index, (prompt, own_seed) in enumerate(zip(listed, _seeds(seed, len(listed)), strict=True)):
            try:
                sequence = Sequence(index, self.encode(prompt), decode, own_seed, self.target)
                plan.budget.check(sequence)
                sequences.append(sequence)
            except UserError as error:
                if is_single:
                    raise
                log.warning("Prompt %d is skipped: %s", index, str(error))
                yield Update(index, [], [], "", Generation([], finish_reason="error", error=str(error)))

        scheduler = self.planner.scheduler(decode, [sequence.max_length for sequence in sequences], capture, prefixes)
        self.seconds = scheduler.runner.clock.seconds
        for sequence in sequences:
            scheduler.add(sequence)
        while scheduler.busy:
            for update in scheduler.step():
                if plan.head and not decode.window:
                    self._warn_past_trained_length(update.generation)
                yield update
        self.rounds = scheduler.runner.rounds

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the target is given for a prompt."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
        prompt = _as_list(prompt)
        parts: list[Any] = list(prompt) if isinstance(prompt, abc.Sequence) else [None]
        if all(isinstance(part, int) for part in parts):
            return parts
        if not all(isinstance(part, dict) and "role" in part for part in parts):
            raise UserError("a prompt is a string, a list of messages with role and content, or a list of token ids")
        messages = [read_message(part, keep_blank=True) for part in parts]
        # Checked before escaping too, which takes seconds for megabytes of "<".
        self._check_characters(sum(len(message["content"]) for message in messages if message["role"] != "assistant"))
        text = self.target.chat.prompt_text(messages)
        self._check_characters(len(unescape(text)))
        return self.target.chat.encode(text)

    def encode_text(self, text: str) -> list[int]:
        """Text that is continued as it stands, after a start token. A special token spelled in it is that token."""
        self._check_characters(len(text))
        check_unicode(text)
        return self.target.chat.tokenizer.encode(text, verbose=False)

    def _check_characters(self, count: int) -> None:
        limit = self.target.max_positions
        if count > LONGEST_TOKEN * limit:
            raise UserError(f"the prompt has {count} characters, far past the target's context of {limit} tokens")

    def fixed_depth(self) -> int:
        """How many levels each draft has; 0 where that is chosen round by round."""
        return 0 if self.settings.mode == "auto" else self.planner.plan(self.settings).shape.depth

    def _warn_past_trained_length(self, generation: Generation) -> None:
        trained = self.head.trained_length if self.head else None
        length = len(generation.prompt_ids) + len(generation.token_ids)
        if trained and length > trained and not self._has_warned_of_length:
            self._has_warned_of_length = True
            log.warning(
                "The head was trained on at most %d tokens, so it may draft worse at this length; the output "
                "is unaffected. decode.window=%d keeps its attention within what it knows.",
                trained,
                trained,
            )


def _seeds(seed: int | abc.Sequence[int], count: int) -> list[int]:
    if isinstance(seed, int):
        return [derive_seed(seed, index) for index in range(count)]
    if len(seed) != count:
        raise UserError(f"there are {len(seed)} seeds for {count} prompts")
    return [derive_seed(own, 0) for own in seed]


def _override(decode: DecodeConfig, settings: dict[str, Any]) -> DecodeConfig:
    known = [field.name for field in fields(decode)]
    if unknown := [key for key in settings if key not in known]:
        raise UserError(f"unknown decode setting {unknown[0]!r}; the settings are {', '.join(known)}")
    if settings.get("mode", decode.mode) != decode.mode:
        decode = replace(decode, paths=None)
    return replace(decode, **settings)


def _as_list(value: Any) -> Any:
    """Token ids may come as a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(_as_list(prompts[0]), int | dict))
