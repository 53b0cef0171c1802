"""A message in any of the usual spellings -> the form that chat templates read."""

import json
from contextlib import suppress
from typing import Any

from eagle.errors import UserError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "gpt4",
        "gpt-4",
        "bing",
        "bard",
        "bot",
        "model",
        "ai",
        "function_call",
    ),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}
MAX_DEPTH = 100  # templates and `json` recurse, and this is far inside Python's limit
TOO_DEEP = f"it has lists or objects nested more than {MAX_DEPTH} deep"


def check_depth(value: Any) -> None:
    """Raise UserError if lists and objects are nested more than `MAX_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise UserError(TOO_DEEP)


def text_of(content: Any) -> str:
    """A message's content as one string. Text parts are joined with a newline, as vLLM joins them."""
    check_depth(content)
    text = _join_parts(content)
    check_unicode(text)
    return text


def check_unicode(text: str) -> None:
    """Half of a surrogate pair, which JSON allows, would crash the tokenizer."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text is not valid Unicode: {error}") from error


def _join_parts(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_join_parts(part) for part in content)
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            raise UserError(f"content of type {content.get('type', 'object')!r} is not text")
        return content["text"]
    return str(content)


def read_message(raw: dict[str, Any], keep_blank: bool = False) -> Message:
    """In a data row, a blank answer is a missing one, and its content is None. `keep_blank` leaves it as it is."""
    check_depth(raw)
    raw = {normal_key(key): value for key, value in raw.items() if value is not None}
    given_role = normal_key(raw.get("role", raw.get("from")))
    role = next((role for role, names in ROLES.items() if given_role in names), None)
    if role is None:
        raise UserError(f"unknown role {given_role!r}")

    content = raw.get("content", raw.get("value"))
    calls = from_json(raw.get("tool_calls", raw.get("function_call")))
    if given_role == "function_call":
        calls = from_json(content)
        content = None
    if role == "tool" and isinstance(content, dict | list) and '"text":' not in json.dumps(content):
        content = json.dumps(content, ensure_ascii=False)
    reasoning = raw.get("reasoning_content", raw.get("reasoning", raw.get("thinking")))

    message: Message = {"role": role, "content": "" if content is None else text_of(content)}
    message |= {key: raw[key] for key in ("name", "tool_call_id") if key in raw}
    if reasoning:
        message["reasoning_content"] = text_of(reasoning)
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call) for call in calls]
    elif role == "assistant" and is_empty(message["content"]) and not reasoning and not keep_blank:
        message["content"] = None
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    check_depth(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError("a tool call has no function name")
    arguments = _arguments(function.get("arguments"))
    found = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        found["id"] = call["id"]
    return found


def _arguments(given: Any) -> Any:
    """Chat templates expect the arguments as an object; the OpenAI API sends them as JSON text."""
    try:
        arguments = json.loads(given) if _looks_like_json(given) else given
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except ValueError:
        return given  # models do write arguments that are not valid JSON
    check_depth(arguments)
    return arguments or {}


def normal_key(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def from_json(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    if _looks_like_json(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _looks_like_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))
