"""What `editledger tasks` shows: how a file is read, and its first tasks."""

from editledger.formats.tasks.report import ReadTask, TaskFile
from editledger.pages.blocks import Block, Facts, Items, Line, Span, Text, one_line

_EXAMPLES = 3
_LONGEST = 400  # characters


def preview(result: TaskFile) -> list[Block]:
    facts: list[tuple[str, Line]] = [("Tasks", f"{result.count:,}"), ("Kind", result.kind), ("Shape", result.shape)]
    if result.scorer:
        facts.append(("Scorer", result.scorer))
    examples = result.tasks[:_EXAMPLES]
    if result.solved is not None:
        facts.append(("Solved", f"{result.solved:,g} of {result.count:,}"))
        # Some of each mark, since a wrong scorer shows in either.
        solved = [task for task in result.tasks if task.solved]
        unsolved = [task for task in result.tasks if not task.solved]
        examples = solved[:_EXAMPLES] + unsolved[:_EXAMPLES]

    blocks: list[Block] = [Text(result.file, "heading"), Facts(facts)]
    if result.remarks:
        blocks.append(Items(result.remarks))
    for task in examples:
        blocks.append(Facts(_described(task)))
    if len(examples) < result.count:
        blocks.append(Text(f"{result.count - len(examples):,} more are not shown. --json lists them all.", "aside"))
    return blocks


def _described(task: ReadTask) -> list[tuple[str, Line]]:
    rows: list[tuple[str, Line]] = [("Task", Span(one_line(task.id), "strong"))]
    if task.prompt:
        rows.append(("Prompt", _short(task.prompt)))
    rows += [(message["role"].capitalize(), _short(message["content"])) for message in task.messages or ()]
    rows += [("Answer", _short(answer)) for answer in task.answers or ()]
    for index, choice in enumerate(task.choices or ()):
        rows.append(("Right" if index == task.correct else "Wrong", _short(choice)))
    if task.continuation:
        rows.append(("Scored text", _short(task.continuation)))
    if task.reply is not None:
        rows.append(("Reply", _short(task.reply)))
        rows.append(("Marked", Span("solved", "good") if task.solved else Span("unsolved", "bad")))
    return rows


def _short(text: str) -> str:
    """Both ends, since a reply's answer comes last."""
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"
    return one_line(text)
