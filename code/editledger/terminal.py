"""What each command prints. `list` comes through here, so all else is imported when it is needed."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from editledger.pages import findings
from editledger.pages.blocks import Block, Facts, Items, Line, Span, Table, Text
from editledger.pages.console import draw, tolerate_any_text
from editledger.pages.words import code, count, joined, labelled, mark, next_step, number, percent, when

if TYPE_CHECKING:
    from editledger.commands.authoring import Created
    from editledger.commands.building import Built
    from editledger.commands.comparing import Comparison
    from editledger.commands.drafting import Fitted, Pretested, Swept
    from editledger.commands.exporting import Exported
    from editledger.commands.promoting import Promoted
    from editledger.commands.publishing import Site
    from editledger.commands.queueing import Step
    from editledger.commands.reading import Verification
    from editledger.commands.running import Cost
    from editledger.commands.searching import Searched
    from editledger.commands.surveying import Survey
    from editledger.commands.transcripts import Gathered
    from editledger.experiments.edit.power import Power
    from editledger.formats.tasks.report import TaskFile
    from editledger.record.files import Json
    from editledger.record.status import Status
    from editledger.record.view import View


def _about(name: str, *said: str | Span) -> Text:
    return Text([Span(name, "strong"), *said])


def initialised(made: dict[str, Path]) -> None:
    draw([Text(["The workspace is ready in ", code(made["workspace"])]), *next_step("editledger new NAME")])


def created(made: Created) -> None:
    files: list[tuple[str, Line]] = [("entry", code(f"{made.folder}/entry.toml"))]
    files += [("material", code(path)) for path in made.materials]
    draw(
        [
            _about(made.name, " is a draft. Write your hypothesis and predictions in it."),
            Facts(files),
            *next_step(made.next),
        ]
    )


def fitted(fit: Fitted) -> None:
    draw(
        [
            _about(fit.name, f" has directions for {count(fit.matrices, 'matrix', 'matrices')}."),
            *findings.diagnostics(fit.diagnostics),
            Facts([("directions", code(fit.directions))]),
            *next_step(f"editledger pretest {fit.name}"),
        ]
    )


def pretested(result: Pretested) -> None:
    from editledger.experiments.edit.page import pretest

    draw([_about(result.name, ": pre-test"), *pretest.pretest(result.verdict, result.rule, result.cells, result.worst)])


def swept(result: Swept) -> None:
    from editledger.experiments.edit.page import pretest

    draw([_about(result.name, ": sweep"), *pretest.sweep(result.variants, result.tried)])


def searched(result: Searched) -> None:
    from editledger.experiments.edit.page import search

    story = search.search(result.trials, result.tried, result.metric, result.development_tasks)
    written = [Text("The recommended settings are now in the draft.")] if result.written else []
    draw([_about(result.name, ": search"), *story, *written, *next_step(result.next)])


def built(builds: list[Built]) -> None:
    blocks: list[Block] = []
    for build in builds:
        if build.arms:
            said = " is rebuilt, and every hash matches the freeze." if build.frozen else " is built, as a draft."
            blocks += [_about(build.name, said), *findings.build(build.arms)]
        else:
            blocks.append(_about(build.name, " is an assay, and has nothing to build."))
    draw(blocks or [Text("There is no frozen edit to build.")])


def frozen(views: list[View]) -> None:
    from editledger.experiments.edit.page import pretest

    blocks: list[Block] = []
    for view in views:
        freeze = view.freeze or {}
        blocks.append(
            _about(
                view.name,
                f" is frozen as of {when(freeze['time'])}, with {count(len(view.predictions), 'prediction')}.",
            )
        )
        if view.pretest:
            blocks.append(
                Text(["Pre-test: ", *pretest.headline(view.pretest["verdict"], view.pretest["details"]["cells"])])
            )
        blocks += [*findings.at_freeze(freeze), *next_step(view.next)]
    draw(blocks)


def costs(planned: list[Cost]) -> None:
    blocks: list[Block] = []
    for cost in planned:
        figures = {
            "tasks" if cost.arms else "items": len(cost.tasks),
            "arms": cost.arms,
            "shards": cost.shards,
            "shards done": cost.shards_done,
            "rows": cost.rows,
            "new tokens, at most": cost.most_new_tokens,
            "guardrails": len(cost.guardrails),
            "guardrails' rows": cost.guardrail_rows,
            "placebos": cost.placebos,
            "placebos' rows, at most": cost.most_placebo_rows,
            "placebos' new tokens, at most": cost.most_placebo_tokens,
            "peak memory in MB, estimated": math.ceil(cost.peak_bytes / 1e6),
        }
        early = ""
        if cost.stage == "confirm":
            early = " It may stop sooner. Only an edit that beats the references meets its guardrails and placebos."
        blocks.append(_about(", ".join(cost.entries), f": what the {cost.stage} would take.{early}"))
        blocks.append(Facts([(name, number(value)) for name, value in figures.items() if value]))
    draw([*blocks, Text("Nothing was run. With --json, the tasks are listed too.", "aside")])


def ran(views: list[View]) -> None:
    from editledger.experiments.views import teller_of
    from editledger.pages.story import latest_run

    draw([block for view in views for block in latest_run(view, teller_of(view))], unfold=False)


def queued(steps: list[Step]) -> None:
    from editledger.pages import programme

    draw([block for step in steps for block in programme.step(vars(step))] or [Text("Nothing is due.")])


def surveyed(survey: Survey) -> None:
    from editledger.pages import programme

    draw(programme.survey(**vars(survey)), crop=True)


def policy_recorded(policy: Json) -> None:
    from editledger.pages import programme

    said = "policy.toml is on record." if policy["file"] else "There is no policy.toml, so the defaults hold."
    draw([Text(said), programme.terms(policy)])


def gathered(result: Gathered) -> None:
    draw([Text([count(result.count, "transcript"), " for an entry's `transcripts`: ", code(result.path)])])


def imported(view: View) -> None:
    ran([view])


def tasks_read(result: TaskFile) -> None:
    from editledger.pages.task_preview import preview

    draw(preview(result))


def compared(result: Comparison) -> None:
    from editledger.experiments.edit.page import measures

    draw(measures.judgement(result.verdict, [], result.rule, result.measures, result.arms, result.details))


def shown(view: View) -> None:
    from editledger.experiments.views import teller_of
    from editledger.pages.story import story

    more = Text(["Every table is in ", code(f"editledger show {view.name} --markdown"), " and on the site."], "aside")
    told = story(view, teller_of(view))
    draw(
        [_about(told.title, Span(f"  {told.name}", "quiet")), *told.blocks(), more, *next_step(view.next)], unfold=False
    )


def markdown(view: View) -> None:
    from editledger.experiments.views import teller_of
    from editledger.pages.markdown import document
    from editledger.pages.story import story

    tolerate_any_text()
    print(document(story(view, teller_of(view))))


def listed(entries: list[Status]) -> None:
    if not entries:
        draw([Text("The ledger is empty."), *next_step("editledger new NAME")])
        return
    rows = [[e.name, e.state, labelled(e.verdict, e.labels), e.title, e.author] for e in entries]
    tally = ", ".join(f"{n} {word}" for word, n in Counter(e.verdict or e.state for e in entries).most_common())
    draw(
        [
            Table(["entry", "state", "verdict", "title", "author"], rows),
            Text(f"{count(len(entries), 'entry', 'entries')}: {tally}.", "aside"),
        ],
        crop=True,
    )


def rendered(site: Site) -> None:
    blocks: list[Block] = [Text(f"{count(site.drawn, 'page')} drawn, and {site.kept:,} kept unchanged.")]
    if site.failing:
        blocks.append(Text(f"Marked as failing verification: {', '.join(site.failing)}", "alarm"))
    draw([*blocks, Text(["Open ", code(site.index)])])


def verified(result: Verification) -> None:
    size = f"{count(result.entries, 'entry', 'entries')} and {count(result.events, 'event')}"
    blocks: list[Block] = [Text([Span("Verified", "good"), f" {size}: every hash holds and every verdict recomputes."])]
    if not result.ok:
        found = f" with {count(len(result.problems), 'problem')} in {size}."
        blocks = [Text([Span("Failed", "bad"), found]), Items(result.problems)]
    blocks += [Text([Span("Warning", "warn"), f" {warning}"]) for warning in result.warnings]
    draw([*blocks, Facts([("head", code(result.head))])])


def noted(entry: Status) -> None:
    draw([_about(entry.name, " has your note, with today's date.")])


def withdrawn(entry: Status) -> None:
    draw([_about(entry.name, " is withdrawn. Its record stays in the ledger.")])


def promoted(result: Promoted) -> None:
    draw(
        [
            _about(result.name, " is the ", mark("champion"), f" of generation {result.generation}."),
            *next_step(f"editledger new NAME --from {result.name}"),
        ]
    )


def powers(stages: list[Power]) -> None:
    draw(findings.power([vars(stage) for stage in stages]))


def exported(result: Exported) -> None:
    rows: list[tuple[str, Line]] = [("path", code(result.path)), ("sha256", code(result.sha256))]
    rows.append(("model card", code(result.card)))
    if result.merged:
        rows.append(("dtype", f"{result.merged.dtype}, where {percent(result.merged.survives)} of the edit survives"))
    if result.champions:
        rows.append(("stacked on", joined(result.champions)))
    draw([_about(result.name, " is exported."), Facts(rows), *(Text(doubt, "alarm") for doubt in result.doubts)])
