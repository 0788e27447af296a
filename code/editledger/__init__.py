"""Change a language model's weights by calculation, and know whether it helped.

There is one function for each command. Each is imported when first used, so that reading a ledger stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from editledger.errors import BadInput, CheckFailed, InvalidRun, LedgerError, Unfinished

if TYPE_CHECKING:
    from editledger.commands.authoring import init, new, note, withdraw
    from editledger.commands.building import build
    from editledger.commands.comparing import compare
    from editledger.commands.drafting import fit, pretest, sweep
    from editledger.commands.exporting import export
    from editledger.commands.freezing import freeze
    from editledger.commands.importing import import_outcomes
    from editledger.commands.power import power
    from editledger.commands.promoting import promote
    from editledger.commands.publishing import site
    from editledger.commands.queueing import run_queue, watch_queue
    from editledger.commands.reading import list_entries, show, verify
    from editledger.commands.running import dry_run, run
    from editledger.commands.searching import search
    from editledger.commands.serving import server_command
    from editledger.commands.surveying import policy, status
    from editledger.commands.tabulating import outcomes
    from editledger.commands.tasks import tasks
    from editledger.commands.transcripts import transcripts

__all__ = [
    "BadInput",
    "CheckFailed",
    "InvalidRun",
    "LedgerError",
    "Unfinished",
    "build",
    "compare",
    "dry_run",
    "export",
    "fit",
    "freeze",
    "import_outcomes",
    "init",
    "list_entries",
    "new",
    "note",
    "outcomes",
    "policy",
    "power",
    "pretest",
    "promote",
    "run",
    "run_queue",
    "search",
    "server_command",
    "show",
    "site",
    "status",
    "sweep",
    "tasks",
    "transcripts",
    "verify",
    "watch_queue",
    "withdraw",
]

_HOMES = {
    "authoring": ["init", "new", "note", "withdraw"],
    "building": ["build"],
    "exporting": ["export"],
    "tabulating": ["outcomes"],
    "comparing": ["compare"],
    "drafting": ["fit", "pretest", "sweep"],
    "freezing": ["freeze"],
    "importing": ["import_outcomes"],
    "power": ["power"],
    "promoting": ["promote"],
    "publishing": ["site"],
    "queueing": ["run_queue", "watch_queue"],
    "surveying": ["policy", "status"],
    "transcripts": ["transcripts"],
    "reading": ["list_entries", "show", "verify"],
    "running": ["dry_run", "run"],
    "searching": ["search"],
    "tasks": ["tasks"],
    "serving": ["server_command"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"editledger.commands.{home}"), name)
        raise AttributeError(f"module 'editledger' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
