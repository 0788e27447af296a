"""An edit's part of its page."""

from editledger.experiments.edit.page import figures, flipped, measures, pretest, safeguards, search, weights
from editledger.pages import findings
from editledger.pages.blocks import Block, Figure, Line, Section, Text
from editledger.pages.teller import Teller
from editledger.pages.words import count, mark, signed
from editledger.record.view import Run, View
from editledger.schema.arms import with_role

_MEANINGS = {
    "advances": "Perhaps. It passed a lenient screen, which only a confirmation on fresh tasks can bear out.",
    "no-gain": "Not that the screen could show.",
    "harmful": "No. It lost enough to count as harmful.",
    "confirmed": "Yes. It beat the references on fresh tasks, held every guardrail, and led all its placebos.",
    "improved": "It beat the references and nothing failed, but it was not put to every test that `confirmed` needs.",
    "side-effects": "It beat the references, but it broke a guardrail or could not be shown to hold one.",
    "not-specific": "It beat the references, but so can a change of the same form and dose with no idea behind it.",
    "not-confirmed": "Not reliably. It passed the screen, and the confirmation did not bear that out.",
}
_UNDER_RULES_1 = {
    "confirmed": "Yes. It beat the references in a sequential test, and stood out from its controls.",
    "not-specific": "It beat the references, but did not stand out from random changes of the same size.",
}
_UNTESTED = "They tested for no damage outside these tasks, and set the edit against no placebo as strong as itself."


class EditTeller(Teller):
    why = "Why change it?"

    def finding(self, run: Run) -> str:
        said = [measures.gain_sentence(run.measures, run.details), *safeguards.bad_news(run.measures, run.details)]
        return " ".join(filter(None, [*said, measures.errors_sentence(run.measures, run.arms)]))

    def result(self, run: Run) -> str:
        gain, tasks = signed(run.measures["gain"].value), count(run.measures["tasks"].value, "task")
        return (
            f"{gain} of {tasks}"
            if measures.in_tasks(run.details)
            else f"{gain} in {run.details['metric']} over {tasks}"
        )

    def judgement(self, run: Run) -> list[Block]:
        return measures.judgement(run.verdict or "", run.labels, run.rule or "", run.measures, run.arms, run.details)

    def detail(self, run: Run) -> list[Block]:
        return figures.looks(run)

    def promised_rule(self, view: View) -> str | None:
        plan = figures.screen_plan(view)
        if not plan:
            return None
        screen = view.spec["stage"][0]
        if screen["metric"] != "solved" and not (screen["advance"] and screen["harm"]):
            return f"On {plan[0]} tasks, a gain in {screen['metric']} will advance at z of +1, and be harmful at -2."
        return "On {} tasks, a gain of {:+.3g} or more will advance, and {:+.3g} or less will be harmful.".format(*plan)

    def caveats(self, view: View, run: Run | None) -> dict[str, Line]:
        rows: dict[str, Line] = {}
        if view.pretest:
            rows["Pre-test"] = mark(view.pretest["verdict"])
        if view.freeze and view.freeze["rules"] == 1:
            rows["Rules 1"] = _UNTESTED
        if not run:
            return rows
        held = [own["name"] for own in run.details.get("guardrails", ()) if own["outcome"] == "holds"]
        if held:
            rows["Guardrails held"] = ", ".join(held)
        if (
            run.verdict in ("confirmed", "improved", "side-effects", "not-specific")
            and (run.measures["gain"].low or 0) <= 0
        ):
            rows["Interval"] = "It is two-sided and widened for the looks, so it can hold zero where the test passes."
        overlap = measures.untouched_sentence(run.measures, run.details)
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
            Section("Search", search.of_record(view.searches)),
            Section("Known at the freeze", findings.at_freeze(view.freeze) if view.freeze else []),
        ]


def _improved(run: Run) -> str:
    meanings = _MEANINGS if "metric" in run.details else _MEANINGS | _UNDER_RULES_1
    meaning = meanings[run.verdict or ""]
    if "race" in run.details:
        return f"{meaning} {safeguards.race_sentence(run.measures, run.details)}"
    gains = [run.measures[f"{arm}.gain"].value for arm in with_role("control", run.arms)]
    if not gains:
        return meaning
    spread = " to ".join(dict.fromkeys([signed(min(gains)), signed(max(gains))]))
    own = signed(run.measures["gain"].value)
    return f"{meaning} Its gain was {own}, where {count(len(gains), 'control')} had {spread}."
