"""The transcripts that a fit or a pre-test reads, and the tasks that it thereby uses up."""

from dataclasses import dataclass, field

from editledger.errors import BadInput
from editledger.experiments.edit.adapters import champion
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.fitting.sources import of_tasks, of_transcripts
from editledger.formats.tasks import Task, read_tasks
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.models.tokens import Call, Request
from editledger.recipes.base import Source
from editledger.record.events import Tuning
from editledger.record.files import json_lines, sha256_json


@dataclass(frozen=True)
class Corpus:
    """Calls to run the model on, and what the record must say of them."""

    calls: list[Call] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)
    key: str | None = None
    """A hash of all that decided the transcripts, if the base wrote them."""
    files: dict[str, str] = field(default_factory=dict)
    """Their file, with its hash."""

    @property
    def written(self) -> str | None:
        return next(iter(self.files), None)


def model_state(experiment: Experiment[EditEntry]) -> list[object]:
    """All that decides what the model says to a prompt."""
    prompting = experiment.entry.base.model_dump(mode="json", include={"dtype", "template", "date", "bos"})
    return [experiment.checkpoint.digest, prompting, experiment.champions]


def corpus(experiment: Experiment[EditEntry], source: Source) -> Corpus:
    if source.transcripts:
        transcripts = read_transcripts(experiment.material(source.transcripts))
        return Corpus(_calls(experiment, transcripts), of_transcripts(transcripts))
    if not source.tasks:
        return Corpus()
    tasks = read_tasks(experiment.material(source.tasks))
    if tasks[0].kind == "outside":
        raise BadInput(f"The tasks in {source.tasks} have no `prompt` or `messages` to write transcripts from.")
    if tasks[0].kind == "text":
        texts = zip(tasks, experiment.tokens.texts(tasks), strict=True)
        return Corpus([Call(task.id, tokens, start) for task, (tokens, start) in texts], of_tasks(tasks))
    if tasks[0].kind == "choice":  # every choice, right or not: no outcome label is read
        owners = [task.id for task in tasks for _ in task.choices]
        choices = zip(owners, experiment.tokens.choices(tasks), strict=True)
        return Corpus([Call(task, tokens, start) for task, (tokens, start) in choices], of_tasks(tasks))

    key = sha256_json([model_state(experiment), experiment.digest(source.tasks), source.max_tokens])
    earlier = next((event for event in experiment.record.all(Tuning) if event.transcripts == key), None)
    if earlier and earlier.written:
        path, digest = earlier.written, earlier.files[earlier.written]
    else:
        replies = _written_by_base(experiment, tasks, source.max_tokens)
        path, digest = experiment.record.store("transcripts", ".jsonl", replies)
    transcripts = read_transcripts(experiment.workspace.checked(path, digest))
    return Corpus(_calls(experiment, transcripts), of_tasks(tasks), key, {path: digest})


def _calls(experiment: Experiment[EditEntry], transcripts: list[Transcript]) -> list[Call]:
    tokens = experiment.tokens
    return [call for transcript in transcripts for call in tokens.calls(transcript)]


def _written_by_base(experiment: Experiment[EditEntry], tasks: list[Task], budget: int) -> bytes:
    from editledger.execution.local import Local

    backend = Local(experiment.engine, champion(experiment), {"reference": {}})
    experiment.runtime.tell("Writing transcripts")
    prompts = backend.tokens.prompts(tasks)
    requests = [Request(prompt, task.max_tokens or budget) for task, prompt in zip(tasks, prompts, strict=True)]
    return json_lines(
        {"task": task.id, "prompt_ids": prompt, "reply_ids": reply}
        for task, prompt, [reply] in zip(tasks, prompts, backend.generate(["reference"], requests, 0), strict=True)
    )
