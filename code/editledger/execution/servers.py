"""The one table of the kinds of server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from editledger.execution import llama_cpp, vllm
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.http_client import HttpClient
from editledger.execution.server_api import Launch, ServerApi
from editledger.schema.base import Base
from editledger.schema.server import Server


@dataclass(frozen=True)
class ServerKind:
    """How to start one kind of server and talk to it, and what it cannot do."""

    api: Callable[[HttpClient], ServerApi]
    command: Callable[[Launch], list[str]]
    scores_text: bool
    """It gives the log-probabilities of given text, which choice tasks and guardrails on text need."""
    selects_by_model: bool
    """A request's `model` chooses the adapter. Otherwise a harness must send {extra_body}."""


SERVERS = {
    "vllm": ServerKind(vllm.Vllm, vllm.launch_command, scores_text=True, selects_by_model=True),
    "llama.cpp": ServerKind(llama_cpp.LlamaCpp, llama_cpp.launch_command, scores_text=False, selects_by_model=False),
}
"""By the `kind` of [stage.server]."""


def start_command(
    server: Server,
    base: Base,
    caches: Sequence[AdapterCache],
    *,
    gguf: Path | None,
    longest: int | None = None,
    tools: bool = False,
    cards: int | None = None,
) -> list[str]:
    """The command that serves these entries' arms on their one base, without its host and port."""
    return SERVERS[server.kind].command(Launch(base, caches, gguf, longest, tools, cards))
