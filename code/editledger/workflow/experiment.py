"""An entry in a command's hands. A draft reads its live files; a frozen entry reads only what was frozen."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from editledger.errors import BadInput, CheckFailed
from editledger.formats.toml import read_toml
from editledger.models.checkpoint import Checkpoint
from editledger.record.events import Event, Record, records
from editledger.record.files import sha256, sha256_file
from editledger.schema.base import Base
from editledger.schema.entry import Entry
from editledger.schema.protocol import Protocol
from editledger.schema.recipes import Edit
from editledger.verdicts.audit import changes
from editledger.verdicts.runs import frozen_entry
from editledger.verdicts.standing import current_generation, promotions
from editledger.workflow.bench import Bench

if TYPE_CHECKING:
    from editledger.engine.core import Engine


class Experiment:
    def __init__(self, bench: Bench, name: str) -> None:
        self.bench, self.workspace = bench, bench.workspace
        self.name = self.workspace.entry_name(name)
        self.record = Record(self.workspace, self.name)
        self.record.intact()
        self.read: dict[str, str] = {}
        """Each live file's hash when it was first used, so that the freeze can tell if it changed meanwhile."""
        self.entry = frozen_entry(self.record) or read_toml(self.live(f"{self.record.folder}/entry.toml"), Entry)

    @property
    def freeze(self) -> Event | None:
        return self.record.last("freeze")

    @property
    def edit(self) -> Edit:
        if not self.entry.edit:
            raise BadInput(f"{self.name} is an assay, and has no edit.")
        return self.entry.edit

    def require_draft(self, verb: str) -> None:
        if self.freeze or self.record.last("withdraw"):
            raise BadInput(
                f"{self.name} is {'frozen' if self.freeze else 'withdrawn'}, so it is too late to {verb} it. "
                f"A change of mind is a new entry: `editledger new NAME --from {self.name}`."
            )

    def require_frozen(self) -> Event:
        if self.record.last("withdraw"):
            raise BadInput(f"{self.name} is withdrawn.")
        if not self.freeze:
            raise BadInput(f"{self.name} is not frozen. Run `editledger freeze {self.name}` first.")
        if found := changes(self.record):
            raise CheckFailed(f"{'; '.join(found)}. Restore it, or start a new entry with `--from {self.name}`.")
        return self.freeze

    def live(self, relative: str) -> Path:
        path = self.workspace.material(relative)
        if relative not in self.read:
            self.read[relative] = sha256_file(path)
        return path

    def digest(self, relative: str) -> str:
        self.live(relative)
        return self.read[relative]

    def material(self, relative: str) -> Path:
        if not self.freeze:
            return self.live(relative)
        snapshot = self.freeze.data["materials"][relative]
        return self.workspace.checked(snapshot, self.freeze.files[snapshot])

    def code_path(self, function: str) -> str:
        return f"{self.record.folder}/{function.partition(':')[0]}"

    def source(self, function: str) -> bytes:
        path = self.code_path(function)
        expected = self.freeze.files[path] if self.freeze else self.digest(path)
        if sha256(code := self.workspace.path(path).read_bytes()) != expected:
            raise CheckFailed(f"{path} has changed since it was hashed.")
        return code

    def protocol(self, relative: str | None) -> Protocol:
        return read_toml(self.material(relative), Protocol) if relative else Protocol()

    @cached_property
    def base(self) -> Base:
        """As this machine finds it. Only entry.toml may hold an absolute path; the record has its last part."""
        if not (self.freeze and self.freeze.data["base"]["absolute"]):
            return self.entry.base
        path = f"{self.record.folder}/entry.toml"
        written = read_toml(self.workspace.checked(path, self.freeze.files[path]), Entry)
        return self.entry.base.model_copy(update={"model": written.base.model})

    @property
    def model_name(self) -> str:
        model = self.entry.base.model
        absolute = model.startswith("~") or PurePosixPath(model).is_absolute() or PureWindowsPath(model).is_absolute()
        return PureWindowsPath(model).name if absolute else model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.bench.bases.checkpoint(self.base)
        if self.freeze and checkpoint.digest != self.freeze.data["base"]["sha256"]:
            listing = self.freeze.data["base"]["tensors"]
            checkpoint.require(json.loads(self.workspace.checked(listing, self.freeze.files[listing]).read_bytes()))
        return checkpoint

    @property
    def engine(self) -> "Engine":
        _ = self.checkpoint
        return self.bench.bases.engine(self.base)

    def other(self, name: str) -> "Experiment":
        """A frozen entry that this one names."""
        found = Experiment(self.bench, name)
        if not found.freeze:
            raise BadInput(f"{self.name} names the entry {name}, which is not frozen. Freeze that first.")
        return found

    @cached_property
    def champions(self) -> list[str]:
        """The entries that it stacks on, from generation 1 up."""
        if self.freeze:
            return list(self.freeze.data["champions"])
        if not (generation := self.entry.base.generation):
            return []
        ledger = records(self.workspace, {"promote", "withdraw"}).values()
        promoted = promotions(ledger).get((self.checkpoint.digest, generation), [])
        if len(promoted) > 1:
            raise CheckFailed(f"Generation {generation} has rival champions. See `editledger verify`.")
        if not promoted:
            latest = current_generation(ledger, self.checkpoint.digest)
            raise BadInput(f"This base has no generation {generation}: its latest is {latest}. Change [base].")
        return [*self.other(promoted[0].entry).champions, promoted[0].entry]


@contextmanager
def working_on(bench: Bench, names: str | Iterable[str]) -> Iterator[list[Experiment]]:
    """The entries, read once no other process can be working on them."""
    distinct = dict.fromkeys(map(bench.workspace.entry_name, [names] if isinstance(names, str) else names))
    with ExitStack() as locks:
        for name in distinct:
            locks.enter_context(bench.workspace.lock(f"ledger/{name}", f"Another process is working on {name}."))
        yield [Experiment(bench, name) for name in distinct]
