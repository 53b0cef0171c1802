"""A tokenizer's chat template, and what rendering small conversations shows about it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from eagle.errors import UserError
from eagle.target.markers import placeholder, unescape
from eagle.target.messages import Message, Tools

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# A template is a program, and odd input makes it fail in any of these ways.
TEMPLATE_ERRORS = (TemplateError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError)

_REASONING, _CONTENT, _FUNCTION = placeholder(), placeholder(), placeholder()
_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": _CONTENT}
_CALL_ID = "call00001"  # Mistral's template takes only ids of nine characters
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": _FUNCTION, "arguments": {"x": 1}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "2", "name": "f", "tool_call_id": _CALL_ID}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "Doubles.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class CallForm:
    """How a template wants a message that calls tools."""

    empty_content: str | None = ""
    arguments_as_text: bool = False

    def apply(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            function = dict(call["function"])
            if self.arguments_as_text and not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append(call | {"function": function})
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


@dataclass(frozen=True)
class ReasoningForm:
    """The text that a template puts around an answer's reasoning."""

    opening: str
    closing: str  # between the reasoning and the content
    closing_marker: str  # the first added token of `closing`, or all of it
    content_opening: str  # before the content of an answer that has no reasoning
    ending: str  # after the content

    def opens(self, text: str) -> bool:
        """Whether `text` starts as the target's own answers do."""
        return any(mark.strip() and text.startswith(mark) for mark in (self.opening, self.content_opening))

    def split(self, message: Message) -> Message:
        """An answer as the target wrote it -> one with its reasoning and content in their own fields."""
        text = message["content"] or ""
        separators = [mark for mark in (self.closing, self.content_opening) if mark.strip() and mark in text]
        if separators:
            before, _, content = text.rpartition(separators[0])
        elif self.opening.strip() and (self.opening in text or self.opening.startswith(text)):
            before, content = text, ""  # it was cut short while it reasoned
        else:
            return message
        reasoning = before.partition(self.opening)[2] if self.opening else before
        reasoning = reasoning.partition(self.closing_marker)[0]
        if not reasoning:
            return message | {"content": content}
        return message | {"content": content, "reasoning_content": reasoning}


class Template:
    """Without a template, as with base models, messages are plain text joined by newlines."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments
        self.exists = bool(tokenizer.chat_template)

    def render(self, messages: Sequence[Message], tools: Tools = None, prompt: bool = False) -> str:
        """The conversation as text; with `prompt`, up to where the next answer starts."""
        try:
            return self._apply([self._adapt(message) for message in messages], tools, prompt)
        except ValueError:
            # gpt-oss's template refuses an answer as the model writes it, and wants its parts in separate fields.
            form = self.reasoning_form
            if form is None:
                raise
            split = [form.split(message) if message["role"] == "assistant" else message for message in messages]
            if split == list(messages):
                raise
        return self._apply([self._adapt(message) for message in split], tools, prompt)

    @cached_property
    def reasoning_field(self) -> str | None:
        """The key of a message from which the template reads reasoning, if it reads any."""
        for field in REASONING_FIELDS:
            if _REASONING in self._probe([_QUESTION, _ANSWER | {field: _REASONING}]):
                return field
        return None

    @cached_property
    def call_form(self) -> CallForm | None:
        """None for a template that ignores tool calls."""
        forms = [CallForm(content, as_text) for as_text in (False, True) for content in ("", None)]
        texts = [self._probe([_QUESTION, form.apply(_CALLING)], _TOOLS) for form in forms]
        for form, text in zip(forms, texts, strict=True):
            if _FUNCTION in text:
                return form
        refuses_calls = not any(texts)
        return CallForm() if refuses_calls else None  # so that a row is rejected with the template's own reason

    def turn_markers(self) -> set[str]:
        """The added tokens that the template writes to open or close a turn, whether or not they are special."""
        turns = [_QUESTION, _ANSWER, _QUESTION]
        markers = self._added_tokens(self._probe([_SYSTEM, *turns]) or self._probe(turns))
        if self.call_form is not None:
            calling = [_QUESTION, self.call_form.apply(_CALLING)]
            with_result = self._added_tokens(self._probe([*calling, _RESULT, _ANSWER, _QUESTION], _TOOLS))
            markers |= with_result - self._added_tokens(self._probe(calling, _TOOLS))
        return markers - {THINK_OPEN, THINK_CLOSE}  # some templates give every answer an empty reasoning block

    @cached_property
    def reasoning_form(self) -> ReasoningForm | None:
        """None unless the template shows reasoning after its generation prompt."""
        if self.reasoning_field is None:
            return None
        prompt = self._probe([_QUESTION], prompt=True)
        reasoned = self._probe([_QUESTION, _ANSWER | {self.reasoning_field: _REASONING}])
        direct = self._probe([_QUESTION, _ANSWER])
        opening, _, rest = reasoned.removeprefix(prompt).partition(_REASONING)
        closing, _, ending = rest.partition(_CONTENT)
        if not reasoned.startswith(prompt) or not closing:
            return None
        markers = [token for token in self._added_tokens(closing) if token.strip()]
        closing_marker = min(markers, key=closing.find, default=closing)
        content_opening = direct.removeprefix(prompt).partition(_CONTENT)[0] if direct.startswith(prompt) else ""
        return ReasoningForm(opening, closing, closing_marker, content_opening, ending)

    def _adapt(self, message: Message) -> Message:
        """The message with its reasoning and tool calls where this template looks for them."""
        message = message | {"content": message["content"] or ""}
        if message.get("reasoning_content") and self.reasoning_field:
            message[self.reasoning_field] = message["reasoning_content"]
        if not message.get("tool_calls"):
            return message
        if self.call_form is not None:
            return self.call_form.apply(message)
        # The template would drop the calls, and leave their results with nothing to answer.
        for call in message.pop("tool_calls"):
            message["content"] += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
        return message

    def _apply(self, messages: Sequence[Message], tools: Tools, prompt: bool) -> str:
        if not self.exists:
            return "\n".join(message["content"] or "" for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.arguments
            )
        except TEMPLATE_ERRORS as error:
            raise UserError(f"the chat template refuses it: {unescape(str(error))}") from error

    def _probe(self, messages: Sequence[Message], tools: Tools = None, prompt: bool = False) -> str:
        """What the template makes of these very messages; nothing if it refuses them."""
        try:
            return self._apply(messages, tools, prompt)
        except ValueError:
            return ""

    def _added_tokens(self, text: str) -> set[str]:
        added = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return {added[token_id].content for token_id in ids if token_id in added}
