"""transcripts: gather what a harness's run kept into one material."""

from dataclasses import dataclass

from editledger.errors import BadInput, suggest
from editledger.record.events import Shard, Start
from editledger.record.files import write_atomic
from editledger.record.log import Record
from editledger.record.runs import results
from editledger.record.workspace import Where, Workspace


@dataclass(frozen=True)
class Gathered:
    """A file of transcripts."""

    path: str
    """From the workspace's root, as an entry's `transcripts` names it."""
    count: int


def transcripts(entry: str, *, stage: str = "screen", arm: str = "reference", workspace: Where = ".") -> Gathered:
    """Write one arm's transcripts to materials/. An entry that is fitted on them spends their tasks."""
    place = Workspace.find(workspace)
    record = Record(place, place.entry_name(entry))
    finished = results(record)
    if stage not in finished:
        raise BadInput(f"{record.name} has no finished {stage}. {suggest(stage, finished)}")
    shards = record.of_run(Shard, record.by_hash(Start, finished[stage].run))
    kept = [shard for shard in shards if shard.transcripts and not shard.guardrail]
    if not kept:
        raise BadInput(f"The {stage} of {record.name} kept no transcripts. Set `transcripts` in [stage.harness].")
    files = [record.file(shard, shard.transcripts[arm]) for shard in kept if arm in shard.transcripts]
    if not files:
        arms = {name for shard in kept for name in shard.transcripts}
        raise BadInput(f"The {stage} of {record.name} has no transcripts of {arm!r}. {suggest(arm, sorted(arms))}")
    data = b"".join(file.read_bytes() for file in files)
    relative = f"materials/{record.name}-{stage}-{arm}.jsonl"
    if place.path(relative).exists() and place.path(relative).read_bytes() != data:
        raise BadInput(f"{relative} exists already, and holds something else. Move it.")
    write_atomic(place.path(relative), data)
    return Gathered(relative, data.count(b"\n"))
