"""An entry's story, from its view: the verdict and its answers first, and then the evidence."""

import re
from dataclasses import dataclass

from editledger.pages import evidence, runs
from editledger.pages.blocks import Block, Code, Facts, Figure, Items, Line, Prose, Section, Span, Text, spans
from editledger.pages.corrections import ANCHOR, corrected, in_code, later_corrections
from editledger.pages.teller import Teller
from editledger.pages.words import LABELS, count, entry_link, joined, labelled, mark, next_step, when
from editledger.record.view import Run, View

_LEAD = 420


@dataclass
class Story:
    """An entry's page, in no format yet."""

    name: str
    title: str
    byline: str
    alarms: list[Block]
    verdict: Line
    finding: str
    brief: list[tuple[str, Line]]
    """The questions that a reader asks first, with short answers."""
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
            *([Facts(self.brief)] if self.brief else []),
            *self.caveats,
            *answers,
            *([self.figure] if self.figure else []),
            *self.sections,
        ]


def story(view: View, teller: Teller, setting: evidence.Setting | None = None) -> Story:
    run = view.decisive()
    lead = _lead(str(view.spec.get("hypothesis", "")))
    readable = view.spec and not view.mistake
    sections = _sections(view, lead, teller, setting or evidence.Setting())
    return Story(
        name=view.name,
        title=view.title or view.name,
        byline=_byline(view),
        alarms=[*_alarms(view.problems, view.mistake), *_doubts(view)],
        verdict=mark("fails verification") if view.problems else labelled(view.verdict or view.state, view.labels),
        finding=_finding(view, run, teller),
        brief=teller.brief(view, run) if readable else [],
        caveats=_caveats(view, run, teller),
        figure=teller.figure(view, run),
        answers=[(teller.why, Prose(lead)), *teller.answers(view, run)] if readable else [],
        sections=[corrected(section, view.notes) for section in sections if section.blocks],
    )


def _byline(view: View) -> str:
    base = view.model
    if view.freeze and view.freeze["champions"]:
        base += f", on champion {len(view.freeze['champions'])}"
    parts = [view.author, base]
    if view.state not in ("frozen", "done") and not view.problems:
        parts.append(view.state)
    if view.freeze:
        parts.append(f"frozen {when(view.freeze['time'])}")
    return " · ".join(filter(None, parts))


def unreadable(name: str, problems: list[str]) -> Story:
    said = "Nothing can be said of this entry until its record is restored."
    return Story(name, name, "", _alarms(problems, None), mark("unreadable"), said, [], [], None, [], [])


def latest_run(view: View, teller: Teller) -> list[Block]:
    """What `run` and `import` report."""
    run = view.runs[-1]
    stage = runs.TITLES[run.stage].lower()
    if run.replicate:
        stage += " replicate"
    if run.set:
        stage += f" on {run.set}"
    title = f"{view.name}: {stage}, batch {run.batch}"
    blocks = [Text(title, "heading"), *runs.outcome(run, teller)]
    if run.rule:
        blocks += [Text(LABELS[label], "aside") for label in run.labels if label in LABELS]
        blocks += [Text(said) for said in (*_attempts(view), view.obstacle) if said]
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


def _doubts(view: View) -> list[Block]:
    return [Text("This entry is undermined.", "alarm"), Items(view.doubts)] if view.doubts else []


def _attempts(view: View) -> list[str]:
    if not view.attempts:
        return []
    entries, further = len(view.attempts.entries), view.attempts.confirmations or "none"
    return [f"This edit and its near-duplicates were tried {entries} times, and {further} of those met fresh tasks."]


def _bad_news(view: View) -> list[str]:
    missed = [p.falsifier for p in view.predictions if p.falsifier and p.outcome == "missed"]
    said = [f"A prediction failed, which its author said would mean: “{words.rstrip('.')}”." for words in missed]
    if any(run.replicate and run.rule and _disagrees(view, run) for run in view.runs):
        said.append("A replicate came to another verdict.")
    return [*said, *_attempts(view)]


def _disagrees(view: View, replicate: Run) -> bool:
    first = view.decisive(replicate.stage)
    return first is not None and first.verdict != replicate.verdict


def _finding(view: View, run: Run | None, teller: Teller) -> str:
    if view.problems:
        return f"Its record gives it as {view.verdict or view.state}, and that cannot be relied on."
    if view.verdict == "invalid":
        return "The latest run failed a validity check. That is no finding, and it may be run again."
    if run:
        return " ".join([teller.finding(run), *_bad_news(view)])
    if view.state == "running":
        return "A run has begun, and has no verdict yet."
    if view.state == "withdrawn":
        return "Its author gave it up before it had a verdict."
    return (
        "Its text and predictions are locked, and it is not yet measured."
        if view.freeze
        else "Not yet frozen or measured."
    )


def _caveats(view: View, run: Run | None, teller: Teller) -> list[Block]:
    rows: dict[str, Line] = {}
    if view.verdict == "invalid":
        rows["Cause"] = [failed.errors[-1] for failed in view.runs if failed.verdict == "invalid"][-1]
    if run:
        rows["Rule"] = run.rule or ""
    elif view.freeze:
        rows["Rule"] = teller.promised_rule(view) or ""
    rows["Predictions"] = _tally(view)
    rows |= teller.caveats(view, run)
    rows["Replicates"] = joined(mark(again.verdict) for again in view.runs if again.replicate and again.verdict)
    for label in (label for own in view.runs if not own.replicate for label in own.labels):
        rows[label.capitalize()] = LABELS.get(label, "")
    if view.attempts:
        rows["Attempts"] = joined(map(entry_link, view.attempts.entries))
    if view.concessions:
        rows["Policy"] = f"It was promoted only because the policy accepts `{'` and `'.join(view.concessions)}`."
    restarts = sum(own.restarts for own in view.runs)
    if restarts:
        rows["Restarts"] = f"{restarts}. What had been measured was kept each time."
    if view.spec.get("replaces") and not view.mistake:
        rows["Replaces"] = entry_link(view.spec["replaces"])
    corrections = later_corrections(view.notes)
    if corrections:
        latest = in_code(_lead(corrections[-1]["text"]))
        rows["Corrected"] = [Span(count(len(corrections), "later correction"), link=ANCHOR), ": ", *latest]
    if view.state == "withdrawn":
        rows["Withdrawn"] = next(note["text"] for note in view.notes if note["kind"] == "withdraw")
    said = [(label, line) for label, line in rows.items() if line]
    return [Facts(said)] if said else []


def _tally(view: View) -> str:
    outcomes = [p.outcome for p in view.predictions if p.forecast and p.value is not None]
    if not outcomes:
        return ""
    tally = f"{outcomes.count('held')} held, {outcomes.count('missed')} missed"
    triggered = sum(p.outcome == "missed" for p in view.predictions if p.falsifier)
    return f"{tally}; {count(triggered, 'falsifier')} triggered" if triggered else tally


def _sections(view: View, lead: str, teller: Teller, setting: evidence.Setting) -> list[Section]:
    planned = [] if view.mistake else teller.stages(view)
    return [
        *(runs.section(view, stage, teller) for stage in planned),
        Section("Predictions", [] if view.mistake else evidence.predictions(view)),
        *teller.sections(view),
        Section("The frozen text" if view.freeze else "The text", evidence.text(view, lead)),
        Section("Timeline", evidence.timeline(view, setting)),
        Section("Check it", evidence.provenance(view, setting) if view.timeline else []),
    ]
