"""An entry in a command's hands."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, cast

from editledger.errors import BadInput, CheckFailed
from editledger.experiments.kind import E, Kind
from editledger.experiments.registry import draft_kind, frozen_entry, frozen_kind, live_policy
from editledger.experiments.runtime import Runtime
from editledger.fitting.sources import Finding
from editledger.formats.toml import read_toml
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import at_hand
from editledger.models.tokens import Tokens
from editledger.record.audit import changes
from editledger.record.champions import CHAMPION_EVENTS, champions_of, current_generation, promotions
from editledger.record.events import Freeze
from editledger.record.files import sha256, sha256_file
from editledger.record.log import Record, records
from editledger.record.policy import POLICY_FILE
from editledger.schema.base import Base, shareable
from editledger.schema.fields import SHARED_CODE
from editledger.schema.policy import Policy
from editledger.schema.protocol import Protocol

if TYPE_CHECKING:
    from editledger.engine.core import Engine


class Experiment(Generic[E]):
    """An entry with its record, files and base. A draft reads live files, and a frozen entry only its snapshots."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.runtime = runtime
        self.workspace = runtime.workspace
        self.name = self.workspace.entry_name(name)
        self.record = Record(self.workspace, self.name)
        self.record.require_intact()
        self.entry_path = f"{self.record.folder}/entry.toml"
        self.read: dict[str, str] = {}
        """Each live file's hash when it was first used, so that the freeze can tell if it changed meanwhile."""
        if self.freeze:
            self.kind: Kind[E] = frozen_kind(self.record)
            self.entry = cast(E, frozen_entry(self.record))
        else:
            self.kind = draft_kind(self.live(self.entry_path))
            self.entry = read_toml(self.live(self.entry_path), self.kind.entry_type, self.policy)

    @property
    def freeze(self) -> Freeze | None:
        return self.record.freeze

    def require_draft(self, verb: str) -> None:
        if self.freeze or self.record.withdrawn:
            raise BadInput(
                f"{self.name} is {'frozen' if self.freeze else 'withdrawn'}, so it is too late to {verb} it. "
                f"A change of mind is a new entry: `editledger new NAME --from {self.name}`."
            )

    def require_frozen(self) -> Freeze:
        if self.record.withdrawn:
            raise BadInput(f"{self.name} is withdrawn.")
        freeze = self.record.frozen
        changed = changes(self.record)
        if changed:
            raise CheckFailed(f"{'; '.join(changed)}. Restore it, or start a new entry with `--from {self.name}`.")
        return freeze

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
        return self.record.file(self.freeze, self.freeze.materials[relative])

    def code_path(self, function: str) -> str:
        return f"{self.record.folder}/{function.partition(':')[0]}"

    def code(self, function: str) -> bytes:
        """The bytes of an author's function, as they were hashed."""
        if function.startswith(SHARED_CODE):
            return self.material(function.partition(":")[0]).read_bytes()
        path = self.code_path(function)
        expected = self.freeze.files[path] if self.freeze else self.digest(path)
        code = self.workspace.path(path).read_bytes()
        if sha256(code) != expected:
            raise CheckFailed(f"{path} has changed since it was hashed.")
        return code

    def protocol(self, relative: str | None) -> Protocol:
        return read_toml(self.material(relative), Protocol) if relative else Protocol()

    @cached_property
    def policy(self) -> Policy:
        """The one that it is written under."""
        if self.freeze:
            return read_toml(self.material(POLICY_FILE), Policy) if POLICY_FILE in self.freeze.materials else Policy()
        if self.workspace.path(POLICY_FILE).exists():
            self.live(POLICY_FILE)
        return live_policy(self.workspace)

    @cached_property
    def as_written(self) -> E:
        """Only entry.toml may hold an absolute path or an address. The record has what can be shared."""
        if not self.freeze:
            return self.entry
        return read_toml(self.record.file(self.freeze, self.entry_path), self.kind.entry_type, self.policy)

    @cached_property
    def base(self) -> Base:
        """As this machine finds it."""
        if self.freeze and self.freeze.base["absolute"]:
            return self.entry.base.model_copy(update={"model": self.as_written.base.model})
        return self.entry.base

    @property
    def model_name(self) -> str:
        return shareable(self.entry.base.model)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.runtime.bases.checkpoint(self.base)
        if self.freeze and checkpoint.digest != self.freeze.base["sha256"]:
            listing = self.record.file(self.freeze, self.freeze.base["tensors"])
            checkpoint.require(json.loads(listing.read_bytes()))
        return checkpoint

    @property
    def tokens(self) -> Tokens:
        return self.runtime.bases.tokens(self._checked_base)

    @property
    def engine(self) -> "Engine":
        return self.runtime.bases.engine(self._checked_base)

    def require_loadable(self) -> None:
        """Without a download, which nobody expects of an import or of a run on a server."""
        if not at_hand(self.base, self.workspace.root):
            raise BadInput(f"{self.model_name} is not on this machine. `editledger build {self.name}` fetches it.")
        _ = self.engine

    @property
    def _checked_base(self) -> Base:
        _ = self.checkpoint
        return self.base

    def other(self, name: str) -> "Experiment[Any]":
        """A frozen entry that this one names."""
        found: Experiment[Any] = Experiment(self.runtime, name)
        if not found.freeze:
            raise BadInput(f"{self.name} names the entry {name}, which is not frozen. Freeze that first.")
        return found

    def finding(self, assay: str, *, needs_layers: bool) -> Finding:
        other = self.other(assay)
        finding = other.kind.finding(other)
        if not finding:
            raise BadInput(f"{other.name} is not a finished assay. Run it first, or give `pairs`.")
        if needs_layers and other.record.frozen.base["sha256"] != self.checkpoint.digest:
            raise BadInput(f"{other.name} ran on another base, so its block means nothing here. Give `layers`.")
        return finding

    @cached_property
    def champions(self) -> list[str]:
        """The entries that it stacks on, from generation 1 up."""
        if self.freeze:
            return list(self.freeze.champions)
        generation = self.entry.base.generation
        if not generation:
            return []
        promoted = promotions(records(self.workspace, CHAMPION_EVENTS))
        names = champions_of(promoted, self.checkpoint.digest, generation)
        if len(names) > 1:
            raise CheckFailed(f"Generation {generation} has rival champions. See `editledger verify`.")
        if not names:
            latest = current_generation(promoted, self.checkpoint.digest)
            raise BadInput(f"This base has no generation {generation}: its latest is {latest}. Change [base].")
        return [*self.other(names[0]).champions, names[0]]


def opened(runtime: Runtime, names: str | Iterable[str]) -> list[Experiment[Any]]:
    """The entries, for a command that records nothing."""
    return [Experiment(runtime, name) for name in _distinct(runtime, names)]


@contextmanager
def working_on(runtime: Runtime, names: str | Iterable[str]) -> Iterator[list[Experiment[Any]]]:
    """The entries, read once no other process can be working on them."""
    distinct = _distinct(runtime, names)
    with ExitStack() as locks:
        for name in distinct:
            locks.enter_context(runtime.workspace.lock(f"ledger/{name}", f"Another process is working on {name}."))
        yield opened(runtime, distinct)


def _distinct(runtime: Runtime, names: str | Iterable[str]) -> list[str]:
    written = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(map(runtime.workspace.entry_name, written)))
