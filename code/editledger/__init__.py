"""Change a language model's weights by calculation, and know whether it helped.

There is one function for each command. Each is imported when first used, so that reading a ledger stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from editledger.errors import BadInput, CheckFailed, InvalidRun, LedgerError, Unfinished

if TYPE_CHECKING:
    from editledger.pages.site import site
    from editledger.workflow.authoring import init, new, note, withdraw
    from editledger.workflow.batches import dry_run
    from editledger.workflow.building import build, export
    from editledger.workflow.champions import promote
    from editledger.workflow.comparing import compare
    from editledger.workflow.fitting import fit
    from editledger.workflow.freezing import freeze
    from editledger.workflow.importing import import_outcomes
    from editledger.workflow.planning import power
    from editledger.workflow.pretesting import pretest
    from editledger.workflow.reading import list_entries, show, verify
    from editledger.workflow.running import run
    from editledger.workflow.serving import server_command
    from editledger.workflow.sweeping import sweep

__all__ = [
    "BadInput", "CheckFailed", "InvalidRun", "LedgerError", "Unfinished",
    "build", "compare", "dry_run", "export", "fit", "freeze", "import_outcomes", "init", "list_entries", "new",
    "note", "power", "pretest", "promote", "run", "server_command", "show", "site", "sweep", "verify", "withdraw",
]  # fmt: skip

_HOMES = {
    "pages.site": ["site"],
    "workflow.authoring": ["init", "new", "note", "withdraw"],
    "workflow.batches": ["dry_run"],
    "workflow.building": ["build", "export"],
    "workflow.champions": ["promote"],
    "workflow.comparing": ["compare"],
    "workflow.fitting": ["fit"],
    "workflow.freezing": ["freeze"],
    "workflow.importing": ["import_outcomes"],
    "workflow.planning": ["power"],
    "workflow.pretesting": ["pretest"],
    "workflow.reading": ["list_entries", "show", "verify"],
    "workflow.running": ["run"],
    "workflow.sweeping": ["sweep"],
    "workflow.serving": ["server_command"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"editledger.{home}"), name)
        raise AttributeError(f"module 'editledger' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
