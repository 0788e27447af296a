"""Where an entry stands among all the others. Each part of the ledger is read only once a question needs it."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, count

from editledger.errors import LedgerError, some
from editledger.experiments import registry
from editledger.record.audit import UNREADABLE, changes
from editledger.record.champions import CHAMPION_EVENTS, Promotions, champions_of, current_generation, promotions
from editledger.record.events import Freeze, PolicyChange, Promotion, Start
from editledger.record.held_out import HELD_OUT_EVENTS, HeldOut, families
from editledger.record.log import Ledger, Record, records
from editledger.record.memo import remembered
from editledger.record.overview import Pool
from editledger.record.policy import policy_record, recorded_policy
from editledger.record.promotion import failed_replicate, unearned
from editledger.record.redaction import without_paths
from editledger.record.runs import Planned, ending, results
from editledger.record.status import STATUS_EVENTS, Progress, Status, progress, spec_of
from editledger.record.view import Attempts
from editledger.record.workspace import Workspace


class Programme:
    """The ledger as a whole: its policy, its champions, its families of near-duplicates and its fresh tasks."""

    def __init__(self, workspace: Workspace, ledger: Ledger | None = None) -> None:
        """`ledger` holds at least the events of STATUS_EVENTS."""
        self.workspace = workspace
        self._given = ledger
        self._own_doubts: dict[str, list[str]] = {}

    @classmethod
    def whole(cls, workspace: Workspace) -> "Programme":
        """For a command that asks about every entry, so that one reading of the ledger serves all its questions."""
        return cls(workspace, records(workspace, STATUS_EVENTS))

    @cached_property
    def ledger(self) -> Ledger:
        return self._given or records(self.workspace, STATUS_EVENTS)

    @cached_property
    def promotions(self) -> Promotions:
        return promotions(self._given or records(self.workspace, CHAMPION_EVENTS))

    @cached_property
    def policy(self) -> PolicyChange:
        """As it is now, recorded or not."""
        record = policy_record(self.workspace)
        recorded = recorded_policy(record)
        if recorded:
            return recorded
        from editledger.experiments.edit.policy import unrecorded_policy

        return unrecorded_policy(record)

    @cached_property
    def _held_out(self) -> HeldOut:
        return HeldOut(records(self.workspace, HELD_OUT_EVENTS), lenient=True)

    @cached_property
    def _families(self) -> dict[str, list[str]]:
        return families(self.ledger)

    def status(self, record: Record) -> Status:
        """With the doubts about it, and a next command that the rest of the ledger allows."""
        own = registry.status(record)
        doubts = self.doubts(record)
        labels = [*own.labels, "undermined"] if doubts else own.labels
        return replace(own, labels=labels, doubts=doubts, next=self._next(record, own))

    def _next(self, record: Record, own: Status) -> str | None:
        obstacle = self._obstacle(record, own)
        if obstacle:
            return self.moving_on(record) if obstacle == self.stale(record) else None
        return f"editledger promote {record.name}" if _is_candidate(own) else own.next

    def obstacle(self, record: Record) -> str | None:
        """Why it cannot, or need not, take the step that its own record calls for."""
        return self._obstacle(record, progress(record))

    def _obstacle(self, record: Record, own: Progress) -> str | None:
        if _is_candidate(own):
            try:
                policy = self.policy
            except LedgerError as error:
                return without_paths(str(error))
            return unearned(record, policy) or self.stale(record) or _changed(record) or self._double_use(record)
        if own.state == "screened":
            return self.stale(record) or self._shortage(record)
        return self.stale(record) if own.state == "frozen" else None

    def _double_use(self, record: Record) -> str | None:
        spent = self._spent(record)
        return f"{record.name} was confirmed on tasks that were no longer fresh: {spent}." if spent else None

    def reigning(self, base: str) -> tuple[int, list[str]]:
        """The latest generation and its champion: more than one, if a merge has brought rivals."""
        latest = current_generation(self.promotions, base)
        return latest, champions_of(self.promotions, base, latest)

    def stale(self, record: Record) -> str | None:
        """Why an entry that hopes to be champion no longer can."""
        freeze = record.frozen
        if "confirm" not in freeze.stages:
            return None
        latest, names = self.reigning(freeze.base["sha256"])
        if len(freeze.champions) == latest and names == freeze.champions[-1:]:
            return None
        if len(names) > 1:
            return f"{some(names)} are rival champions of generation {latest}. Withdraw all but one."
        return (
            f"{record.name} is frozen on generation {len(freeze.champions)}, but the champion is now "
            f"{some(names) or 'the unedited base'} (generation {latest})."
        )

    def moving_on(self, record: Record) -> str | None:
        """The command that starts a stale entry again on the current champion, unless that is done already."""
        latest, champions = self.reigning(record.frozen.base["sha256"])
        if len(champions) > 1 or self.has_moved(record):
            return None
        first = f"{_stem(record.name)}-g{latest}"
        names = chain([first], (f"{first}-{number}" for number in count(2)))
        return f"editledger new {next(name for name in names if name not in self.ledger)} --from {record.name}"

    def has_moved(self, record: Record) -> bool:
        namesakes = (self.ledger[name] for name in self._by_stem[_stem(record.name)])
        return any(spec_of(other).get("builds_on") == [record.name] for other in namesakes)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.ledger:
            found[_stem(name)].append(name)
        return found

    def _shortage(self, record: Record) -> str | None:
        """Why the confirmation that is due could not begin."""

        def find() -> str | None:
            return registry.frozen_kind(record).shortage(record, registry.frozen_entry(record), self._held_out)

        with suppress(*UNREADABLE):
            return remembered(self._question("shortage", record.name), [self._everything, self._pool_files], find)
        return None

    def doubts(self, record: Record) -> list[str]:
        """What has undermined this champion since its promotion, or one that this entry stacks on."""
        if not record.freeze or record.withdrawn:
            return []
        found = [f"It {doubt}." for doubt in self._undermined(record.name)] if record.last(Promotion) else []
        for name in record.freeze.champions:
            found += [f"It stacks on {name}, which {doubt}." for doubt in self._undermined(name)]
        return found

    def _undermined(self, name: str) -> list[str]:
        if name not in self._own_doubts:
            self._own_doubts[name] = list(filter(None, self._doubts_about(name)))
        return self._own_doubts[name]

    def _doubts_about(self, name: str) -> list[str | None]:
        record = self.ledger.get(name)
        promotion = record.last(Promotion) if record else None
        if not record or not promotion:
            return ["is no champion in this ledger"]
        if record.withdrawn:
            return ["is withdrawn"]
        rivals = set(champions_of(self.promotions, promotion.base, promotion.generation)) - {name}
        spent = self._spent(record)
        return [
            f"has a rival for generation {promotion.generation}: {some(sorted(rivals))}" if rivals else None,
            f"was confirmed on tasks that were no longer fresh: {spent}" if spent else None,
            failed_replicate(record, ["confirmed", *promotion.concessions]),
        ]

    def _spent(self, record: Record) -> str:
        """The tasks that its confirmation took for fresh and that were not. Only what came earlier can say."""

        def find() -> str:
            return some(task.id for task in self._held_out.double_use(record.name))

        with suppress(*UNREADABLE):
            run = record.by_hash(Start, results(record)["confirm"].run)
            earlier = "".join(mark for time, mark in self._history if time <= run.time)
            return remembered(self._question("spent", record.name), earlier, find)
        return ""

    @cached_property
    def _history(self) -> list[tuple[str, str]]:
        """Each freeze and run with its time, and a mark that changes with whatever was recorded under it."""
        marks = []
        for record in self.ledger.values():
            marks += [(freeze.time, freeze.hash[:16]) for freeze in record.all(Freeze)]
            for start in record.all(Start):
                end = ending(record, start)
                marks.append((start.time, end.hash[:16] if end else max(record.event_files)))
        return marks

    @cached_property
    def _everything(self) -> str:
        return "".join(path[-21:-5] for record in self.ledger.values() for path in sorted(record.event_files))

    @cached_property
    def _pool_files(self) -> list[object]:
        """A pool may grow with no event."""
        freezes = [record.freeze for record in self.ledger.values() if record.freeze]
        paths = {self.workspace.root / name for name in {name for freeze in freezes for name in freeze.materials}}
        return [(path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths) if path.exists()]

    def _question(self, *about: str) -> list[str]:
        return [str(self.workspace.root), *about]

    def attempts(self, record: Record) -> Attempts | None:
        """How often it and its near-duplicates were tried, if it is not alone."""
        if not record.freeze or not (record.freeze.near_duplicates or "confirm" in results(record)):
            return None
        relatives = self._families.get(record.name, [])
        tried = {name: {start.stage for start in self.ledger[name].all(Start)} for name in relatives}
        if sum(map(bool, tried.values())) < 2:
            return None
        confirmations = sum("confirm" in stages for stages in tried.values())
        return Attempts([name for name, stages in tried.items() if stages], confirmations)

    def pools(self) -> list[Pool]:
        """Each pool that a frozen entry draws from, with the tasks that nobody has spent."""
        found = remembered(self._question("pools"), [self._everything, self._pool_files], self._count_pools)
        return [Pool(*pool) for pool in found]

    def _count_pools(self) -> list[tuple[str, int, int]]:
        readers: dict[str, Callable[[], list[Planned]]] = {}
        frozen = [record for record in self.ledger.values() if record.freeze]
        for record in sorted(frozen, key=lambda record: record.frozen.time):
            with suppress(*UNREADABLE):
                readers |= registry.frozen_kind(record).pools(record)
        pools = []
        for name, read in sorted(readers.items()):
            with suppress(*UNREADABLE):
                tasks = {task.content: task for task in read()}.values()
                pools.append((name, len(tasks), len(tasks) - len(self._held_out.spent_by_anyone(tasks))))
        return pools


def _is_candidate(own: Progress) -> bool:
    return own.state == "done" and own.verdict in ("confirmed", "improved")


def _changed(record: Record) -> str | None:
    problems = changes(Record(record.workspace, record.name))
    return f"{record.name} does not verify: {problems[0]}." if problems else None


def _stem(name: str) -> str:
    return re.sub(r"-g[0-9]+(-[0-9]+)?$", "", name)[:68]
