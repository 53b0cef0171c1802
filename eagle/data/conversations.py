"""Turns the rows of a source into OpenAI-style messages."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from eagle.config import SourceConfig
from eagle.data.columns import COLUMNS, MAIN, is_nan, known_names
from eagle.data.records import SAMPLE_ROWS, Record, read_records
from eagle.data.sources import Part, open_source
from eagle.errors import UserError
from eagle.target.chat import Message, Tools
from eagle.target.messages import from_json, normal_key, read_message, text_of

log = logging.getLogger(__name__)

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
            raise UserError(
                f"{len(self.rows)} of {self.seen} rows were rejected, and data.max_rejects is {most:g}. {first}"
            )


def read_conversations(source: SourceConfig, rejects: Rejects) -> Iterator[Conversation]:
    """Checks at once that the source exists; the conversations come lazily."""
    parts = _open(source)

    def conversations() -> Iterator[Conversation]:
        for part in parts:
            for record in read_records(part, source.columns, source.section):
                rejects.seen += 1
                try:
                    yield _conversation(record, source.turns, source.section)
                except ValueError as error:
                    rejects.add(record.origin, error)

    return islice(conversations(), source.limit)


def check_source(source: SourceConfig) -> None:
    """Raises if the source is missing or has no usable row, or if the start of a file is ambiguous or damaged."""
    usable = False
    for record in _first_records(source):
        if not usable:
            with suppress(ValueError):
                _conversation(record, source.turns, source.section)
                usable = True

    rejects = Rejects(quiet=True)
    if not usable and next(read_conversations(source, rejects), None) is None:
        reason = ": " + ": ".join(rejects.rows[0]) if rejects.rows else ""
        raise UserError(f"{source.path} has no usable rows{reason}")


def describe_columns(source: SourceConfig) -> str:
    """Which columns are read as what, in one line."""
    readings = dict.fromkeys(record.reading for record in _first_records(source) if not record.error)
    return ". In other rows: ".join(readings)


def recognise(origin: str, row: Any, columns: Mapping[str, str], turns: int | None = None) -> Conversation:
    """The conversation in a single row."""
    (record,) = read_records(Part(origin, iter([(origin, row)])), columns, "data")
    return _conversation(record, turns, "data")


def _open(source: SourceConfig) -> list[Part]:
    key = f"{source.section}.columns"
    if unknown := source.columns.keys() - COLUMNS.keys():
        raise UserError(f"{key} has the unknown key {min(unknown)!r}; use {', '.join(COLUMNS)}")
    main = [ours for ours in MAIN if ours in source.columns]
    if len(main) > 1:
        raise UserError(f"{key} has both {main[0]} and {main[1]}, and a row is read by just one; leave the other out")
    return open_source(source, known_names(source.columns))


def _first_records(source: SourceConfig) -> Iterator[Record]:
    """The start of each file, short of the files that `limit` keeps from being read."""
    readable = 0
    for part in _open(source):
        start = Part(part.name, islice(part.rows, SAMPLE_ROWS))
        for record in read_records(start, source.columns, source.section):
            if not record.error:
                readable += 1
            yield record
        if source.limit and readable >= source.limit:
            return


def _conversation(record: Record, turns: int | None, section: str) -> Conversation:
    if record.error:
        raise UserError(record.error)
    values = record.values
    messages = [_read_message(message) for message in _raw_messages(values, section)]
    if "system" in values:
        system = {"role": "system", "content": _text(values["system"], "system prompt")}
        if system != messages[0]:  # some data sets give it in both places
            messages.insert(0, system)

    tools = from_json(values.get("tools"))
    if isinstance(tools, dict):
        tools = [tools]
    return Conversation(
        record.origin,
        _arrange(messages, turns),
        tools=tools if isinstance(tools, list) else None,
        category=str(values["category"]).strip() if "category" in values else None,
        plain="text" in values,
    )


def _raw_messages(values: dict[str, Any], section: str) -> list[dict[str, Any]]:
    if "text" in values:
        return [{"role": "user", "content": _text(values["text"], "text")}]

    given = from_json(next(values[ours] for ours in MAIN if ours in values))
    if _is_messages(given):
        answered = _read_message(given[-1])["role"] == "assistant"
        if "answer" not in values or (answered and "prompt" not in values):
            return given
        return [*given, *_answer(values["answer"])]
    if "messages" in values:
        raise UserError("its messages are not a list of objects with a role")
    if "turns" in values:
        return _turns(given, values.get("answer"))

    prompt = values["prompt"]
    if isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str):
        raise UserError(f"its prompt is a list; if those are turns, name the column with {section}.columns.turns=NAME")
    content = _text(prompt, "prompt")
    if "input" in values:
        content += "\n\n" + _text(values["input"], "input")
    return [{"role": "user", "content": content}, *_answer(values.get("answer"))]


def _turns(prompts: Any, answers: Any) -> list[dict[str, Any]]:
    """Each user turn, followed by its answer or by a slot for one."""
    if isinstance(prompts, int | float):
        raise UserError("its turns are a number, not a list of texts")
    if not isinstance(prompts, list):
        prompts = [prompts]
    if answers is None:
        answers = [None] * len(prompts)
    elif isinstance(from_json(answers), list):
        answers = from_json(answers)
    else:
        answers = [answers]
    if not prompts or len(answers) != len(prompts):
        raise UserError(f"it has {len(prompts)} turns and {len(answers)} answers")

    messages = []
    for prompt, answer in zip(prompts, answers, strict=True):
        messages.append({"role": "user", "content": _text(prompt, "turn")})
        messages += _answer(answer)
    return messages


def _answer(value: Any) -> list[dict[str, Any]]:
    if value is None or is_nan(value):
        return [{"role": "assistant", "content": None}]
    if _is_messages(messages := from_json(value)):
        return messages
    return [{"role": "assistant", "content": _text(value, "answer")}]


def _text(value: Any, what: str) -> str:
    """A cell that must be one text. A list of several could be turns, choices or lines, so it is not joined."""
    if value is None or is_nan(value):
        raise UserError(f"its {what} is empty")
    if isinstance(value, list):
        if all(isinstance(part, dict) and "type" in part for part in value):
            return text_of(value)
        if len(value) > 1:
            raise UserError(f"its {what} is a list of {len(value)} items, not one text")
        return _text(value[0], what)
    if isinstance(value, bytes) or (isinstance(value, dict) and "text" not in value):
        raise UserError(f"its {what} is {'bytes' if isinstance(value, bytes) else 'an object'}, not text")
    return text_of(value)


def _is_messages(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any(normal_key(key) in ("role", "from") for item in value for key in item)


def _read_message(raw: dict[str, Any]) -> Message:
    return read_message({key: value for key, value in raw.items() if not is_nan(value)})


def _arrange(messages: list[Message], turns: int | None) -> list[Message]:
    """Keep the first `turns` user turns, and end on an answer, given or not."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked or not messages[asked[0]]["content"].strip():
        raise UserError("the prompt is empty")
    if any(message["role"] != "system" for message in messages[: asked[0]]):
        raise UserError("the conversation does not open with the user")
    if turns and turns < len(asked):
        messages = messages[: asked[turns]]
    if messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    return messages
