"""Recorded replies, on which edits are fitted and pre-tested."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from editledger.formats.content import fingerprint
from editledger.formats.conversations import as_messages, whole_trajectory
from editledger.formats.messages import Message, read_message, read_messages, read_objects, require_content
from editledger.formats.rows import Row, shown
from editledger.formats.tables import read_rows
from editledger.formats.tasks import Task

_TASK = ("task", "task_id", "instance_id", "id")
_REPLY = ("reply", "completion")
_REPLY_IDS = ("reply_ids", "completion_ids")
_COLUMNS = ("task", "prompt", *_REPLY, "text", "messages", "prompt_ids", *_REPLY_IDS, "token_ids", *_TASK[1:])
_OTHERS = ("instruction", "output", "conversations")


@dataclass(frozen=True)
class Transcript:
    """Either a prompt and its reply, both as text or both as token ids, or messages."""

    task: str = ""
    stratum: str | None = None
    prompt: str | tuple[int, ...] | None = None
    reply: str | tuple[int, ...] | None = None
    messages: tuple[Message, ...] | None = None
    tools: tuple[dict[str, Any], ...] | None = None
    last_only: bool = False  # earlier assistant turns are context: a request log has their own rows
    where: str = ""
    template: dict[str, Any] | None = None  # the chat template's options in a logged request


def read_transcripts(path: Path) -> list[Transcript]:
    transcripts = []
    for row in whole_trajectory(read_rows(path, (*_COLUMNS, *_OTHERS))):
        transcript = _exchange(as_messages(row))
        require_content(row.where, transcript.messages or ())
        task = row.label(*_TASK)
        if task is None and (column := next((name for name in _TASK if name in row.cells), None)):
            raise row.missing(column, "Name the task of each transcript, so that held-out tasks stay apart.")
        where = f"{path.name}, {row.place}"
        transcripts.append(
            replace(transcript, task=task or _asked(transcript), stratum=row.label("stratum"), where=where)
        )
    return transcripts


def _asked(transcript: Transcript) -> str:
    """Without ids, transcripts that open with the same request are of one task, named as a task file would name it."""
    for message in transcript.messages or ():
        if message["role"] == "user" and not message.get("is_demo"):
            return Task(prompt=message["content"]).content
    opening = transcript.prompt or transcript.reply or transcript.messages
    return Task(prompt=opening).content if isinstance(opening, str) else fingerprint(opening)


def _exchange(row: Row) -> Transcript:
    """A row in several forms is read in the most exact one."""
    if column := row.either(*_REPLY_IDS):
        if not row.first("prompt_ids"):
            raise row.missing("prompt_ids", "Add it, or give the whole sequence as `token_ids`.")
        return Transcript(prompt=_ids(row, "prompt_ids", least=0), reply=_ids(row, column))
    if row.first("token_ids"):
        if context := row.first("prompt_ids", "prompt", "messages"):
            raise row.error("token_ids", f"may or may not include `{context}`. Use prompt_ids and reply_ids.")
        return Transcript(prompt=(), reply=_ids(row, "token_ids"))
    if row.first("request"):
        return _request(row)
    if row.first("messages"):
        return _conversation(row)
    if column := row.either(*_REPLY):
        if "prompt" not in row.cells:
            raise row.missing("prompt", "Add it, or give a reply that has no prompt as `text`.")
        return Transcript(prompt=row.text("prompt") or "", reply=row.required(column))
    if row.first("text") and not row.first("prompt"):
        return Transcript(prompt="", reply=row.required("text"))
    raise row.missing("reply", "Give `prompt` and `reply`, `text`, token ids, `messages`, or `request` and `response`.")


def _ids(row: Row, column: str, least: int = 1) -> tuple[int, ...]:
    ids = row.parsed(column)
    if not isinstance(ids, list) or len(ids) < least or not all(map(_is_token, ids)):
        raise row.error(column, f"is {shown(ids)}. Write a list of token ids, such as [464, 3290].")
    return tuple(map(int, ids))


def _is_token(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value % 1 == 0


def _conversation(row: Row) -> Transcript:
    messages = read_messages(row, "messages", row.parsed("messages"))
    tools = _tools(row, "tools", row.parsed("tools"))
    if (column := row.either(*_REPLY)) and messages[-1]["role"] != "assistant":
        messages += ({"role": "assistant", "content": row.required(column)},)
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error("messages", "has no assistant turn. Add the model's reply, or remove the row.")
    options = _options(row, "chat_template_kwargs", row.parsed("chat_template_kwargs"))
    return Transcript(messages=messages, tools=tools, template=options)


def _request(row: Row) -> Transcript:
    match row.parsed("request"), row.parsed("response"):
        case {"messages": sent} as request, {"choices": [{"message": dict(answer)}, *_]}:
            reply = read_message(row, "response.choices[0].message", answer | {"role": "assistant"})
            extra = request.get("extra_body")  # where a client's own log has what it sent beside OpenAI's fields
            body = request | extra if isinstance(extra, dict) else request
            return Transcript(
                messages=(*read_messages(row, "request.messages", sent), reply),
                tools=_tools(row, "request.tools", request.get("tools")),
                last_only=True,
                template=_options(row, "request.chat_template_kwargs", body.get("chat_template_kwargs")),
            )
        case {"messages": _}, _:
            raise row.error("response.choices[0].message", "is missing. Remove the rows of failed requests.")
    raise row.error("request.messages", "is missing. Log the body of each chat completion request.")


def _tools(row: Row, column: str, value: object) -> tuple[dict[str, Any], ...] | None:
    return tuple(read_objects(row, column, value)) if value else None


def _options(row: Row, column: str, value: object) -> dict[str, Any] | None:
    if value is not None and not isinstance(value, dict):
        raise row.error(column, f'is {shown(value)}. Write an object, such as {{"enable_thinking": true}}.')
    return value or None
