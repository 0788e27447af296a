"""A harness's transcripts, as the record keeps them: one line each, under its task's id."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from editledger.errors import BadInput
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.record.files import Json


def transcript_rows(paths: Sequence[Path], ids: Collection[str], scrub: Callable[[str], str]) -> list[Json]:
    rows = []
    for path in paths:
        named = [name for name in (path.name.partition(".")[0], path.stem, path.parent.name) if name in ids]
        for transcript in read_transcripts(path):
            task = transcript.task if transcript.task in ids else next(iter(named), None)
            if not task:
                raise BadInput(
                    f"The harness's {transcript.where} is of no task in this shard. "
                    "Give each transcript its id as `task`, or name its file or folder by it."
                )
            rows.append({"task": task} | _scrubbed(_as_row(transcript), scrub))
    return rows


def _as_row(transcript: Transcript) -> Json:
    """In a form that a fit reads as it would have read the original."""
    row: Json = {"stratum": transcript.stratum}
    if transcript.messages:
        asked: Json = {"tools": transcript.tools, "chat_template_kwargs": transcript.template}
        if transcript.last_only:
            *sent, reply = transcript.messages
            row |= {"request": asked | {"messages": sent}, "response": {"choices": [{"message": reply}]}}
        else:
            row |= asked | {"messages": transcript.messages}
    elif isinstance(transcript.reply, str):
        row |= {"prompt": transcript.prompt, "reply": transcript.reply}
    else:
        row |= {"prompt_ids": transcript.prompt, "reply_ids": transcript.reply}
    return {key: value for key, value in row.items() if value is not None}


def _scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item, scrub) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item, scrub) for item in value]
    return scrub(value) if isinstance(value, str) else value
