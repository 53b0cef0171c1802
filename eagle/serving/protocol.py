"""This module defines the requests and replies of OpenAI's API.

A parameter is listed here only with the values that the server honours.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from eagle.decoding import Generation
from eagle.engine import Engine
from eagle.errors import UserError

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1)]
# Each of these parameters is refused, except with the value here, which asks for nothing and which many clients send.
NOT_SUPPORTED = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "best_of": 1,
    "store": False,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}


def _asks_for_nothing(key: str, value: Any) -> bool:
    if value is None:
        return True
    if key == "logprobs":
        return value is False  # for /v1/completions, logprobs=0 asks for those of the chosen tokens
    return key in NOT_SUPPORTED and value == NOT_SUPPORTED[key]


class Strict(BaseModel):
    """A strict model refuses unknown fields, values of another type, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    """These options say whether a streamed reply ends with a chunk of token counts."""

    include_usage: bool = False


class Request(Strict):
    """A request holds the fields that all routes share. A setting that is left out or null takes the server's value."""

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # names the caller, and asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if not _asks_for_nothing(key, value)}

    def settings(self) -> dict[str, Any]:
        """Return the decode settings that this request overrides, under the engine's names."""
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop"}
        settings = self.model_dump(include=names, exclude_none=True)
        if self.max_tokens:
            settings["max_new_tokens"] = self.max_tokens
        return settings

    def given(self) -> Sequence[Any]:
        """Return the request's prompts, each as `encode` takes it."""
        raise NotImplementedError

    def encode(self, prompt: Any, engine: Engine) -> list[int]:
        """Return the token ids of one prompt, with the chat template applied."""
        return engine.encode(prompt)


class ChatRequest(Request):
    """A chat request is the body of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> "ChatRequest":
        for message in self.messages:
            if message.get("content") is None and not message.get("tool_calls"):
                raise UserError("each message needs content")
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None]
        self.max_tokens = min(limits, default=None)
        return self

    def given(self) -> Sequence[Any]:
        """Return the conversation, which is the only prompt."""
        return [self.messages]


class CompletionRequest(Request):
    """A completion request is the body of /v1/completions. It has one prompt or several, as text or as token ids."""

    prompt: str | Annotated[list[int] | list[str] | list[list[int]], Field(min_length=1)]

    def given(self) -> Sequence[Any]:
        """Return the prompts as a list, even if there is only one."""
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt

    def encode(self, prompt: Any, engine: Engine) -> list[int]:
        """Return the token ids of one prompt, without a chat template."""
        if isinstance(prompt, str):
            return engine.encode_text(prompt)
        return prompt


class PageRequest(ChatRequest):
    """A page request comes from the server's own web page. It always streams, and `plain` turns drafting off."""

    plain: bool = False
    stream: Literal[True] = True


class Reply:
    """A reply builds the JSON bodies that answer one request, whole or streamed. They all share one id."""

    def __init__(self, chat: bool, model: str) -> None:
        self.chat = chat
        prefix = "chatcmpl-" if chat else "cmpl-"
        self._shared_fields = {"id": prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}

    def whole(self, generations: Sequence[Generation], usage: dict[str, Any]) -> dict[str, Any]:
        """Return the body of a reply that is not streamed, with a choice for each generation."""
        choices = [
            self._choice(index, "message", generation.text, generation.finish_reason, with_role=True)
            for index, generation in enumerate(generations)
        ]
        kind = "chat.completion" if self.chat else "text_completion"
        return self._shared_fields | {"object": kind, "choices": choices, "usage": usage}

    def chunk(self, index: int, text: str, ending: str | None = None, first: bool = False) -> dict[str, Any]:
        """Return a chunk that adds `text` to choice `index`. Its last chunk has the finish reason as `ending`."""
        choice = self._choice(index, "delta", text, ending, with_role=first)
        return self._stream_body([choice], usage=None)

    def usage_chunk(self, usage: dict[str, Any] | None) -> dict[str, Any]:
        """Return the chunk that ends a stream with its token counts."""
        return self._stream_body([], usage)

    def _stream_body(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return self._shared_fields | {"object": kind, "choices": choices, "usage": usage}

    def _choice(self, index: int, message_key: str, text: str, ending: str | None, with_role: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index}
        if not self.chat:
            choice["text"] = text
        elif with_role:
            choice[message_key] = {"role": "assistant", "content": text}
        else:
            choice[message_key] = {"content": text}
        choice["logprobs"] = None
        choice["finish_reason"] = "stop" if ending == "end" else ending
        return choice


def usage(generations: Sequence[Generation], n: int) -> dict[str, Any]:
    """Return a reply's token counts. Each prompt has `n` generations in succession, and counts only once."""
    prompt_tokens = sum(len(generation.prompt_ids) for generation in generations[::n])
    completion_tokens = sum(len(generation.token_ids) for generation in generations)
    rounds = [round_ for generation in generations for round_ in generation.rounds]
    accepted = sum(round_.accepted for round_ in rounds)
    drafted = sum(round_.drafted for round_ in rounds)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


class ApiError(Exception):
    """This error reaches the client as an HTTP status and a body in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        if status >= 500:
            kind = "server_error"
        elif status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        self.body = {"error": {"message": message[:500], "type": kind, "param": param, "code": code}}
