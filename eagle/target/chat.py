"""Conversations to token ids, through the tokenizer's own chat template."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from eagle.target.markers import Markers, placeholder
from eagle.target.messages import Message, Tools, check_depth, check_unicode
from eagle.target.template import Template


class Chat:
    """A target's tokenizer and chat template. Training and serving both get their prompts from it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, end_tokens: frozenset[int], template_args: dict[str, Any]
    ) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = end_tokens
        self.template_args = template_args
        self.template = Template(tokenizer, template_args)
        self.templated = self.template.exists

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer, self.template.turn_markers())

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """What the target is given when it is asked for the next answer."""
        return self.encode(self.prompt_text(messages, tools))

    def prompt_text(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """The prompt for `encode`. Where users or tools spell a marker, it is escaped."""
        check_depth([*messages, tools])
        escaped = [self.markers.escape_message(message) for message in messages]
        return self.template.render(escaped, self.markers.escape(tools), prompt=True)

    def encode(self, text: str, start: bool = True) -> list[int]:
        """Text in which a spelled marker is that marker. Without a template, it gets the tokenizer's start token."""
        check_unicode(text)
        return self.markers.encode(text, add_special_tokens=start and not self.templated)

    def encode_plain(self, text: str, start: bool = True) -> list[int]:
        """A user's text with no template around it, in which a spelled marker stays text."""
        return self.markers.encode(self.markers.escape(text), add_special_tokens=start)

    def decode(self, tokens: Sequence[int]) -> str:
        """Text for users: no end token, but every other marker, such as those of tool calls."""
        kept = [token for token in tokens if token not in self.end_tokens]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def user_turn_start(self) -> list[int]:
        """The template up to where a user's first message begins: what the target writes next is a prompt."""
        if not self.templated:
            start = self.tokenizer.bos_token_id
            return [min(self.end_tokens, default=0) if start is None else start]
        mark = placeholder()
        text = self.template.render([{"role": "user", "content": mark}])
        return self.encode(text.partition(mark)[0])
