"""A shard's tasks put to every arm, and the outcome of each."""

from collections.abc import Iterator, Sequence

from editledger.errors import BadInput
from editledger.execution.backend import Backend
from editledger.execution.trial import Trial
from editledger.formats.functions import load_function
from editledger.formats.replies import ends_opening_a_thought
from editledger.formats.tasks import Task
from editledger.models.positions import Reader
from editledger.models.tokens import Request, Tokens
from editledger.record.files import Json
from editledger.schema.tasks import BEHAVIOURS, TaskSettings
from editledger.scoring.checks import check_budget, check_solvable, is_marked
from editledger.scoring.scorers import BUILT_IN, Mark, mark, own_mark

_OPENING_TOKENS = 16
"""A template that opens the thought does so within the prompt's last few tokens."""


def check_tasks(stage: TaskSettings, tasks: Sequence[Task], *, judged_by: str = "solved") -> None:
    """Refuse at the freeze what could only fail in the run. `stage` is a stage or a guardrail."""
    server, harness = getattr(stage, "server", None), getattr(stage, "harness", None)
    file = getattr(stage, "tasks", None) or "the file"
    if server and server.kind == "llama.cpp":
        if harness and "{extra_body}" not in " ".join(harness.command):
            raise BadInput(
                "llama.cpp chooses no adapter by a model's name. "
                "Put {extra_body} in the harness's command, and have it add those fields to every request."
            )
        if not harness and tasks[0].kind in ("choice", "text"):
            raise BadInput(
                f"llama.cpp's server cannot score given text, so it cannot run the {tasks[0].kind} tasks in {file}. "
                "Run them locally or on vLLM."
            )
    if harness:
        return
    check_solvable(tasks, stage.scorer, file, judged_by)
    if judged_by == "solved" and tasks[0].kind == "generation":
        for task in tasks:
            check_budget(task, task.scorer or stage.scorer, task.max_tokens or stage.max_tokens)


def check_prompts(stage: TaskSettings, tasks: Sequence[Task], tokens: Tokens) -> int:
    """Refuse what the base cannot read, and give the most tokens of any task with its reply."""
    if tasks[0].kind in ("choice", "text"):
        scored = tokens.choices(tasks) if tasks[0].kind == "choice" else tokens.texts(tasks)
        tokens.admit(ids for ids, _ in scored)
        return max(len(ids) for ids, _ in scored)
    longest = 0
    for task, prompt in zip(tasks, tokens.prompts(tasks, stage.chat), strict=True):
        budget = task.max_tokens or stage.max_tokens
        tokens.admit([prompt], budget - 1)
        longest = max(longest, len(prompt) + budget)
    return longest


def behaviours_of(stage: TaskSettings, tasks: Sequence[Task]) -> list[str]:
    """The built-in behaviours that the rows of these tasks will carry."""
    kind = "outside" if getattr(stage, "harness", None) else tasks[0].kind
    unmarked = kind == "generation" and not is_marked(tasks[0], stage.scorer)
    return [name for name in BEHAVIOURS[kind] if not (unmarked and name == "correct")]


def run_shard(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> list[Json]:
    """One row for each task, arm and sample."""
    rows = {"choice": _choices, "text": _texts}.get(tasks[0].kind, _replies)
    return list(rows(backend, trial, tasks, arms))


def _replies(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Json]:
    stage, tokens = trial.stage, backend.tokens
    own_scorer = load_function(stage.scorer, trial.scorer_source) if trial.scorer_source else None
    reader = Reader(trial.protocol, tokens)
    asked = []
    for task, prompt in zip(tasks, tokens.prompts(tasks, stage.chat), strict=True):
        for sample in range(stage.samples):
            seeds = [trial.seed(task, sample, arm) for arm in arms]
            asked.append((task, sample, Request(prompt, task.max_tokens or stage.max_tokens, seeds)))
    replies = backend.generate(arms, [request for _, _, request in asked], stage.temperature)

    for (task, sample, request), by_arm in zip(asked, replies, strict=True):
        scorer = task.scorer or stage.scorer
        thinking = ends_opening_a_thought(tokens.decode(request.prompt[-_OPENING_TOKENS:]))
        for arm, seed, reply in zip(arms, request.seeds, by_arm, strict=True):
            closed = bool(reply) and reply[-1] in tokens.stops
            said = reply[:-1] if closed else reply
            text = tokens.decode(said)
            row: Json = {"task": task.id, "arm": arm, "sample": sample, "reply": text}
            if stage.temperature:
                row["seed"] = seed
            behaviours: Json = {"tokens": len(reply), "closed": int(closed), "cap_hit": int(not closed)}
            behaviours |= reader.counts(request.prompt, said)
            if is_marked(task, stage.scorer):
                if own_scorer and scorer not in BUILT_IN:
                    marked = own_mark(own_scorer, task, text, trial.protocol.count)
                else:
                    marked = mark(scorer, task, text, thinking)
                row |= _result(marked, closed, must_close=scorer == "closed-contains")
                behaviours |= {"correct": marked.correct} | marked.behaviours
            yield row | {"behaviours": behaviours}


def _result(marked: Mark, closed: bool, *, must_close: bool) -> Json:
    if marked.correct and (closed or not must_close):
        return {"solved": marked.correct}
    if marked.error:
        return {"solved": 0.0, "unsolved": "error"}
    return {"solved": 0.0, "unsolved": "wrong" if closed else "over budget"}


def _choices(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Json]:
    scores = iter(backend.score(arms, backend.tokens.choices(tasks)))
    for task in tasks:
        by_choice = [next(scores).sum(1).tolist() for _ in task.choices]
        for arm, sums in zip(arms, zip(*by_choice, strict=True), strict=True):
            # A published item may list its right choice twice, and the twin is no rival.
            right = task.choices[task.correct]
            rivals = [value for choice, value in zip(task.choices, sums, strict=True) if choice != right]
            margin = sums[task.correct] - max(rivals)
            yield {
                "task": task.id,
                "arm": arm,
                "sample": 0,
                "solved": float(margin > 0),
                "reply": task.choices[sums.index(max(sums))],
                "log_probs": [round(value, 5) for value in sums],
                "behaviours": {"margin": round(margin, 5), "logp": round(sums[task.correct], 5)},
            }


def _texts(backend: Backend, trial: Trial, tasks: Sequence[Task], arms: Sequence[str]) -> Iterator[Json]:
    for task, scores in zip(tasks, backend.score(arms, backend.tokens.texts(tasks)), strict=True):
        count = scores.shape[1]
        for arm, logp in zip(arms, scores.sum(1, dtype="float64").tolist(), strict=True):
            behaviours = {"logp": round(logp, 5), "loss": round(-logp / count, 7), "tokens": count}
            yield {"task": task.id, "arm": arm, "sample": 0, "behaviours": behaviours}
