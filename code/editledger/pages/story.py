"""An entry's story, from its view: the verdict and four answers first, and then the evidence."""

import re
from dataclasses import dataclass

from editledger.pages import assays, evidence, findings, pretests, runs, stages, weights
from editledger.pages.blocks import Block, Code, Facts, Figure, Items, Line, Prose, Section, Table, Text, spans
from editledger.pages.words import LABELS, count, interval, joined, labelled, mark, next_step, signed, when
from editledger.verdicts.view import Run, View

_LEAD = 420
_MEANINGS = {
    "advances": "Perhaps. It passed a lenient screen, which only a confirmation on fresh tasks can bear out.",
    "no-gain": "Not that the screen could show.",
    "harmful": "No. It lost enough tasks to count as harmful.",
    "confirmed": "Yes. It beat the references in a sequential test, and stood out from its controls.",
    "not-specific": "It beat the references, but did not stand out from random changes of the same size.",
    "not-confirmed": "Not reliably. It passed the screen, and the confirmation did not bear that out.",
    "worth-following": "Enough to look further. That is no claim about a mechanism.",
    "not-supported": "No. At least one of the effects that the rule asks for was not positive.",
}


@dataclass
class Story:
    name: str
    title: str
    byline: str
    alarms: list[Block]
    verdict: Line
    finding: str
    caveats: list[Block]
    """The rule, and whatever qualifies the verdict."""
    figure: Figure | None
    answers: list[tuple[str, Block]]
    sections: list[Section]

    def blocks(self) -> list[Block]:
        """Everything in reading order, for formats that have no layout."""
        answers = [block for question, answer in self.answers for block in (Text(question, "heading"), answer)]
        return [
            Text(self.byline, "aside"),
            *self.alarms,
            Text([*spans(self.verdict), " · ", self.finding]),
            *self.caveats,
            *answers,
            *([self.figure] if self.figure else []),
            *self.sections,
        ]


def story(view: View) -> Story:
    run, lead = runs.decisive(view), _lead(str(view.spec.get("hypothesis", "")))
    generation = len(view.freeze["champions"]) if view.freeze else 0
    base = view.model + f", on champion {generation}" * bool(generation)
    frozen = f"frozen {when(view.freeze['time'])}" if view.freeze else ""
    return Story(
        name=view.name,
        title=view.title or view.name,
        byline=" · ".join(
            filter(None, [view.author, base, view.state * (view.state not in ("frozen", "done")), frozen])
        ),
        alarms=_alarms(view.problems, view.mistake),
        verdict=labelled(view.verdict or view.state, view.labels),
        finding=_finding(view, run),
        caveats=_caveats(view, run),
        figure=(assays.figure(run) if run else None) if view.kind == "assay" else _figure(view, run),
        answers=_answers(view, run, lead),
        sections=[section for section in _sections(view, lead) if section.blocks],
    )


def unreadable(name: str, problems: list[str]) -> Story:
    said = "Nothing can be said of this entry until its record is restored."
    return Story(name, name, "", _alarms(problems, None), mark("unreadable"), said, [], None, [], [])


def latest_run(view: View) -> list[Block]:
    """What `run` and `import` report."""
    run = view.runs[-1]
    title = f"{view.name}: {runs.TITLES[run.stage].lower()}{' replicate' * run.replicate}, batch {run.batch}"
    blocks = [Text(title, "heading"), *runs.outcome(run)]
    if run.rule:
        blocks += [Text(LABELS[label], "aside") for label in run.labels if label in LABELS]
        blocks += evidence.predictions(view) if view.predictions and not run.replicate else []
    return blocks + next_step(view.next or f"editledger show {view.name}")


def _lead(hypothesis: str) -> str:
    paragraphs = re.split(r"\n\s*\n", hypothesis.strip())
    first = next((p for p in paragraphs if not re.fullmatch(r"#+ .*", p)), "")
    return first if len(first) <= _LEAD else first[:_LEAD].rsplit(maxsplit=1)[0] + " …"


def _alarms(problems: list[str], mistake: str | None) -> list[Block]:
    blocks: list[Block] = []
    if problems:
        blocks += [Text("This entry fails verification. Rely on nothing below.", "alarm"), Items(problems)]
    if mistake:
        blocks += [Text("Its entry.toml is not valid.", "alarm"), Code(mistake)]
    return blocks


def _finding(view: View, run: Run | None) -> str:
    if view.verdict == "invalid":
        return "The latest run failed a validity check. That is no finding, and it may be run again."
    if run:
        return assays.finding(run) if view.kind == "assay" else stages.gain_sentence(run.measures)
    if view.state == "running":
        return "A run has begun, and has no verdict yet."
    if view.state == "withdrawn":
        return "Its author gave it up before it had a verdict."
    return (
        "Its text and predictions are locked, and it is not yet measured."
        if view.freeze
        else "Not yet frozen or measured."
    )


def _caveats(view: View, run: Run | None) -> list[Block]:
    rows: dict[str, Line] = {}
    if view.verdict == "invalid":
        rows["Cause"] = [failed.errors[-1] for failed in view.runs if failed.verdict == "invalid"][-1]
    if rule := run.rule if run else runs.promised_rule(view):
        rows["Rule"] = rule
    if run and run.verdict in ("confirmed", "not-specific") and (run.measures["gain"].low or 0) <= 0:
        rows["Interval"] = "It is two-sided and widened for the looks, so it can hold zero where the test passes."
    if scored := [p.outcome for p in view.predictions if p.forecast and p.value is not None]:
        triggered = sum(p.outcome == "missed" for p in view.predictions if p.falsifier)
        tally = f"{scored.count('held')} held, {scored.count('missed')} missed"
        rows["Predictions"] = tally + f"; {count(triggered, 'falsifier')} triggered" * bool(triggered)
    if view.pretest:
        rows["Pre-test"] = mark(view.pretest["verdict"])
    if repeats := [again.verdict for again in view.runs if again.replicate and again.verdict]:
        rows["Replicates"] = joined(map(mark, repeats))
    if run and run.arms and (overlap := stages.untouched_sentence(run.measures)):
        rows["Overlap"] = overlap
    for label in (label for own in view.runs if not own.replicate for label in own.labels):
        rows[label.capitalize()] = LABELS.get(label, "")
    if run and run.source == "harness" and not run.probes:
        rows["Harness"] = "The author's own harness ran the arms, and the edit was not proven live."
    if corrections := sum(bool(note.get("correction") and note["later"]) for note in view.notes):
        rows["Corrected"] = f"The frozen text has {count(corrections, 'later correction')}, shown beside it."
    if view.state == "withdrawn":
        rows["Withdrawn"] = next(note["text"] for note in view.notes if note["kind"] == "withdraw")
    return [Facts(list(rows.items()))] if rows else []


def _answers(view: View, run: Run | None, lead: str) -> list[tuple[str, Block]]:
    if view.mistake or not view.spec:
        return []
    result = [_MEANINGS.get(run.verdict or "", "") if run else "Not yet measured."]
    if run and view.kind == "assay":
        result.append(assays.against_controls(run))
    elif run and (gains := [run.measures[f"{arm}.gain"].value for arm in run.arms if arm.startswith("control")]):
        spread = " to ".join(dict.fromkeys(signed(pick(gains)) for pick in (min, max)))
        result.append(
            f"Its gain was {signed(run.measures['gain'].value)}, where {count(len(gains), 'control')} had {spread}."
        )
    if view.kind == "assay":
        questions = ("Why test it?", "Which part was patched?", "How?", "Did it hold up?")
        middle = (assays.site(view, run), assays.METHOD)
    else:
        questions = ("Why change it?", "Which part changed?", "How?", "Did it improve?")
        middle = (weights.which(view), weights.how(view))
    return list(zip(questions, [Prose(lead), *map(Text, middle), Text(" ".join(result))], strict=True))


def _figure(view: View, run: Run | None) -> Figure | None:
    if not (plan := runs.screen_plan(view)):
        return None
    stage = run.stage if run else "screen"
    gains = {"edit": run.measures["gain"]} if run else {}
    gains |= {arm: run.measures[f"{arm}.gain"] for arm in run.arms if arm.startswith("control")} if run else {}
    foreseen = [p for p in view.predictions if p.measure == f"{stage}.gain" and not p.versus]
    if not (gains or foreseen):
        return None
    rows = [{"label": "predicted", "low": p.low, "high": p.high} for p in foreseen]
    rows += [{"label": arm, **vars(gain), "main": arm == "edit"} for arm, gain in gains.items()]
    rows += [] if run else [{"label": "edit", "note": "not yet measured"}]
    bars = (run.details.get("advance"), run.details.get("harm")) if run else plan[1:]
    lines = {name: at for name, at in zip(("advances", "harmful"), bars, strict=True) if at}
    table = [["predicted", evidence.predicted(p), ""] for p in foreseen]
    table += [[arm, signed(gain.value), interval(gain)] for arm, gain in gains.items()]
    parts = ["gains with 95% intervals"] * bool(run) + ["the frozen prediction"] * bool(foreseen)
    parts += ["the rule's thresholds"] * bool(lines)
    caption = f"{runs.TITLES[stage]}: {', '.join(parts)}."
    data = {"rows": rows, "axis": "tasks gained over the references", "lines": lines}
    return Figure("forest", data, caption, Table(["", "gain", "95% interval"], table), False)


def _sections(view: View, lead: str) -> list[Section]:
    planned = [] if view.mistake else ["assay"] if view.kind == "assay" else [s["name"] for s in view.spec["stage"]]
    before: list[Block] = []
    if found := view.pretest:
        before = pretests.pretest(found["verdict"], found["rule"], found["details"]["cells"], found["worst"])
    variants = [variant for sweep in view.sweeps for variant in sweep["variants"]]
    at_freeze = [*findings.neighbours(view.freeze), *findings.power(view.freeze["power"])] if view.freeze else []
    judged = [run for stage in planned if (run := runs.decisive(view, stage))]
    return [
        *(runs.section(view, stage) for stage in planned),
        Section("Predictions", [] if view.mistake else evidence.predictions(view)),
        *([assays.limits()] if view.kind == "assay" else []),
        Section("Tasks that flipped", [block for run in judged for block in runs.flipped(run)]),
        Section("The tensors", weights.tensors(view)),
        Section("Pre-test", before),
        Section("Sweep", pretests.sweep(variants, len(variants)) if variants else []),
        Section("Known at the freeze", at_freeze),
        Section("The frozen text" if view.freeze else "The text", evidence.text(view, lead)),
        Section("Timeline", evidence.timeline(view)),
        Section("Check it", evidence.provenance(view) if view.timeline else []),
    ]
