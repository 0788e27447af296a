"""The record of the operator's policy, which lies beside the entries' records."""

from editledger.record.events import PolicyChange
from editledger.record.files import sha256_file
from editledger.record.log import Ledger, Record
from editledger.record.workspace import Workspace

POLICY_FILE = "policy.toml"
_NAME = ".policy"
"""No entry can have it."""


def policy_record(workspace: Workspace) -> Record:
    return Record(workspace, _NAME)


def with_policy(workspace: Workspace, ledger: Ledger) -> Ledger:
    return {**ledger, _NAME: policy_record(workspace)}


def last_recorded(workspace: Workspace) -> PolicyChange:
    return policy_record(workspace).last(PolicyChange) or PolicyChange()


def recorded_policy(record: Record) -> PolicyChange | None:
    """The event of policy.toml as it is now. None if that has changed since the latest."""
    path = record.workspace.path(POLICY_FILE)
    digest = sha256_file(path) if path.exists() else None
    changes = record.all(PolicyChange)
    if not changes and not digest:
        return PolicyChange()
    found = None
    for change in reversed(changes):  # of the branches that recorded the same file, the first stands
        if change.sha256 != digest:
            break
        found = change
    return found
