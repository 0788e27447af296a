"""The story of a search: gain against dose."""

from collections.abc import Sequence

from editledger.experiments.edit.search.trade_off import frontier, recommended
from editledger.pages.blocks import Block, Figure, Line, Span, Table, Text
from editledger.pages.words import NONE, count, number, percent, signed
from editledger.record.files import Json
from editledger.record.values import SearchTrial

_SHOWN = 12
"""A longer table of settings is folded away."""


def of_record(searches: Sequence[Json]) -> list[Block]:
    """The latest search, from each of its batches."""
    if not searches:
        return []
    last = searches[-1]
    trials = [trial for batch in searches if batch["inputs"] == last["inputs"] for trial in batch["trials"]]
    tried = sum(len(batch["trials"]) for batch in searches)
    return search(trials, tried, last["metric"], last["development_tasks"])


def search(trials: Sequence[SearchTrial], tried: int, metric: str, tasks: int) -> list[Block]:
    best, front = recommended(trials), frontier(trials)
    said = f"{count(len(trials), 'setting')} tried on {count(tasks, 'development task')}"
    said += "." if tried == len(trials) else f", and {tried} in all of this entry's searches."
    if best:
        said += f" Recommended: {_settings(best)}. Its gain of {signed(best['gain'])} was picked as the best of many,"
        said += " so expect less on fresh tasks."
    else:
        said += " None gained while it kept within the limits."

    guardrails = list(dict.fromkeys(name for trial in trials for name in trial["guardrails"]))
    rows: list[list[Line]] = []
    for trial in sorted(trials, key=lambda trial: trial["dose"] or 0):
        changes = [_change(name, trial) for name in guardrails]
        figures = [number(trial["dose"]), signed(trial["gain"]), *changes]
        rows.append([str(trial["number"]), _settings(trial), *figures, _remark(trial, best, front)])
    table = Table(["", "setting", "dose", "gain", *guardrails, ""], rows)
    data = {
        "metric": metric,
        "points": [(own["dose"], own["gain"], bool(own["broke"])) for own in trials if own["gain"] is not None],
        "frontier": [(str(own["number"]) if own is best else "", own["dose"], own["gain"]) for own in front],
    }
    caption = "Gain against dose. The line joins the best settings, and the ring is the recommended one."
    caption += " A cross broke a guardrail."
    key = "The dose is the mean KL on ordinary text. A dash marks what was not measured, since it could not matter."
    return [Text(said), Figure("gain_by_dose", data, caption, table, keyed=len(rows) <= _SHOWN), Text(key, "aside")]


def _settings(trial: SearchTrial) -> str:
    return ", ".join(f"{key} {value}" for key, value in trial["settings"].items())


def _change(guardrail: str, trial: SearchTrial) -> str:
    change = trial["guardrails"].get(guardrail)
    if change is None:
        return NONE
    return percent(change, "+") if guardrail == "text" else signed(change)


def _remark(trial: SearchTrial, best: SearchTrial | None, front: Sequence[SearchTrial]) -> Line:
    if trial["broke"] == ["fit"] and trial["dose"] is None:
        return "cannot be fitted"
    if trial["broke"]:
        return f"breaks {', '.join(trial['broke'])}"
    if trial is best:
        return Span("recommended", "strong")
    return "best at its dose" if trial in front else ""
