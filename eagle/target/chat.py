"""Conversations to token ids, through the tokenizer's own chat template."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
_MARK = "\ue000text\ue000"  # private-use characters, to find where a template puts a message


class Chat:
    """Without a template, as with base models, messages are plain text with a newline after each."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, end_tokens: frozenset[int], template_args: dict[str, Any]
    ) -> None:
        self.tokenizer, self.end_tokens, self.template_args = tokenizer, end_tokens, template_args
        self.templated = bool(tokenizer.chat_template)

    def render(self, messages: Sequence[Message], tools: Tools = None, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, up to where the next answer starts."""
        messages = [self._expressible(message) for message in messages]
        if not self.templated:
            return "\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.template_args
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from error

    def encode(self, text: str, start: bool = True) -> list[int]:
        """A template writes its own start token; plain text gets the tokenizer's."""
        return self.tokenizer.encode(text, add_special_tokens=start and not self.templated, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """Text for users: no end token, but every other marker, such as those of tool calls."""
        kept = [token for token in tokens if token not in self.end_tokens]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """What the target is given when it is asked for the next answer, in training and in serving."""
        return self.encode(self.render(messages, tools, prompt=True))

    def user_turn_start(self) -> list[int]:
        """The template up to where a user's first message begins: what the target writes next is a prompt."""
        if not self.templated:
            start = self.tokenizer.bos_token_id
            return [min(self.end_tokens, default=0) if start is None else start]
        return self.encode(self.render([{"role": "user", "content": _MARK}]).partition(_MARK)[0])

    def answer_ids(self, history: Sequence[Message], answer: Message, tools: Tools = None) -> list[int]:
        """The tokens that the target would have had to write after `prompt_ids(history)`, end token included."""
        prompt, text = self.render(history, tools, prompt=True), self.render([*history, answer], tools)
        if not text.startswith(prompt):
            # The generation prompt says more than a finished turn shows, such as an opening <think>.
            marked = self.render([*history, {"role": "assistant", "content": _MARK}], tools)
            header, _, closing = marked.partition(_MARK)
            written = (
                text.removeprefix(header)
                if answer.get("tool_calls")
                else self._expressible(answer)["content"] + closing
            )
            text = prompt + written.removeprefix(prompt.removeprefix(header))
        before, whole = self.encode(prompt), self.encode(text)
        joined = whole[: len(before)] == before  # if not, a token spans the boundary
        tokens = whole[len(before) :] if joined else self.encode(text[len(prompt) :], start=False)
        ends = [index for index, token in enumerate(tokens) if token in self.end_tokens]
        return tokens[: ends[-1] + 1] if ends else tokens

    def _expressible(self, message: Message) -> Message:
        """A template drops fields that it does not know, so reasoning and calls then move into the content."""
        template, content = str(self.tokenizer.chat_template), message["content"] or ""
        if (reasoning := message.get("reasoning_content")) and "reasoning_content" not in template:
            if re.search(r"""\.thinking|["']thinking["']""", template):
                message = message | {"thinking": reasoning}
            else:
                content = f"<think>{reasoning}</think>{content}"
        if "tool_calls" not in template:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ())
            content += "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        return message | {"content": content}
