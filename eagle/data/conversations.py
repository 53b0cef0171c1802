"""Recognises the usual row layouts and turns each into OpenAI-style messages."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from eagle.config import SourceConfig
from eagle.data.sources import read_rows
from eagle.target.chat import Message, Tools

log = logging.getLogger(__name__)

# Our name for a column, then the names that it goes by, in order of preference.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialogue"),
    "turns": ("turns",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "input"),
    "input": ("input", "context"),
    "answer": ("answer", "output", "response", "completion", "solution", "assistant"),
    "system": ("system", "system_prompt"),
    "text": ("text", "content"),
    "tools": ("tools",),
    "category": ("category",),
}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
SHOWN_REJECTS = 5


@dataclass
class Conversation:
    """An assistant message whose content is None is an answer that the row does not give."""

    origin: str
    messages: list[Message]
    tools: Tools = None
    category: str | None = None
    plain: bool = False  # a piece of text, with no roles


@dataclass
class Rejects:
    """Rows that cannot be used, each with its place and the reason."""

    rows: list[tuple[str, str]] = field(default_factory=list)
    seen: int = 0
    quiet: bool = False

    def add(self, origin: str, reason: object) -> None:
        self.rows.append((origin, str(reason)))
        if not self.quiet and len(self.rows) <= SHOWN_REJECTS:
            log.warning("Rejected %s: %s", origin, reason)

    def check(self, most: float) -> None:
        if len(self.rows) > most * self.seen or len(self.rows) == self.seen > 0:
            first = "; ".join(f"{origin}: {reason}" for origin, reason in self.rows[:3])
            raise ValueError(
                f"{len(self.rows)} of {self.seen} rows were rejected, and data.max_rejects is {most:g}. {first}"
            )


def read_conversations(source: SourceConfig, rejects: Rejects) -> Iterator[Conversation]:
    if unknown := source.columns.keys() - COLUMNS.keys():
        raise ValueError(f"{source.section}.columns has the unknown key {min(unknown)!r}; use {', '.join(COLUMNS)}")
    rows = read_rows(source)

    def conversations() -> Iterator[Conversation]:
        for origin, row in rows:
            rejects.seen += 1
            try:
                yield recognise(origin, row, source.columns, source.turns)
            except ValueError as error:
                rejects.add(origin, error)

    return islice(conversations(), source.limit)


def recognise(origin: str, row: Any, columns: Mapping[str, str], turns: int | None = None) -> Conversation:
    if isinstance(row, ValueError):
        raise row
    row = {"prompt": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        raise ValueError("a row must be an object, a list of messages or a string")
    found = _columns(row, columns)
    system = [{"role": "system", "content": found["system"]}] if "system" in found else []
    answer = _decoded(found.get("answer"))
    answers = answer if _is_messages(answer) else [{"role": "assistant", "content": found.get("answer")}]
    plain = False
    if "messages" in found:
        messages = _decoded(found["messages"])
    elif "turns" in found or _is_messages(_decoded(found.get("prompt"))):
        given = _decoded(found.get("turns") or found["prompt"])
        given = given if isinstance(given, list) else [given]
        unanswered = ({"role": "assistant", "content": None},)
        asked = [part for turn in given for part in ({"role": "user", "content": turn}, *unanswered)]
        messages = [*given, *(answers if "answer" in found else [])] if _is_messages(given) else asked
    elif "prompt" in found:
        parts = [_text(found[key]) for key in ("prompt", "input") if key in found]
        messages = [{"role": "user", "content": "\n\n".join(parts)}, *answers]
    elif "text" in found:
        messages, plain = [{"role": "user", "content": found["text"]}], True
    else:
        names = ", ".join(map(str, row))
        raise ValueError(f"no prompt in its columns ({names}); name the column, as in data.columns.prompt=NAME")
    if not _is_messages(messages):
        raise ValueError("its messages are not a list of objects")
    tools = _decoded(found.get("tools"))
    category = str(found["category"]).strip() if "category" in found else None
    messages = _arrange([_message(message) for message in system + messages], turns)
    return Conversation(origin, messages, tools if isinstance(tools, list) else None, category, plain)


def _columns(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Our name -> the row's value. Each column serves once, and an empty one does not count."""
    if isinstance(instances := row.get("instances"), list) and instances and isinstance(instances[0], dict):
        row = instances[0] | row  # Self-Instruct keeps input and output one level down
    left = {_key(name): value for name, value in row.items()}
    if missing := [name for name in columns.values() if _key(name) not in left]:
        raise ValueError(f"it has no column {missing[0]!r}, only {', '.join(map(str, row))}")
    found = {ours: left.get(_key(theirs)) for ours, theirs in columns.items()}
    left = {name: value for name, value in left.items() if name not in map(_key, columns.values())}
    layouts = ("messages", "turns", "prompt", "text")
    for ours, names in COLUMNS.items():
        if ours not in columns and not (ours in layouts and columns.keys() & layouts):
            found[ours] = next((left.pop(name) for name in names if not _empty(left.get(name))), None)
    return {ours: value for ours, value in found.items() if not _empty(value)}


def _key(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def _empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _decoded(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "type" not in m for m in value)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            raise ValueError(f"content of type {content.get('type', 'object')!r} is not text")
        return _text(content["text"])
    text = str(content).replace("\r\n", "\n")
    text.encode()  # half of a surrogate pair, which JSON allows, would crash the tokenizer
    return text


def _message(raw: dict[str, Any]) -> Message:
    raw = {_key(key): value for key, value in raw.items() if value is not None}
    given = _key(raw.get("role", raw.get("from")))
    role = next((role for role, names in ROLES.items() if given in names), None)
    if role is None:
        raise ValueError(f"unknown role {given!r}")
    content = raw.get("content", raw.get("value"))
    calls = _decoded(raw.get("tool_calls", raw.get("function_call")))
    if given == "function_call":
        content, calls = None, _decoded(content)
    if role == "tool" and isinstance(content, dict | list) and '"text":' not in json.dumps(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": "" if content is None else _text(content)}
    message |= {key: raw[key] for key in ("name", "tool_call_id") if key in raw}
    if reasoning := raw.get("reasoning_content", raw.get("reasoning", raw.get("thinking"))):
        message["reasoning_content"] = _text(reasoning)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif role == "assistant" and _empty(message["content"]) and not reasoning:
        message["content"] = None
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """Chat templates expect the arguments as an object; the OpenAI API sends them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("a tool call has no function name")
    function = {"name": function["name"], "arguments": _decoded(function.get("arguments")) or {}}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _arrange(messages: list[Message], turns: int | None) -> list[Message]:
    """Keep the first `turns` user turns, and end on an answer, given or not."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked or not messages[asked[0]]["content"].strip():
        raise ValueError("the prompt is empty")
    if any(message["role"] != "system" for message in messages[: asked[0]]):
        raise ValueError("the conversation does not open with the user")
    messages = messages[: asked[turns]] if turns and turns < len(asked) else messages
    return messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant", "content": None}]
