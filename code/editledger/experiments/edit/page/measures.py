"""The story of a stage's measures: its verdict, arms and behaviours. `compare` tells it with no ledger."""

from collections.abc import Sequence

from editledger.pages.blocks import Block, Facts, Line, Span, Table, Text, spans
from editledger.pages.words import NONE, count, interval, labelled, number, signed
from editledger.schema.measures import Measure, Measures


def tasks(gain: Measure) -> str:
    return f"{signed(gain.value)} task{'s' * (abs(gain.value) != 1)} (95% interval {interval(gain)})"


def gain_sentence(measures: Measures) -> str:
    gain = measures["gain"]
    against = "the references" if "reference2.solved" in measures else "the reference"
    moved = f"{number(abs(gain.value))} {'more' if gain.value > 0 else 'fewer'} than" if gain.value else "as many as"
    total = count(measures["tasks"].value, "task")
    return f"Of {total}, the edit solved {moved} {against} (95% interval {interval(gain)})."


def untouched_sentence(measures: Measures) -> str:
    """Empty unless the stage holds tasks that the edit was tuned on."""
    total = measures["tasks"].value
    if not (touched := total - measures.get("untouched_tasks", Measure(total)).value):
        return ""
    if touched == total:
        return "The edit was tuned on every one of these tasks, so none of the gain is held out."
    return (
        f"The edit was tuned on {number(touched)} of these tasks. On the other {number(total - touched)}, "
        f"untouched, its gain is {tasks(measures['untouched_gain'])}."
    )


def judgement(verdict: str, labels: list[str], rule: str, measures: Measures, arms: Sequence[str]) -> list[Block]:
    return [
        Text([*spans(labelled(verdict, labels)), " · ", gain_sentence(measures)]),
        Text(rule, "aside"),
        _arms(measures, arms),
        _checks(measures),
    ]


def _arms(measures: Measures, arms: Sequence[str]) -> Table:
    columns = dict.fromkeys(name.partition(".")[2] for name in measures if "." in name)
    behaviours = [column for column in columns if column not in ("solved", "gain")]

    def value(name: str) -> str:
        return number(measures[name].value) if name in measures else NONE

    rows = []
    for arm in arms:
        gain = measures.get("gain" if arm == "edit" else f"{arm}.gain")
        cells = [arm, value(f"{arm}.solved"), *((signed(gain.value), interval(gain)) if gain else ("", ""))]
        cells += [value(f"{arm}.{behaviour}") for behaviour in behaviours]
        rows.append([Span(cell, "strong" if arm == "edit" else "") for cell in cells])
    return Table(["arm", "solved", "gain", "95% interval", *behaviours], rows)


def _checks(measures: Measures) -> Facts:
    value = {name: number(measure.value) for name, measure in measures.items()}
    flips = f"{value['edit_only']} won and {value['reference_only']} lost against the first reference"
    rows: list[tuple[str, Line]] = [("Flips", f"{flips}; exact p {value['exact_p']}")]
    if differ := measures.get("reference_disagreement"):
        rows.append(("Noise", f"the two identical references differ on {count(differ.value, 'task')}"))
    if over := measures.get("over_controls"):
        direction = f"; direction p {value['direction_p']}" if "direction_p" in value else ""
        rows.append(("Over controls", tasks(over) + direction))
    if untouched := untouched_sentence(measures):
        rows.append(("Overlap", untouched))
    return Facts(rows)
