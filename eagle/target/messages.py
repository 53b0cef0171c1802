"""A message in any of the usual spellings -> the form that chat templates read."""

import json
from contextlib import suppress
from typing import Any

from eagle.target.chat import Message

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
}


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            raise ValueError(f"content of type {content.get('type', 'object')!r} is not text")
        return text_of(content["text"])
    text = str(content).replace("\r\n", "\n")
    text.encode()  # half of a surrogate pair, which JSON allows, would crash the tokenizer
    return text


def read_message(raw: dict[str, Any]) -> Message:
    raw = {normal_key(key): value for key, value in raw.items() if value is not None}
    given = normal_key(raw.get("role", raw.get("from")))
    role = next((role for role, names in ROLES.items() if given in names), None)
    if role is None:
        raise ValueError(f"unknown role {given!r}")
    content = raw.get("content", raw.get("value"))
    calls = from_json(raw.get("tool_calls", raw.get("function_call")))
    if given == "function_call":
        content, calls = None, from_json(content)
    if role == "tool" and isinstance(content, dict | list) and '"text":' not in json.dumps(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": "" if content is None else text_of(content)}
    message |= {key: raw[key] for key in ("name", "tool_call_id") if key in raw}
    if reasoning := raw.get("reasoning_content", raw.get("reasoning", raw.get("thinking"))):
        message["reasoning_content"] = text_of(reasoning)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif role == "assistant" and is_empty(message["content"]) and not reasoning:
        message["content"] = None
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """Chat templates expect the arguments as an object; the OpenAI API sends them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError("a tool call has no function name")
    function = {"name": function["name"], "arguments": from_json(function.get("arguments")) or {}}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def normal_key(name: Any) -> str:
    return str(name).strip().lower().replace(" ", "_")


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def from_json(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
