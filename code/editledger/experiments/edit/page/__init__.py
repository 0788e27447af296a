"""An edit's part of its page."""

import math
from typing import Any

from pydantic import TypeAdapter

from editledger.experiments.edit.page import brief, figures, flipped, measures, pretest, safeguards, search, weights
from editledger.experiments.edit.page.recount import recounted
from editledger.pages import findings
from editledger.pages.blocks import Block, Figure, Line, Section, Text
from editledger.pages.teller import Teller
from editledger.pages.words import count, mark, signed
from editledger.record.events import Start
from editledger.record.files import Json
from editledger.record.log import Record
from editledger.record.view import Run, View
from editledger.schema.fields import Layers

_MEANINGS = {
    "advances": "It passed a lenient first test, which only a confirmation on fresh tasks can bear out.",
    "no-gain": "It made no gain that the first test could show.",
    "harmful": "It made the model worse.",
    "confirmed": "It helped on fresh tasks, kept within its limits, and beat chance.",
    "improved": "It helped and nothing failed, but it was not put to every test.",
    "side-effects": "It helped, but it did damage elsewhere or could not be shown not to.",
    "not-specific": "It helped, but a change with no idea behind it may help as much.",
    "not-confirmed": "It passed a lenient first test, and fresh tasks did not bear that out.",
}
_UNDER_RULES_1 = {"confirmed": "It helped on fresh tasks, and beat random changes of its size."}
_UNTESTED = "They tested for no damage outside these tasks, and set the edit against no placebo as strong as itself."


class EditTeller(Teller):
    why = "Why change it?"

    def finding(self, run: Run) -> str:
        meanings = _MEANINGS if "metric" in run.details else _MEANINGS | _UNDER_RULES_1
        said = [meanings[run.verdict or ""], *safeguards.bad_news(run.measures, run.details)]
        return " ".join(filter(None, [*said, measures.errors_sentence(run.measures, run.arms)]))

    def recounted(self, record: Record, start: Start, run: Run) -> Run:
        return recounted(record, start, run)

    def brief(self, view: View, run: Run | None) -> list[tuple[str, Line]]:
        return brief.brief(view, run)

    def result(self, run: Run) -> str:
        gain, tasks = signed(run.measures["gain"].value), count(run.measures["tasks"].value, "task")
        return (
            f"{gain} of {tasks}"
            if measures.in_tasks(run.details)
            else f"{gain} in {run.details['metric']} over {tasks}"
        )

    def judgement(self, run: Run) -> list[Block]:
        return measures.judgement(
            run.verdict or "", run.labels, run.rule or "", run.measures, run.arms, run.details, run.recount
        )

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
            Section(
                "Tasks that flipped",
                [block for run in judged for block in flipped.flipped(run, brief.solved_means(view, run))],
            ),
            Section("The tensors", weights.tensors(view)),
            Section("Pre-test", before),
            Section("Sweep", pretest.sweep(variants, len(variants), _chosen(view, variants)) if variants else []),
            Section("Search", search.of_record(view.searches)),
            Section("Known at the freeze", findings.at_freeze(view.freeze) if view.freeze else []),
        ]


def _chosen(view: View, variants: list[Json]) -> Json | None:
    """The latest variant whose swept settings are those that were frozen."""
    if not (view.freeze and view.build):
        return None
    edit, size = view.spec["edit"], view.build["arms"]["edit"]["size"]

    def is_frozen(key: str, value: Any) -> bool:
        if key == "sign":
            return bool(value * edit["gain"] > 0)
        if key == "layers":
            return bool(TypeAdapter(Layers).validate_python(value) == edit["layers"])
        return bool(key == "size" or edit.get(key) == value)

    alike = [own for own in variants if all(is_frozen(key, value) for key, value in own["change"].items())]
    return next((own for own in reversed(alike) if math.isclose(own["size"], size, rel_tol=1e-3)), None)
