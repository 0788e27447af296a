"""The story of the whole ledger, for the site's index."""

from dataclasses import dataclass, field

from editledger.pages.blocks import Block, Figure, Line, Section, Span, Table, Text
from editledger.pages.runs import TITLES
from editledger.pages.teller import Teller
from editledger.pages.words import (
    NONE,
    bounds,
    code,
    count,
    entry_link,
    interval,
    joined,
    labelled,
    mark,
    number,
    percent,
    signed,
)
from editledger.record.overview import Champion, EvaluationSet, Overview
from editledger.record.view import View
from editledger.schema.measures import Measure

_PLOTTED = 16


@dataclass
class Listing:
    """One row of the list of entries."""

    name: str
    title: str
    verdict: str
    shown: Line
    result: str = ""
    state: str = ""
    author: str = ""
    model: str = ""
    time: str = ""
    summary: list[tuple[str, Line]] = field(default_factory=list)
    """What it shows beside another entry."""


def listing(view: View, teller: Teller) -> Listing:
    verdict, labels = view.verdict or view.state, view.labels
    if view.problems:
        verdict, labels = "fails verification", []
    elif view.mistake:
        labels = ["entry.toml is not valid"]
    run = view.decisive()
    result = teller.result(run) if run and not view.problems else ""
    time = view.timeline[-1].time if view.timeline else ""
    shown = labelled(verdict, labels)
    state = "" if view.problems else view.state
    summary: list[tuple[str, Line]] = []
    if view.spec and not (view.problems or view.mistake):
        summary = [("", teller.finding(run) if run else ""), *teller.brief(view, run)]
    title = view.title or view.name
    return Listing(view.name, title, verdict, shown, result, state, view.author, view.model, time, summary)


def sections(ledger: Overview) -> list[Section]:
    found = [
        Section("Champions", _champions(ledger.champions)),
        Section("Queue", _queue(ledger)),
        Section("Gains", _gains(ledger.sets)),
        Section("Lineage", _lineage(ledger)),
        Section("Calibration", _calibration(ledger)),
        Section("Fresh tasks", _pools(ledger)),
    ]
    return [section for section in found if section.blocks]


def _link(name: str) -> Span:
    return entry_link(name, "entries/")


def _interval(gain: Measure, among: EvaluationSet) -> str:
    return interval(gain) if among.metric == "solved" else bounds(gain)


def _gains(sets: list[EvaluationSet]) -> list[Block]:
    if not sets:
        return []
    blocks: list[Block] = [
        Text("Each gain is against the references of its own batch. Gains on different sets do not compare.", "aside")
    ]
    for own in (own for own in sets if len(own.gains) > 1):
        rows: list[list[Line]] = [
            [_link(g.entry), labelled(g.final, g.labels), signed(g.gain.value), _interval(g.gain, own), code(g.batch)]
            for g in own.gains
        ]
        axis = "tasks gained" if own.metric == "solved" else f"summed gain in {own.metric}"
        plotted = [{"label": g.entry, **vars(g.gain), "main": True, "tag": g.final} for g in own.gains[:_PLOTTED]]
        which = f"The largest {_PLOTTED} of {len(rows):,} gains" if len(rows) > _PLOTTED else "Gains"
        blocks += [
            Text([f"{TITLES[own.stage]} of {count(own.tasks, 'task')}", Span(f" {own.model}", "quiet")], "heading"),
            Figure(
                "forest",
                {"rows": plotted, "axis": axis},
                f"{which} on evaluation set {own.digest}, with 95% intervals and each entry's final verdict.",
                Table(["entry", "final verdict", "gain", "95% interval", "batch"], rows),
            ),
        ]
    alone: list[list[Line]] = [
        [
            _link(g.entry),
            labelled(g.final, g.labels),
            signed(g.gain.value),
            _interval(g.gain, own),
            number(own.tasks),
            own.stage,
            code(own.digest),
        ]
        for own in sets
        for g in own.gains
        if len(own.gains) == 1
    ]
    if alone:
        head = ["entry", "final verdict", "gain", "95% interval", "tasks", "stage", "evaluation set"]
        blocks += [Text("Alone on their evaluation set", "heading"), Table(head, alone)]
    return blocks


def _champions(line: list[Champion]) -> list[Block]:
    if not line:
        return [Text("No edit has been promoted.")]

    def amount(own: Champion, gain: float | None) -> str:
        if gain is None or own.metric == "solved":
            return percent(gain, "+")
        return f"{signed(gain)} in {own.metric}"

    rows: list[list[Line]] = [
        [
            _link(own.entry),
            mark(own.doubt or "champion"),
            str(own.generation),
            amount(own, own.gain),
            amount(own, own.total),
            percent(own.drift, "+"),
            own.model,
        ]
        for own in line
    ]
    key = (
        "A champion is the edit on which later ones build. Its gain is for a task of its confirmation, over the "
        "generation before: in points where tasks are solved. The total adds these up. It was not measured as a whole, "
        "and runs high, since only winners are promoted. Drift is the change of perplexity on ordinary text against "
        "the unedited base. A dash marks what was not measured."
    )
    return [Table(["entry", "standing", "generation", "gain", "total", "drift", "base"], rows), Text(key, "aside")]


def _queue(ledger: Overview) -> list[Block]:
    rows: list[list[Line]] = [
        [_link(line.entry), TITLES[line.stage].lower() if line.stage else "promotion", line.obstacle or ""]
        for line in ledger.queue
    ]
    return [Table(["entry, in order", "waits for", "passed over because"], rows) if rows else Text("Nothing waits.")]


def _lineage(ledger: Overview) -> list[Block]:
    rows: list[list[Line]] = [[_link(name), joined(map(_link, parents))] for name, parents in ledger.parents.items()]
    return [Table(["entry", "builds on"], rows)] if rows else []


def _calibration(ledger: Overview) -> list[Block]:
    blocks: list[Block] = []
    if ledger.calibration:
        rows = [
            [c.author, percent(c.held / (c.held + c.missed)) if c.held + c.missed else NONE]
            + [number(n) for n in (c.held, c.missed, c.waiting)]
            for c in ledger.calibration
        ]
        blocks += [
            Text("How often predictions held", "heading"),
            Table(["author", "hit rate", "held", "missed", "not measured"], rows),
            Text("Only forecasts count: a prediction of a pre-test's measure was known at the freeze.", "aside"),
        ]
    if ledger.pretests:
        verdicts = sorted({verdict for own in ledger.pretests.values() for verdict in own})
        rows = [[label, *(str(own.get(v, 0)) for v in verdicts)] for label, own in sorted(ledger.pretests.items())]
        blocks += [
            Text("The verdicts that followed each pre-test label", "heading"),
            Table(["pre-test", *verdicts], rows),
        ]
    return blocks


def _pools(ledger: Overview) -> list[Block]:
    rows: list[list[Line]] = [[code(pool.path), number(pool.fresh), number(pool.tasks)] for pool in ledger.pools]
    aside = Text("A task is fresh until any entry is measured or tuned on it.", "aside")
    return [Table(["pool", "fresh", "tasks"], rows), aside] if rows else []
