"""Tasks that no reply could solve, found before anything runs."""

from collections.abc import Sequence

from editledger.errors import BadInput
from editledger.formats.messages import require_content
from editledger.formats.tasks import Task
from editledger.scoring.scorers import BUILT_IN, check_answers


def is_marked(task: Task, scorer: str) -> bool:
    """Whether a generation task's replies are solved or unsolved. An author's scorer needs no answers."""
    return bool(task.answers) or (task.scorer or scorer) not in BUILT_IN


def check_solvable(tasks: Sequence[Task], scorer: str, file: str, judged_by: str = "solved") -> None:
    kind = tasks[0].kind
    if kind == "text" and judged_by == "solved":
        raise BadInput(
            f"The tasks in {file} are texts to score, which are neither solved nor unsolved. "
            'Set metric = "loss" and better = "lower", or name a question with columns = { prompt = "..." }.'
        )
    if kind == "choice":
        for task in tasks:
            if len(set(task.choices)) < 2:
                raise BadInput(f"Task {task.id} in {file} has no two different choices. Remove it.")
    if kind != "generation":
        return

    for task in tasks:
        if task.messages:
            _check_messages(task, file)
        if task.scorer or (task.answers and scorer in BUILT_IN):
            check_answers(task, task.scorer or scorer)
    unmarked = [task for task in tasks if not is_marked(task, scorer)]
    if unmarked and (judged_by == "solved" or len(unmarked) < len(tasks)):
        raise BadInput(
            f"Task {unmarked[0].id} in {file} has no `answers`, so it could never be solved. "
            'Add them, or name their column with columns = { answers = "..." }. '
            'A file with no answers at all can be judged by a behaviour, as in metric = "tokens".'
        )


def _check_messages(task: Task, file: str) -> None:
    messages = task.messages or ()
    require_content(f"Task {task.id} in {file}", messages)
    if messages[-1]["role"] == "assistant":
        raise BadInput(
            f"Task {task.id} in {file} ends with the assistant's turn, so the model would be shown its reply. "
            "Remove that turn, and give the answer as `answers`."
        )


def check_budget(task: Task, scorer: str, budget: int) -> None:
    """A word takes a token or more, so a reply cannot quote an answer of more words than its budget."""
    if not task.answers or scorer not in ("contains", "closed-contains", "exact", "contains-all"):
        return
    words = min(len(answer.split()) for answer in task.answers)
    if words > budget:
        raise BadInput(
            f"Task {task.id} could never be solved: its answer has {words} words, and a reply at most {budget} tokens. "
            "Give the final answer alone, or raise `max_tokens`."
        )
