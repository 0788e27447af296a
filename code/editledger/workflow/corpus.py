"""The data that a fit or a pre-test reads, and the list of tasks that it thereby uses up."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.families import read_families
from editledger.formats.pairs import Pair, read_pairs
from editledger.formats.tasks import Task, read_tasks
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.models.positions import split_of
from editledger.models.tokens import Call, Request
from editledger.record.files import Json, json_lines, sha256_json
from editledger.schema.recipes import Contrast, Source
from editledger.verdicts.standing import results
from editledger.workflow.adapters import champion
from editledger.workflow.experiment import Experiment


@dataclass(frozen=True)
class Corpus:
    calls: list[Call] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    """Each task's id and content hash, with a tab between."""
    written: dict[str, str] = field(default_factory=dict)
    """The file of transcripts that the base wrote, with its hash."""
    key: str | None = None


def corpus(experiment: Experiment, source: Source) -> Corpus:
    if source.transcripts:
        transcripts = read_transcripts(experiment.material(source.transcripts))
        calls = [call for transcript in transcripts for call in experiment.engine.tokens.calls(transcript)]
        return Corpus(calls, _of_transcripts(transcripts))
    if not source.tasks:
        return Corpus()
    tasks = read_tasks(experiment.material(source.tasks))
    used = _of_tasks(tasks)
    if tasks[0].kind == "outside":
        raise BadInput(f"The tasks in {source.tasks} have no `prompt` or `messages` to write transcripts from.")
    if tasks[0].kind == "choice":  # every choice, right or not: no outcome label is read
        pairs = experiment.engine.tokens.choices(tasks)
        owners = [task.id for task in tasks for _ in task.choices]
        return Corpus([Call(task, *pair) for task, pair in zip(owners, pairs, strict=True)], used)

    base = [experiment.checkpoint.digest, experiment.entry.base.dtype, experiment.champions]
    key, record = sha256_json([*base, experiment.digest(source.tasks), source.max_tokens]), experiment.record
    if earlier := next((event for event in record.events if event.data.get("transcripts") == key), None):
        path = next(path for path in earlier.files if "/transcripts-" in path)
        written = {path: earlier.files[path]}
    else:
        written = record.store("transcripts", ".jsonl", _written_by_base(experiment, tasks, source.max_tokens))
    transcripts = read_transcripts(experiment.workspace.checked(*next(iter(written.items()))))
    return Corpus([call for t in transcripts for call in experiment.engine.tokens.calls(t)], used, written, key)


def _written_by_base(experiment: Experiment, tasks: list[Task], budget: int) -> bytes:
    from editledger.execution.local import Local

    backend = Local(experiment.engine, champion(experiment), {"reference": {}})
    experiment.bench.tell("Writing transcripts")
    prompts = backend.tokens.prompts(tasks)
    requests = [Request(prompt, task.max_tokens or budget) for task, prompt in zip(tasks, prompts, strict=True)]
    return json_lines(
        {"task": task.id, "prompt_ids": prompt, "reply_ids": reply}
        for task, prompt, [reply] in zip(tasks, prompts, backend.generate(["reference"], requests, 0), strict=True)
    )


def _known_as(name: str, texts: Iterable[object] = (), *contents: str) -> list[str]:
    """A task's id with each hash under which a pool might hold it."""
    hashes = [*contents, *(Task(prompt=text).content for text in texts if text and isinstance(text, str))]
    return [f"{name}\t{content}" for content in dict.fromkeys(hashes or [""])]


def _of_messages(name: str, messages: Sequence[Json]) -> list[str]:
    asked = tuple(takewhile(lambda message: message["role"] != "assistant", messages))
    return _known_as(name, [m.get("content") for m in messages if m["role"] == "user"], Task(messages=asked).content)


def _of_transcripts(transcripts: Iterable[Transcript]) -> list[str]:
    known = (_of_messages(t.task, t.messages) if t.messages else _known_as(t.task, [t.prompt]) for t in transcripts)
    return sorted({key for keys in known for key in keys})


def _of_tasks(tasks: Iterable[Task]) -> list[str]:
    known = (_of_messages(t.id, t.messages) if t.messages else _known_as(t.id, (), t.content) for t in tasks)
    return [key for keys in known for key in keys]


def of_pairs(pairs: Iterable[Pair]) -> list[str]:
    return [key for pair in pairs for key in _known_as(pair.id, [pair.positive, pair.negative], pair.content)]


def of_material(path: Path) -> list[str]:
    """An author's recipe may read a file as anything, so whatever it can be read as is used up."""
    found: list[str] = []
    with suppress(BadInput):
        found += _of_tasks(read_tasks(path))
    with suppress(BadInput):
        found += _of_transcripts(read_transcripts(path))
    with suppress(BadInput):
        found += of_pairs(read_pairs(path))
    return found


def pairs_of(experiment: Experiment, edit: Contrast) -> tuple[dict[str, list[Pair]], list[int] | None]:
    """The pairs by split, and the layers to edit."""
    if edit.pairs:
        pairs = read_pairs(experiment.material(edit.pairs))
        return {
            split: [pair for pair in pairs if split_of(pair.id) == split] for split in ("fit", "check")
        }, edit.layers
    assay = experiment.other(edit.assay or "")
    if not (assay.entry.assay and (result := results(assay.record).get("assay"))):
        raise BadInput(f"{assay.name} is not a finished assay. Run it first, or give `pairs`.")
    if not edit.layers and assay.checkpoint.digest != experiment.checkpoint.digest:
        raise BadInput(f"{assay.name} ran on another base, so its block means nothing here. Give `layers`.")
    pairs = [
        Pair(
            f"{assay.name}/{family.name}",
            family.prefixes["optional_comma"],
            family.prefixes["optional_no_comma"],
        )
        for family in read_families(assay.material(assay.entry.assay.materials))
        if family.split == "dev"
    ]
    return {"fit": pairs, "check": []}, edit.layers or [int(result.data["measures"]["selected_block"]["value"])]
