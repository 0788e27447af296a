"""Alpaca, ShareGPT and coding agents' trajectories, brought to OpenAI-style `messages`."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from editledger.formats.messages import Message, read_objects
from editledger.formats.rows import Row, shown

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_ROLES = ("system", "user", "assistant", "tool")


def whole_trajectory(rows: Iterator[Row]) -> Iterator[Row]:
    """mini-swe-agent may save a bare list of messages, whose rows are then one conversation."""
    first = next(rows)
    if not (first.typed and "role" in first.cells and "content" in first.cells):
        return chain([first], rows)
    messages = [row.others([]) for row in chain([first], rows)]
    return iter([Row(first.path, first.line, {"messages": messages}, typed=True)])


def as_messages(row: Row) -> Row:
    """The row with `messages`, if it holds a conversation under other names."""
    if row.first("prompt_ids", "token_ids", "request"):
        return row
    if row.first("messages"):
        messages = read_objects(row, "messages", row.parsed("messages"))
        # mini-swe-agent ends with a note of its own, which no model saw.
        return row.with_cells({"messages": [message for message in messages if message.get("role") != "exit"]})
    if row.first("reply", "completion", "text"):
        return row
    if row.first("conversations"):
        return row.with_cells(_sharegpt(row))
    if row.first("instruction"):
        return row.with_cells({"messages": _alpaca(row)})
    if row.first("history"):
        history = read_objects(row, "history", row.parsed("history"))
        return row.with_cells({"messages": [_swe_agent(message) for message in history]})
    return row


def _system(row: Row) -> list[Message]:
    return [{"role": "system", "content": row.text("system")}] if row.first("system") else []


def _alpaca(row: Row) -> list[Message]:
    history = row.parsed("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error("history", f"is {shown(history)}. Write a list of [instruction, output] pairs.")
    request = "\n".join(filter(None, [row.text("instruction"), row.text("input")]))
    messages = _system(row)
    for asked, answered in [*history, (request, row.required(row.first("output", "response") or "output"))]:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return messages


def _sharegpt(row: Row) -> dict[str, Any]:
    messages = _system(row)
    for index, turn in enumerate(read_objects(row, "conversations", row.parsed("conversations"))):
        place = f"conversations[{index}]"
        speaker = str(turn.get("from", turn.get("role"))).lower()
        text = turn.get("value", turn.get("content"))
        role = _SHAREGPT_ROLES.get(speaker, speaker)
        if speaker == "function_call":
            messages.append({"role": "assistant", "tool_calls": _calls(row, place, text)})
        elif role in _ROLES:
            messages.append(turn | {"role": role, "content": text, "from": None, "value": None})
        else:
            raise row.error(f"{place}.from", f"is {speaker!r}. Write human, gpt, system, function_call or observation.")
    tools = read_objects(row, "tools", row.parsed("tools") or [])
    return {"messages": messages, "tools": [_function(tool) for tool in tools]}


def _calls(row: Row, place: str, text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        raise row.error(place, f'is {shown(text)}. Write the call as {{"name": ..., "arguments": ...}}.') from None
    return [_function(call) for call in read_objects(row, place, calls if isinstance(calls, list) else [calls])]


def _function(written: dict[str, Any]) -> dict[str, Any]:
    """Templates expect OpenAI's wrapper around a tool and around a call."""
    return written if "function" in written else {"type": "function", "function": written}


def _swe_agent(message: Message) -> Message:
    match message.get("tool_call_ids"):
        case [call, *_]:
            return message | {"tool_call_id": call}
    return message
