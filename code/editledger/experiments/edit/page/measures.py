"""The story of a stage's measures: its verdict, arms and behaviours. `compare` tells it with no ledger."""

from collections.abc import Sequence

from editledger.experiments.edit.page import safeguards
from editledger.experiments.edit.page.breakdowns import breakdowns, parts_of
from editledger.experiments.edit.rules.version1 import _SUMMED
from editledger.pages.blocks import Block, Facts, Fold, Line, Span, Table, Text, spans
from editledger.pages.words import NONE, bounds, count, interval, labelled, number, signed
from editledger.record.files import Json
from editledger.record.view import Recount
from editledger.schema.arms import with_role
from editledger.schema.measures import Measure, Measures

_ARMS = (
    "An arm is one version of the model. A reference has no edit, and a second shows how far two runs differ. "
    "A control has a random change of the edit's size. A gain is against the references."
)
_FLIPS = "the chance of so uneven a split, if neither were better"
_DIRECTION = "the chance that one more control would gain as much"


def in_tasks(details: Json) -> bool:
    """Whether a gain is a number of tasks. Rules 1 knew no other."""
    return (details.get("metric", "solved"), details.get("better", "higher")) == ("solved", "higher")


def interval_of(gain: Measure, details: Json) -> str:
    return interval(gain) if in_tasks(details) and (gain.high or 0) - (gain.low or 0) >= 1 else bounds(gain)


def amount(gain: Measure, details: Json) -> str:
    unit = f"in {details.get('metric')}, summed over the tasks"
    if in_tasks(details):
        unit = "task" if abs(gain.value) == 1 else "tasks"
    return f"{signed(gain.value)} {unit} (95% interval {interval_of(gain, details)})"


def gain_sentence(measures: Measures, details: Json, against: str = "") -> str:
    gain, tasks = measures["gain"], measures["tasks"].value
    if not against:
        against = "the references" if "reference_disagreement" in measures else "the reference"
    if in_tasks(details):
        moved = "as many as"
        if gain.value:
            moved = f"{number(abs(gain.value))} {'more' if gain.value > 0 else 'fewer'} than"
        spread = interval_of(gain, details)
        return f"Of {count(tasks, 'task')}, the edit solved {moved} {against} (95% interval {spread})."
    sign = 1 if details["better"] == "higher" else -1
    low, high = sorted(sign * (end or 0) / tasks for end in (gain.low, gain.high))
    return (
        f"On {count(tasks, 'task')}, the edit moved {details['metric']} by {signed(sign * gain.value / tasks)} a task "
        f"against {against} (95% interval {signed(low)} to {signed(high)}), where {details['better']} is better."
    )


def untouched_sentence(measures: Measures, details: Json) -> str:
    """Empty unless the stage holds tasks that the edit was tuned on."""
    total = measures["tasks"].value
    touched = total - measures.get("untouched_tasks", Measure(total)).value
    if not touched:
        return ""
    if touched == total:
        return "The edit was tuned on every one of these tasks, so none of the gain is held out."
    return (
        f"The edit was tuned on {number(touched)} of these tasks. On the other {number(total - touched)}, "
        f"untouched, its gain is {amount(measures['untouched_gain'], details)}."
    )


def errors_sentence(measures: Measures, arms: Sequence[str]) -> str:
    """Empty unless the edit and the references differ in their errors."""
    counts = {arm: measures[f"{arm}.errors"].value for arm in arms if f"{arm}.errors" in measures}
    references = [counts[arm] for arm in with_role("reference", counts)]
    if not references or set(references) == {counts["edit"]}:
        return ""
    return (
        f"The edit had {count(counts['edit'], 'error')}, and the references {' and '.join(map(number, references))}. "
        "A task with an error counts as failed."
    )


def judgement(
    verdict: str,
    labels: list[str],
    rule: str,
    measures: Measures,
    arms: Sequence[str],
    details: Json,
    recount: Recount | None = None,
) -> list[Block]:
    recount = recount or Recount()
    axis = "tasks gained" if in_tasks(details) else f"summed gain in {details['metric']}"
    headline = [
        gain_sentence(measures, details),
        *safeguards.bad_news(measures, details),
        errors_sentence(measures, arms),
    ]
    return [
        Text([*spans(labelled(verdict, labels)), " · ", " ".join(filter(None, headline))]),
        Text(rule, "aside"),
        _arms(measures, arms, details, recount.aggregates),
        Text(_ARMS, "aside"),
        _checks(measures, details),
        *safeguards.guardrails(measures, details),
        *safeguards.race(measures, details),
        *breakdowns(parts_of(measures, details, recount), axis, recorded=not recount.by),
        *_changes(measures),
    ]


def _arms(measures: Measures, arms: Sequence[str], details: Json, declared: dict[str, str]) -> Table:
    parts = (name.partition(".") for name in measures)
    columns = dict.fromkeys(column for arm, _, column in parts if arm in arms)
    first = ["solved"] if "solved" in columns else []
    behaviours = [column for column in columns if column not in ("solved", "gain", "dose")]

    def values(arm: str, names: list[str]) -> list[str]:
        return [number(measures[f"{arm}.{name}"].value) if f"{arm}.{name}" in measures else NONE for name in names]

    rows = []
    for arm in arms:
        gain = measures.get("gain" if arm == "edit" else f"{arm}.gain")
        gained = [signed(gain.value), interval_of(gain, details)] if gain else ["", ""]
        cells = [arm, *values(arm, first), *gained, *values(arm, behaviours)]
        rows.append([Span(cell, "strong" if arm == "edit" else "") for cell in cells])
    aggregates = {name: "sum" if name in _SUMMED else "mean" for name in behaviours} | declared
    return Table(
        ["arm", *first, "gain", "95% interval", *(f"{name} ({aggregates[name]})" for name in behaviours)], rows
    )


def _checks(measures: Measures, details: Json) -> Facts:
    value = {name: number(measure.value) for name, measure in measures.items()}
    better, worse = ("won", "lost") if in_tasks(details) else ("better", "worse")
    flips = f"{value['edit_only']} {better} and {value['reference_only']} {worse} against the first reference"
    rows: list[tuple[str, Line]] = [("Flips", f"{flips}; exact p {value['exact_p']}, {_FLIPS}")]
    if "reference_disagreement" in measures:
        differ = count(measures["reference_disagreement"].value, "task")
        rows.append(("Noise", f"the two identical references differ on {differ}"))
    if "over_controls" in measures:
        direction = f"; direction p {value['direction_p']}, {_DIRECTION}" if "direction_p" in value else ""
        rows.append(("Over controls", amount(measures["over_controls"], details) + direction))
    untouched = untouched_sentence(measures, details)
    if untouched:
        rows.append(("Overlap", untouched))
    return Facts(rows)


def _changes(measures: Measures) -> list[Block]:
    changes = {name.removeprefix("change."): own for name, own in measures.items() if name.startswith("change.")}
    rows = [[name, signed(change.value), bounds(change)] for name, change in changes.items()]
    table = Table(["behaviour", "mean change a task", "95% interval"], rows)
    return [Fold("Each behaviour, the edit minus the references", [table])] if rows else []
