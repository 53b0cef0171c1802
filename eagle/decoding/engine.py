"""The Python interface to decoding."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from eagle.config import DecodeConfig, TargetConfig
from eagle.decoding.batch import Batch
from eagle.decoding.drafter import Drafter
from eagle.decoding.planner import Planner
from eagle.decoding.prefixes import Prefixes
from eagle.decoding.rounds import Workspace
from eagle.decoding.sampling import derive_seed
from eagle.decoding.scheduler import Scheduler
from eagle.decoding.sequence import Generation, Row, Update
from eagle.decoding.tuned import TunedHead
from eagle.heads import Checkpoint, Head
from eagle.heads.base import head_digest
from eagle.target import Target, load_target, read_config
from eagle.target.chat import Message
from eagle.target.markers import unescape
from eagle.target.messages import read_message

log = logging.getLogger(__name__)

Prompt = str | Sequence[Message] | Sequence[int]  # a user's message, a conversation, or token ids
LONGEST_TOKEN = 128  # characters, on average, beyond which a text cannot fit and is not tokenised


class Engine:
    """A target, and optionally a head that drafts for it. The output is the target's own either way.

    Any field of `DecodeConfig` can be given as a keyword, to `from_pretrained` or to a single call.
    """

    def __init__(self, target: Target, head: Head | None = None, decode: DecodeConfig | None = None) -> None:
        target.tune()
        self.target, self.settings = target, decode or DecodeConfig()
        self._tuned = TunedHead(head, target) if head else None
        self.head = self._tuned.module if self._tuned else None
        self.head_digest = head_digest(head.state_dict()) if head else None
        self.seconds: dict[str, float] = {}  # of the latest call: prefill, draft, verify and commit
        self.rounds = 0  # of the latest call, each over the whole batch
        self._planner = Planner(target, self._tuned)
        self._idle: dict[tuple, Workspace] = {}
        self._warned = False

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
            return cls(load_target(target), decode=decode)
        saved = Checkpoint(checkpoint)
        target = saved.target_settings(target)
        saved.read(read_config(target))  # a mismatch shows before the weights are read
        loaded = load_target(target)
        return cls(loaded, saved.load(loaded), decode)

    def generate(self, prompts: Prompt | Sequence[Prompt], **settings: Any) -> Any:
        """One prompt gives a `Generation`; a list of prompts gives a list, in the same order.

        A bad prompt raises ValueError when alone. In a list it is logged and comes back with `error` set,
        and the others are decoded. Takes the keywords of `stream`.
        """
        generations = {update.index: update.generation for update in self.stream(prompts, **settings)}
        return generations[0] if _is_single(prompts) else [generations[index] for index in sorted(generations)]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        seed: int | Sequence[int] = 0,
        capture: Sequence[int] = (),
        prefixes: Prefixes | None = None,
        **settings: Any,
    ) -> Iterator[Update]:
        """Yield new tokens and text as each round finds them.

        Each prompt samples from a stream of its own, made from `seed` and its index; a list gives one seed
        per prompt instead. `capture` names taps whose features are kept in each `Generation`.
        `prefixes` keeps cache rows between calls, for conversations.
        """
        decode = _override(self.settings, settings)
        scheduler = self.scheduler(decode, capture, prefixes)
        self.seconds = scheduler.batch.clock.seconds
        single = _is_single(prompts)
        listed: Sequence[Any] = [prompts] if single else prompts
        if not isinstance(seed, int) and len(seed) != len(listed):
            raise ValueError(f"there are {len(seed)} seeds for {len(listed)} prompts")
        for index, prompt in enumerate(listed):
            try:
                row_seed = derive_seed(seed, index) if isinstance(seed, int) else derive_seed(seed[index], 0)
                scheduler.waiting.append(Row(index, self.encode(prompt), decode, row_seed, self.target))
            except ValueError as error:
                if single:
                    raise
                log.warning("Prompt %d is skipped: %s", index, error)
                yield Update(index, [], [], "", Generation([], finish_reason="error", error=str(error)))
        while scheduler.busy:
            for update in scheduler.step():
                self._check_length(update.generation, scheduler.batch)
                yield update
        self.rounds = scheduler.batch.rounds

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
        parts: list[Any] = list(prompt) if isinstance(prompt := _plain(prompt), Sequence) else [None]
        if all(isinstance(part, int) for part in parts):
            return parts
        if not all(isinstance(part, dict) and "role" in part for part in parts):
            raise ValueError("a prompt is a string, a list of messages with role and content, or a list of token ids")
        messages = [read_message(part, keep_blank=True) for part in parts]
        # Checked before escaping too, which takes seconds for megabytes of "<".
        self._check_characters(sum(len(message["content"]) for message in messages if message["role"] != "assistant"))
        text = self.target.chat.prompt_text(messages)
        self._check_characters(len(unescape(text)))
        return self.target.chat.encode(text)

    def encode_text(self, text: str) -> list[int]:
        """Text that is continued as it stands, after a start token. A special token spelled in it is that token."""
        self._check_characters(len(text))
        return self.target.chat.tokenizer.encode(text, verbose=False)

    def _check_characters(self, count: int) -> None:
        limit = self.target.max_positions
        if count > LONGEST_TOKEN * limit:
            raise ValueError(f"the prompt has {count} characters, far past the target's context of {limit} tokens")

    def scheduler(
        self, decode: DecodeConfig, capture: Sequence[int] = (), prefixes: Prefixes | None = None
    ) -> Scheduler:
        """An empty continuous batch, for callers that add prompts while others run."""
        shape = self._planner.shape(decode)
        head = self._tuned if shape.depth else None
        kind = (head is not None, decode.window)
        workspace = self._idle.pop(kind, None) or Workspace(self.target, Drafter(head, decode.window) if head else None)
        batch = Batch(workspace, shape, decode, capture, prefixes)
        if workspace.graphs:  # capturing them again would take longer than most answers
            weakref.finalize(batch, self._idle.__setitem__, kind, workspace)
        return Scheduler(batch)

    def fixed_depth(self) -> int:
        """How many levels each draft has; 0 where that is chosen round by round."""
        return 0 if self.settings.mode == "auto" else self._planner.shape(self.settings).depth

    def _check_length(self, generation: Generation, batch: Batch) -> None:
        trained = batch.drafter and not batch.settings.window and batch.drafter.head.module.trained_length
        if trained and not self._warned and len(generation.prompt_ids) + len(generation.token_ids) > trained:
            self._warned = True
            log.warning(
                "The head was trained on at most %d tokens, so it may draft worse at this length; the output "
                "is unaffected. decode.window=%d keeps its attention within what it knows.",
                *[trained] * 2,
            )


def _override(decode: DecodeConfig, settings: dict[str, Any]) -> DecodeConfig:
    known = [field.name for field in fields(decode)]
    if unknown := [key for key in settings if key not in known]:
        raise ValueError(f"unknown decode setting {unknown[0]!r}; the settings are {', '.join(known)}")
    if settings.get("mode", decode.mode) != decode.mode:
        decode = replace(decode, paths=None)
    return replace(decode, **settings)


def _plain(value: Any) -> Any:
    """Token ids may come as a tensor or an array."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(_plain(prompts[0]), int | dict))
