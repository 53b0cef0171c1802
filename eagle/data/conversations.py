"""Recognises the usual row layouts and turns each into OpenAI-style messages."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from eagle.config import SourceConfig
from eagle.data.sources import read_rows
from eagle.target.chat import Message, Tools
from eagle.target.messages import from_json, is_empty, normal_key, read_message, text_of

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
SHOWN_REJECTS = 5


@dataclass
class Conversation:
    """An assistant message whose content is None is an answer that the row does not give."""

    origin: str
    messages: list[Message]
    tools: Tools = None
    category: str | None = None
    plain: bool = False  # a piece of text, with no roles
    written: bool = False  # the target wrote its prompt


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
    rows = read_rows(source, {*chain(*COLUMNS.values()), *map(normal_key, source.columns.values())})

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
    answer = from_json(found.get("answer"))
    answers = answer if _is_messages(answer) else [{"role": "assistant", "content": found.get("answer")}]
    plain = False
    if "messages" in found:
        messages = from_json(found["messages"])
    elif "turns" in found or _is_messages(from_json(found.get("prompt"))):
        given = from_json(found.get("turns") or found["prompt"])
        given = given if isinstance(given, list) else [given]
        unanswered = ({"role": "assistant", "content": None},)
        asked = [part for turn in given for part in ({"role": "user", "content": turn}, *unanswered)]
        messages = [*given, *(answers if "answer" in found else [])] if _is_messages(given) else asked
    elif "prompt" in found:
        parts = [text_of(found[key]) for key in ("prompt", "input") if key in found]
        messages = [{"role": "user", "content": "\n\n".join(parts)}, *answers]
    elif "text" in found:
        messages, plain = [{"role": "user", "content": found["text"]}], True
    else:
        names = ", ".join(map(str, row))
        raise ValueError(f"its prompt is empty, or in a column ({names}) that data.columns.prompt=NAME must name")
    if not _is_messages(messages):
        raise ValueError("its messages are not a list of objects")
    tools = from_json(found.get("tools"))
    category = str(found["category"]).strip() if "category" in found else None
    messages = _arrange([read_message(message) for message in system + messages], turns)
    return Conversation(origin, messages, tools if isinstance(tools, list) else None, category, plain)


def _columns(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Our name -> the row's value. Each column serves once, and an empty one does not count."""
    if isinstance(instances := row.get("instances"), list) and instances and isinstance(instances[0], dict):
        row = instances[0] | row  # Self-Instruct keeps input and output one level down
    left = {normal_key(name): value for name, value in row.items()}
    if missing := [name for name in columns.values() if normal_key(name) not in left]:
        raise ValueError(f"it has no column {missing[0]!r}, only {', '.join(map(str, row))}")
    found = {ours: left.get(normal_key(theirs)) for ours, theirs in columns.items()}
    left = {name: value for name, value in left.items() if name not in map(normal_key, columns.values())}
    layouts = ("messages", "turns", "prompt", "text")
    for ours, names in COLUMNS.items():
        if ours not in columns and not (ours in layouts and columns.keys() & layouts):
            found[ours] = next((left.pop(name) for name in names if not is_empty(left.get(name))), None)
    return {ours: value for ours, value in found.items() if not is_empty(value)}


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) and "type" not in m for m in value)


def _arrange(messages: list[Message], turns: int | None) -> list[Message]:
    """Keep the first `turns` user turns, and end on an answer, given or not."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked or not messages[asked[0]]["content"].strip():
        raise ValueError("the prompt is empty")
    if any(message["role"] != "system" for message in messages[: asked[0]]):
        raise ValueError("the conversation does not open with the user")
    messages = messages[: asked[turns]] if turns and turns < len(asked) else messages
    return messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant", "content": None}]
