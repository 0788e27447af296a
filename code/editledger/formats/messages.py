"""OpenAI-style messages, brought to the shape that Hugging Face chat templates expect."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from editledger.errors import BadInput
from editledger.formats.rows import Row, is_blank, shown

Message = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text")


def read_objects(row: Row, column: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise row.error(column, f"is {shown(value)}. Write it as a JSON list of objects.")
    return value


def read_messages(row: Row, column: str, value: object) -> tuple[Message, ...]:
    if not (messages := read_objects(row, column, value)):
        raise row.error(column, 'is empty. Add a message such as {"role": "user", "content": "Hello"}.')
    return tuple(read_message(row, f"{column}[{i}]", message) for i, message in enumerate(messages))


def read_message(row: Row, place: str, written: Message) -> Message:
    # Templates test whether a key is there, so a logged `"tool_calls": null` must go.
    message = {key: value for key, value in written.items() if value is not None and value != []}
    if not isinstance(role := message.get("role"), str) or is_blank(role):
        raise row.error(f"{place}.role", "is missing. Set it to system, user, assistant or tool.")
    message["role"] = role.strip().lower()
    message["content"] = _text(row, f"{place}.content", message.get("content", ""))
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = _text(row, f"{place}.reasoning", thought)
    if "tool_calls" in message:
        calls = read_objects(row, f"{place}.tool_calls", message["tool_calls"])
        message["tool_calls"] = [_call(row, f"{place}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    return message


def require_content(where: str, messages: Sequence[Message]) -> None:
    """A turn whose text is under another key would be put to the model as empty."""
    for index, message in enumerate(messages):
        unread = [key for key in ("value", "text", "message", "parts") if message.get(key)]
        if is_blank(message["content"]) and (unread or message["role"] == "user"):
            remedy = f"Rename its `{unread[0]}` to `content`." if unread else "Fill it in, or remove the turn."
            raise BadInput(f"{where}: `messages[{index}].content` is empty. {remedy}")


def _text(row: Row, place: str, content: object) -> str:
    if not isinstance(content, list):
        return row.as_text(place, content)
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type", "text")) not in _TEXT_PARTS:
                raise row.error(place, f"has a part of type {shown(kind)}. Keep only text parts.")
            if part.get("text", part.get("value")) is None:
                raise row.error(place, f"has a part with no `text`: {shown(part)}. Give each part its text.")
            part = part.get("text", part.get("value"))
        texts.append(row.as_text(place, part))
    return "".join(texts)


def _call(row: Row, place: str, call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(place, 'names no function. Write {"function": {"name": ..., "arguments": ...}}.')
    written = function.get("arguments")
    arguments = {} if is_blank(written) else written
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise row.error(
            place,
            f"has the arguments {shown(written)}, which are not a JSON object. "
            "Correct them, or give this row as `prompt` and `reply` text to keep a malformed call.",
        )
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function
