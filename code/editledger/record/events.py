"""One type for each kind of event. A field that names a file holds its path, and the header holds its hash."""

from typing import ClassVar

from msgspec import Struct, field, structs

from editledger.record.files import Json
from editledger.record.values import (
    BuiltArm,
    ChampionOverlap,
    FrozenBase,
    FrozenGuardrail,
    NearDuplicate,
    Proof,
    SearchTrial,
    SequentialTest,
    SourceFile,
    StoredMeasure,
    Term,
)
from editledger.schema.arms import Arm


class Header(Struct, frozen=True):
    """What places an event in the ledger. The record fills it in."""

    format: int
    entry: str
    time: str
    """UTC, to the microsecond, so that times sort as text."""
    parents: list[str]
    """Hashes of the entry's latest events when this one was written."""
    depends: dict[str, str]
    """Hashes of other entries' events, each with its entry's name."""
    files: dict[str, str]
    """Paths from the workspace's root, with their SHA256."""
    hash: str
    """SHA256 of the event's file, whose name repeats the start of it."""
    path: str


class Event(Struct, frozen=True, kw_only=True):
    """Something that happened to an entry. It is written once and never changed."""

    kind: ClassVar[str]
    header: Header = Header(0, "", "", [], {}, {}, "", "")

    @property
    def time(self) -> str:
        return self.header.time

    @property
    def hash(self) -> str:
        return self.header.hash

    @property
    def path(self) -> str:
        return self.header.path

    @property
    def files(self) -> dict[str, str]:
        return self.header.files

    def as_json(self) -> Json:
        fields = structs.asdict(self)
        del fields["header"]
        return fields


class Tuning(Event, frozen=True, kw_only=True):
    """Work on a draft that read tasks, which are then no longer fresh for it."""

    tasks: list[str]
    """Each task's id and content hash, with a tab between."""
    transcripts: str | None = None
    """A hash of all that decided the transcripts which the base wrote for this step."""
    written: str | None = None
    """The file of those transcripts."""


class Fit(Tuning, frozen=True, kw_only=True):
    kind = "fit"
    inputs: str
    """A hash of all that the fit read. While it holds, the fit is up to date."""
    directions: str
    """SHA256 of the directions. The next fit replaces that file, so only the freeze vouches for it."""
    matrices: int
    diagnostics: dict[str, float]
    environment: Json
    sample: str | None = None
    """The file of a few of the token sequences that the recipe ran, from which placebos are made."""


class Pretest(Tuning, frozen=True, kw_only=True):
    kind = "pretest"
    inputs: str
    settings: Json
    observed: str
    """The file of each arm's figures at each point."""
    verdict: str
    rule: str
    measures: dict[str, StoredMeasure]
    details: Json
    target: str | None
    worst: list[Json]
    environment: Json


class Sweep(Tuning, frozen=True, kw_only=True):
    kind = "sweep"
    variants: list[Json]


class Search(Tuning, frozen=True, kw_only=True):
    """One batch of a search's trials. Its tasks are those that no earlier batch read."""

    kind = "search"
    inputs: str
    """A hash of all that decides a trial. Batches with the same hash are one search."""
    metric: str
    development_tasks: int
    trials: list[SearchTrial]


class Inherit(Tuning, frozen=True, kw_only=True):
    """A copy keeps what its draft was tuned on, since a draft may be deleted."""

    kind = "inherit"
    draft: str


class Build(Event, frozen=True, kw_only=True):
    kind = "build"
    inputs: str
    sources: dict[str, str]
    """The files that the build read beside the base, with their hashes."""
    paths: list[str]
    arms: dict[str, BuiltArm]
    spectrum: list[list[float]]
    sketch: list[int]
    environment: Json
    checkpoint: SourceFile | None = None
    """The whole model that is the edit, with the hash of its tensors and settings."""


class Placebos(Event, frozen=True, kw_only=True):
    """All that the model had to say about an entry's placebos. With it, their build is exact."""

    kind = "placebos"
    seed: str
    family: str
    """The first of the entry's near-duplicates, whose freeze gave the seed."""
    shapes: str | None
    """The file from which their directions are drawn. None where a given update is permuted."""
    scales: dict[str, float]
    """Each placebo's norm, as a multiple of the edit's."""
    doses: dict[str, float]
    """Each arm's mean KL from the reference, in nats."""
    arms: dict[str, BuiltArm]
    environment: Json


class Freeze(Event, frozen=True, kw_only=True):
    kind = "freeze"
    entry: Json
    """entry.toml, with every default filled in."""
    experiment: str
    """The name of its kind of experiment."""
    rules: int
    """The version of that kind's rules, by which the entry is always judged."""
    stages: list[str]
    base: FrozenBase
    materials: dict[str, str]
    """Each material's snapshot."""
    parents: list[str]
    champions: list[str]
    """The entries that it stacks on, from generation 1 up."""
    pinned: dict[str, float]
    """By a prediction's number, the other entry's value that it is relative to."""
    environment: Json
    outside: list[str] = []
    """The stages whose outcomes must be imported."""
    guardrails: dict[str, FrozenGuardrail] = {}
    harness_files: dict[str, dict[str, str]] | None = None
    """By stage, the snapshot of each file of the workspace that its harness runs. Format 1 froze none."""
    foreign_scripts: dict[str, str] = {}
    """By name, the hash of each script outside the workspace that a harness's command names."""
    terms: dict[str, str] = {}
    """The hash of each set and guardrail that it took from the policy."""
    fit: str | None = None
    build: str | None = None
    pretest: str | None = None
    """These three are hashes of events."""
    near_duplicates: list[NearDuplicate] = []
    sketch: list[int] = []
    """The build's, by which a near-duplicate from another branch is known."""
    champion_overlap: ChampionOverlap | None = None
    power: list[Json] = []
    remarks: list[str] = []
    """What the freeze decided or noticed on the author's behalf."""


class Start(Event, frozen=True, kw_only=True):
    """A run begins. Its other events name this one's hash."""

    kind = "start"
    stage: str
    batch: str
    entries: list[str]
    source: str
    """local, imported, harness, or a kind of server."""
    replicate: bool
    arms: list[Arm]
    evaluation_set: str
    test: SequentialTest | None
    labels: list[str]
    plan: str
    """The file of its tasks, in order."""
    pool: str | None = None
    """The pool's snapshot, if it has grown since the freeze."""


class RunEvent(Event, frozen=True, kw_only=True):
    run: str


class Probe(RunEvent, frozen=True, kw_only=True):
    kind = "probe"
    when: str
    arms: Proof


class Measurement(RunEvent, frozen=True, kw_only=True):
    """Raw observations enter the ledger."""

    rows: str
    """Their file."""


class Selection(Measurement, frozen=True, kw_only=True):
    """Sites are chosen on development items, which are shard 0, before any test item is seen."""

    kind = "selection"
    selected: list[str]
    """As in block.10."""


class Shard(Measurement, frozen=True, kw_only=True):
    kind = "shard"
    shard: int
    environment: Json
    arms: list[Arm] | None = None
    """None for all of the run's."""
    guardrail: str | None = None
    """Whose tasks they are, if not the stage's."""
    probe: Proof | None = None
    logs: list[str] = []
    transcripts: dict[str, str] = {}
    """By arm, the file of the harness's transcripts."""


class Import(Measurement, frozen=True, kw_only=True):
    kind = "import"
    stage: str
    batch: str
    arm: Arm
    format: str
    retrospective: bool
    sources: list[SourceFile]
    metric: str | None
    filter: str | None
    guardrail: str | None = None


class Unmeasured(RunEvent, frozen=True, kw_only=True):
    """A guardrail could not be measured where the run took place."""

    kind = "unmeasured"
    guardrail: str
    reason: str


class Restart(RunEvent, frozen=True, kw_only=True):
    """An unfinished run was taken up again."""

    kind = "restart"


class Result(RunEvent, frozen=True, kw_only=True):
    kind = "result"
    stage: str
    replicate: bool
    labels: list[str]
    verdict: str
    rule: str
    measures: dict[str, StoredMeasure]
    details: Json


class Failure(RunEvent, frozen=True, kw_only=True):
    kind = "error"
    message: str
    invalid: bool
    """A validity check failed, which ends the run. Otherwise it resumes."""


class Note(Event, frozen=True, kw_only=True):
    kind = "note"
    text: str
    author: str | None
    correction: bool


class Withdrawal(Event, frozen=True, kw_only=True):
    kind = "withdraw"
    text: str


class Promotion(Event, frozen=True, kw_only=True):
    kind = "promote"
    base: str
    generation: int
    concessions: list[str] = []
    """What the policy accepted that the defaults would not: improved, reused or imported."""


class PolicyChange(Event, frozen=True, kw_only=True):
    """policy.toml was written, changed or removed. With no field given, it holds the terms where there is no file."""

    kind = "policy"
    sha256: str | None = None
    file: str | None = None
    """Its snapshot."""
    terms: dict[str, Term] = {}
    """Under names such as `set screen_v1` and `guardrail capitals`."""
    base: Json = {}
    sets: dict[str, list[str]] = {}
    """By stage, those that a champion may have taken."""
    placebos: int = 0
    accept: list[str] = field(default_factory=lambda: ["confirmed"])
    allow: list[str] = []
    batch: int = 8
    promote: bool = False
    private: dict[str, str] = {}
    """The task file of each set whose texts the site must not hold."""


_TYPES: list[type[Event]] = [
    *(Fit, Pretest, Sweep, Search, Inherit, Build, Freeze, Placebos),
    *(Start, Probe, Selection, Shard, Import, Unmeasured, Restart, Result, Failure),
    *(Note, Withdrawal, Promotion, PolicyChange),
]
EVENT_TYPES = {event_type.kind: event_type for event_type in _TYPES}
