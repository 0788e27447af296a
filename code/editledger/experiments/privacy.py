"""Which tasks the operator has marked private, under whatever name an entry meets them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from editledger.errors import LedgerError
from editledger.experiments.edit.tasks import frozen_tasks, planned_for
from editledger.formats.tasks import settle
from editledger.formats.toml import read_toml
from editledger.record.events import PolicyChange, Tuning
from editledger.record.held_out import TaskSet, read_by
from editledger.record.log import Ledger
from editledger.record.policy import POLICY_FILE, policy_record
from editledger.record.runs import Planned
from editledger.record.workspace import Workspace
from editledger.schema.policy import Policy
from editledger.schema.stage import Stage


class Privacy:
    """The private sets. One that leaves the policy stays as it was last marked."""

    def __init__(self, workspace: Workspace, ledger: Ledger) -> None:
        """Raises where the policy cannot be read, since nobody could then say what may be published."""
        self._workspace, self._ledger = workspace, ledger
        record = policy_record(workspace)
        record.require_intact()
        path = workspace.path(POLICY_FILE)
        self._sets = read_toml(path, Policy).set if path.exists() else {}
        files: dict[str, str | None] = {}
        for change in record.all(PolicyChange):
            named = [term.removeprefix("set ") for term in change.terms if term.startswith("set ")]
            files |= {name: change.private.get(name) for name in named}
        files |= {name: own.tasks if own.private else None for name, own in self._sets.items()}
        self.files = {file for file in files.values() if file}
        """The private sets' task files."""

    @cached_property
    def tasks(self) -> list[Planned]:
        found: list[Planned] = []
        for own in self._sets.values():
            if own.private:
                found += planned_for(own, settle(self._workspace.material(own.tasks), own).tasks)
        snapshots = set()
        for record in self._ledger.values() if self.files else ():
            for stage in record.freeze.entry.get("stage", ()) if record.freeze else ():
                snapshot = record.frozen.materials.get(stage["tasks"])
                if stage["tasks"] in self.files and snapshot not in snapshots:
                    with suppress(LedgerError):  # a damaged snapshot is among its entry's problems
                        settings = Stage.model_validate(stage)
                        found += planned_for(settings, frozen_tasks(record, settings))
                        snapshots.add(snapshot)
        return found

    @cached_property
    def _known(self) -> TaskSet:
        return TaskSet(self.tasks)

    def covers(self, file: str | None, tasks: Iterable[Planned]) -> bool:
        """Whether the file is a private set's, or shares a task with one."""
        return bool(self.files) and (file in self.files or any(task in self._known for task in tasks))

    def was_read_by(self, event: Tuning) -> bool:
        """A transcript may be known by nothing but its task's id, so the id is enough."""
        if not self.files:
            return False
        read = read_by([event])
        ids = {recorded.rpartition("\t")[0] for recorded in event.tasks}
        return any(task in read or task.id in ids for task in self.tasks)
