"""OpenAI's requests and replies. A parameter is listed here only with the values that the server honours."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from eagle.decoding import Engine, Generation

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1)]
NOT_SUPPORTED = {  # but for the value that asks for nothing, which many clients send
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


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool = False


class Request(Strict):
    """A setting that is left out or null is the server's own."""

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

        def asks(key: str, value: Any) -> bool:
            # For /v1/completions, logprobs=0 asks for those of the chosen tokens.
            return value is not None and (value != NOT_SUPPORTED.get(key) or (key == "logprobs" and value is not False))

        return {key: value for key, value in body.items() if asks(key, value)}

    def settings(self) -> dict[str, Any]:
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop"}
        limit = {"max_new_tokens": self.max_tokens} if self.max_tokens else {}
        return self.model_dump(include=names, exclude_none=True) | limit

    def given(self) -> Sequence[Any]:
        """Its prompts."""
        raise NotImplementedError

    def encode(self, prompt: Any, engine: Engine) -> list[int]:
        return engine.encode(prompt)


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> "ChatRequest":
        if any(message.get("content") is None and not message.get("tool_calls") for message in self.messages):
            raise ValueError("each message needs content")
        self.max_tokens = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        return self

    def given(self) -> Sequence[Any]:
        return [self.messages]


class CompletionRequest(Request):
    prompt: str | Annotated[list[int] | list[str] | list[list[int]], Field(min_length=1)]

    def given(self) -> Sequence[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    def encode(self, prompt: Any, engine: Engine) -> list[int]:
        return engine.encode_text(prompt) if isinstance(prompt, str) else prompt


class PageRequest(ChatRequest):
    plain: bool = False
    stream: Literal[True] = True


class Reply:
    """The parts of one answer, whole or streamed."""

    def __init__(self, chat: bool, model: str) -> None:
        self.chat = chat
        name = ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(12)
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, generations: Sequence[Generation], usage: dict[str, Any]) -> dict[str, Any]:
        choices = [self._choice(index, "message", g.text, g.finish_reason, True) for index, g in enumerate(generations)]
        kind = "chat.completion" if self.chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    def chunk(self, index: int, text: str, ending: str | None = None, first: bool = False) -> dict[str, Any]:
        return self.usage_chunk(None) | {"choices": [self._choice(index, "delta", text, ending, first)]}

    def usage_chunk(self, usage: dict[str, Any] | None) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return self._head | {"object": kind, "choices": [], "usage": usage}

    def _choice(self, index: int, key: str, text: str, ending: str | None, first: bool) -> dict[str, Any]:
        content = {key: ({"role": "assistant"} if first else {}) | {"content": text}} if self.chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": "stop" if ending == "end" else ending}


def usage(generations: Sequence[Generation], n: int) -> dict[str, Any]:
    """Each prompt counts once, however many answers it has."""
    read, written = sum(len(g.prompt_ids) for g in generations[::n]), sum(len(g.token_ids) for g in generations)
    rounds = [round_ for generation in generations for round_ in generation.rounds]
    accepted, drafted = sum(round_.accepted for round_ in rounds), sum(round_.drafted for round_ in rounds)
    details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
    totals = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return totals | {"completion_tokens_details": details}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message[:500], "type": kind, "param": param, "code": code}}
