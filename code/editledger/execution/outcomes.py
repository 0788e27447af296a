"""A shard's tasks put to every arm, and the outcome of each."""

from collections.abc import Iterator, Sequence

from editledger.errors import BadInput, suggest
from editledger.execution.backend import Backend
from editledger.execution.trial import Trial
from editledger.formats.functions import load_function
from editledger.formats.tasks import Task
from editledger.models.positions import Reader
from editledger.models.tokens import Request, Tokens
from editledger.record.files import Json
from editledger.schema.stage import Stage
from editledger.scoring.scorers import BUILT_IN, as_scores


def check_tasks(stage: Stage, tasks: Sequence[Task]) -> None:
    """Refuse at the freeze what could only fail in the run."""
    if stage.server and stage.server.kind == "llama.cpp":
        if stage.harness and "{extra_body}" not in " ".join(stage.harness.command):
            raise BadInput(
                "llama.cpp chooses no adapter by a model's name. "
                "Put {extra_body} in the harness's command, and have it add those fields to every request."
            )
        if not stage.harness and tasks[0].kind == "choice":
            raise BadInput(
                f"llama.cpp's server cannot score given text, so it cannot run the choice tasks in {stage.tasks}. "
                "Run them locally or on vLLM."
            )
    for task in tasks if not stage.harness else ():
        if task.kind == "generation":
            if task.scorer and task.scorer not in BUILT_IN:
                raise BadInput(f"Task {task.id} names the scorer {task.scorer!r}. {suggest(task.scorer, BUILT_IN)}")
            if not task.answers and (task.scorer or stage.scorer) in BUILT_IN:
                raise BadInput(f"Task {task.id} in {stage.tasks} has no `answers`, so it could never be solved.")


def check_prompts(stage: Stage, tasks: Sequence[Task], tokens: Tokens) -> None:
    if tasks[0].kind == "choice":
        tokens.admit(ids for ids, _ in tokens.choices(tasks))
    else:
        for task, prompt in zip(tasks, tokens.prompts(tasks, stage.chat), strict=True):
            tokens.admit([prompt], (task.max_tokens or stage.max_tokens) - 1)


def run_shard(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> list[Json]:
    """One row for each task, arm and sample."""
    rows = _choices if tasks[0].kind == "choice" else _replies
    return list(rows(backend, trial, tasks, arms))


def _replies(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Json]:
    stage, tokens = trial.stage, backend.tokens
    scorers = BUILT_IN | (
        {stage.scorer: load_function(stage.scorer, trial.scorer_source)} if trial.scorer_source else {}
    )
    reader = Reader(trial.protocol, tokens)
    asked = [
        (
            task,
            sample,
            Request(prompt, task.max_tokens or stage.max_tokens, [trial.seed(task, sample, arm) for arm in arms]),
        )
        for task, prompt in zip(tasks, tokens.prompts(tasks, stage.chat), strict=True)
        for sample in range(stage.samples)
    ]
    replies = backend.generate(arms, [request for _, _, request in asked], stage.temperature)
    for (task, sample, request), by_arm in zip(asked, replies, strict=True):
        scorer = task.scorer or stage.scorer
        for arm, seed, reply in zip(arms, request.seeds, by_arm, strict=True):
            closed = bool(reply) and reply[-1] in tokens.stops
            text = tokens.decode(said := reply[:-1] if closed else reply)
            scores = as_scores(scorers[scorer](task, text), task)
            correct = scores.pop("solved")
            behaviours = {
                "tokens": len(reply),
                "closed": int(closed),
                "correct": correct,
                "cap_hit": int(not closed),
            }
            yield {
                "task": task.id,
                "arm": arm,
                "sample": sample,
                "solved": correct if closed or scorer != "closed-contains" else 0.0,
                "reply": text,
                **({"seed": seed} if stage.temperature else {}),
                "behaviours": behaviours | reader.counts(request.prompt, said) | scores,
            }


def _choices(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Json]:
    scores = iter(backend.score(arms, backend.tokens.choices(tasks)))
    for task in tasks:
        for arm, sums in zip(
            arms, zip(*(next(scores).sum(1).tolist() for _ in task.choices), strict=True), strict=True
        ):
            margin = sums[task.correct] - max(value for i, value in enumerate(sums) if i != task.correct)
            yield {
                "task": task.id,
                "arm": arm,
                "sample": 0,
                "solved": float(margin > 0),
                "reply": task.choices[sums.index(max(sums))],
                "log_probs": [round(value, 5) for value in sums],
                "behaviours": {"margin": round(margin, 5)},
            }
