"""An edit's part of its page."""

from editledger.experiments.edit.page import figures, flipped, measures, pretest, weights
from editledger.pages import findings
from editledger.pages.blocks import Block, Figure, Line, Section, Text
from editledger.pages.teller import Teller
from editledger.pages.words import count, mark, signed
from editledger.record.view import Run, View
from editledger.schema.arms import with_role

_MEANINGS = {
    "advances": "Perhaps. It passed a lenient screen, which only a confirmation on fresh tasks can bear out.",
    "no-gain": "Not that the screen could show.",
    "harmful": "No. It lost enough tasks to count as harmful.",
    "confirmed": "Yes. It beat the references in a sequential test, and stood out from its controls.",
    "not-specific": "It beat the references, but did not stand out from random changes of the same size.",
    "not-confirmed": "Not reliably. It passed the screen, and the confirmation did not bear that out.",
}


class EditTeller(Teller):
    why = "Why change it?"

    def finding(self, run: Run) -> str:
        return measures.gain_sentence(run.measures)

    def result(self, run: Run) -> str:
        return f"{signed(run.measures['gain'].value)} of {count(run.measures['tasks'].value, 'task')}"

    def judgement(self, run: Run) -> list[Block]:
        return measures.judgement(run.verdict or "", run.labels, run.rule or "", run.measures, run.arms)

    def detail(self, run: Run) -> list[Block]:
        return figures.looks(run)

    def promised_rule(self, view: View) -> str | None:
        plan = figures.screen_plan(view)
        if not plan:
            return None
        return "On {} tasks, a gain of {:+.3g} or more will advance, and {:+.3g} or less will be harmful.".format(*plan)

    def caveats(self, view: View, run: Run | None) -> dict[str, Line]:
        rows: dict[str, Line] = {}
        if view.pretest:
            rows["Pre-test"] = mark(view.pretest["verdict"])
        if not run:
            return rows
        if run.verdict in ("confirmed", "not-specific") and (run.measures["gain"].low or 0) <= 0:
            rows["Interval"] = "It is two-sided and widened for the looks, so it can hold zero where the test passes."
        overlap = measures.untouched_sentence(run.measures)
        if overlap:
            rows["Overlap"] = overlap
        if run.source == "harness" and not run.probes:
            rows["Harness"] = "The author's own harness ran the arms, and the edit was not proven live."
        return rows

    def answers(self, view: View, run: Run | None) -> list[tuple[str, Block]]:
        return [
            ("Which part changed?", Text(weights.which(view))),
            ("How?", Text(weights.how(view))),
            ("Did it improve?", Text(_improved(run) if run else "Not yet measured.")),
        ]

    def figure(self, view: View, run: Run | None) -> Figure | None:
        return figures.gains(view, run)

    def stages(self, view: View) -> list[str]:
        return [stage["name"] for stage in view.spec["stage"]]

    def sections(self, view: View) -> list[Section]:
        judged = [run for run in map(view.decisive, ("screen", "confirm")) if run]
        before: list[Block] = []
        if view.pretest:
            found = view.pretest
            before = pretest.pretest(found["verdict"], found["rule"], found["details"]["cells"], found["worst"])
        variants = [variant for sweep in view.sweeps for variant in sweep["variants"]]
        return [
            Section("Tasks that flipped", [block for run in judged for block in flipped.flipped(run)]),
            Section("The tensors", weights.tensors(view)),
            Section("Pre-test", before),
            Section("Sweep", pretest.sweep(variants, len(variants)) if variants else []),
            Section("Known at the freeze", findings.at_freeze(view.freeze) if view.freeze else []),
        ]


def _improved(run: Run) -> str:
    meaning = _MEANINGS[run.verdict or ""]
    gains = [run.measures[f"{arm}.gain"].value for arm in with_role("control", run.arms)]
    if not gains:
        return meaning
    spread = " to ".join(dict.fromkeys([signed(min(gains)), signed(max(gains))]))
    own = signed(run.measures["gain"].value)
    return f"{meaning} Its gain was {own}, where {count(len(gains), 'control')} had {spread}."
