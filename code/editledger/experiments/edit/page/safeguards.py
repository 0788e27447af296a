"""The story of a stage's guardrails and placebos."""

from functools import partial

from editledger.experiments.edit.rules.version2.race import DECISIVE, is_matched
from editledger.experiments.edit.schema import DRIFT, TEXT
from editledger.pages.blocks import Block, Figure, Line, Span, Table, Text
from editledger.pages.words import NONE, count, fixed, mark, number, percent, signed
from editledger.record.files import Json
from editledger.schema.measures import Measure, Measures

_ABOUT = {TEXT: "ordinary text", DRIFT: "ordinary text, against the unedited base"}


def _named(guardrail: str) -> Line:
    return [guardrail, Span(f" {_ABOUT[guardrail]}", "quiet")] if guardrail in _ABOUT else guardrail


def _amount(guardrail: Json, value: float | None, sign: str = "+") -> str:
    if guardrail["metric"] == "solved" and value is not None:
        return f"{number(100 * value, sign)} points"
    return percent(value, sign) if guardrail["metric"] == "perplexity" else number(value, sign)


def _change(guardrail: Json, measures: Measures) -> str:
    change = measures.get(f"guardrail.{guardrail['name']}")
    return _amount(guardrail, change.value) if change else NONE


def _tolerated(guardrail: Json) -> float:
    return float(guardrail["margin"] if guardrail["better"] == "lower" else -guardrail["margin"])


def in_short(guardrail: Json, measures: Measures) -> str:
    name, metric = guardrail["name"], guardrail["metric"]
    what = f"{metric} on {_ABOUT.get(name, name)}" if metric != "solved" else f"{name} tasks solved"
    change = measures.get(f"guardrail.{name}")
    if not change:
        return f"{what} not measured"

    shown = partial(_amount, guardrail)
    moved = shown(change.value) if change.value else "unchanged"
    if guardrail["outcome"] == "not shown":
        moved += f", and at worst {shown(guardrail['worst'])}"
    return f"{what} {moved} (limit {shown(_tolerated(guardrail))})"


def bad_news(measures: Measures, details: Json) -> list[str]:
    """Sentences for the headline."""
    said = []
    for guardrail in details.get("guardrails", ()):
        name, margin = guardrail["name"], _amount(guardrail, guardrail["margin"], "")
        moved = f"{guardrail['metric']} moved by {_change(guardrail, measures)}"
        if guardrail["outcome"] == "fails":
            said.append(f"The guardrail {name} fails: {moved}, where {margin} is tolerated.")
        elif guardrail["outcome"] == "not shown":
            worst, tasks = _amount(guardrail, guardrail["worst"]), count(guardrail["tasks"], "task")
            said.append(f"The guardrail {name} is not shown to hold: {moved}, and {tasks} cannot rule out {worst}.")
        elif guardrail["outcome"] == "not measured":
            said.append(f"The guardrail {name} could not be measured.")
    level = [lane for lane in details.get("race", ()) if lane["lead"] <= 0]
    if level:
        said.append(f"Of {count(len(details['race']), 'placebo')}, {len(level)} did as well or better.")
    dose = measures.get("edit.dose", Measure(0)).value
    unmatched = [
        lane for lane in details.get("race", ()) if not is_matched(measures[f"{lane['arm']}.dose"].value, dose)
    ]
    if unmatched:
        said.append(f"{count(len(unmatched), 'placebo')} could not be brought to the edit's dose.")
    return said


def guardrails(measures: Measures, details: Json) -> list[Block]:
    judged = details.get("guardrails")
    if not judged:
        return []
    rows: list[list[Line]] = [
        [
            _named(own["name"]),
            mark(own["outcome"]),
            own["metric"],
            number(own["tasks"]),
            _change(own, measures),
            _amount(own, own["worst"]),
            _amount(own, _tolerated(own)),
        ]
        for own in judged
    ]
    key = "A guardrail holds if the worst change that a one-sided test at 5% cannot rule out is within its margin."
    reasons = [f"{own['name']}: {own['reason']}" for own in judged if own["reason"]]
    table = Table(["guardrail", "outcome", "metric", "tasks", "change", "at worst", "margin"], rows)
    plotted = [
        {
            "label": own["name"],
            "value": measures[f"guardrail.{own['name']}"].value / _tolerated(own),
            "worst": own["worst"] / _tolerated(own),
            "holds": own["outcome"] == "holds",
        }
        for own in judged
        if own["worst"] is not None
    ]
    if "looks" not in details and [own["outcome"] for own in judged] == ["holds"]:
        plotted = []  # a screen's one sound guardrail is a row, and most pages need no more
    caption = "The dot is the change measured. Its line runs on to the worst change that is not ruled out."
    return [
        Text("Guardrails", "heading"),
        Figure("margins", {"rows": plotted}, caption, table, keyed=True) if plotted else table,
        Text(" ".join([key, *reasons]), "aside"),
    ]


def race_sentence(measures: Measures, details: Json) -> str:
    lanes = details.get("race")
    if not lanes:
        return ""
    gains = [measures[f"{lane['arm']}.gain"].value for lane in lanes]
    doses = [measures[f"{lane['arm']}.dose"].value for lane in lanes]
    return (
        f"Its gain was {signed(measures['gain'].value)}, where {count(len(lanes), 'placebo')} had {signed(min(gains))} "
        f"to {signed(max(gains))} (placebo p {number(measures['placebo_p'].value)}). Its dose was "
        f"{number(measures['edit.dose'].value)} nats, and theirs {number(min(doses))} to {number(max(doses))}."
    )


def race(measures: Measures, details: Json) -> list[Block]:
    lanes = details.get("race")
    if not lanes:
        return []

    def dose_and_gain(arm: str) -> list[Line]:
        gain = measures["gain" if arm == "edit" else f"{arm}.gain"]
        return [number(measures[f"{arm}.dose"].value), signed(gain.value)]

    rows: list[list[Line]] = [[Span("edit", "strong"), *dose_and_gain("edit"), "", "", "", ""]]
    for lane in sorted(lanes, key=lambda lane: lane["z"]):
        standing: list[Line] = [
            number(lane["tasks"]),
            signed(lane["lead"]),
            fixed(lane["z"], "+", 2),
            mark(lane["fate"]),
        ]
        rows.append([lane["arm"], *dose_and_gain(lane["arm"]), *standing])
    controls = [arm.removesuffix(".dose") for arm in measures if arm.startswith("control") and arm.endswith(".dose")]
    rows += [[arm, *dose_and_gain(arm), "", "", "", ""] for arm in controls]
    key = (
        "A placebo is an edit of the same form and dose with no hypothesis behind it. Dose is the mean KL from the "
        "reference, in nats. Gains are on the tasks where the edit beat the references. A placebo then runs on until "
        "the edit leads it by two standard errors, or the tasks end. Placebo p is the edit's rank, as a share."
    )
    table = Table(["arm", "dose", "gain", "tasks run", "edit's lead", "z", "outcome"], rows)
    leads = sorted((lane["z"], lane["fate"] == "beaten") for lane in lanes)
    caption = "Each placebo's race. A circle was beaten: at the dashed line, or by any lead once the tasks ran out."
    return [
        Text("Placebos", "heading"),
        Text(race_sentence(measures, details)),
        Figure("race", {"leads": leads, "decisive": DECISIVE}, caption, table, brief=False),
        Text(key, "aside"),
    ]
