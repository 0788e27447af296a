"""The story of an entry's runs: how each was made, how its test went, and what stands beside it."""

from editledger.pages import assays, stages
from editledger.pages.blocks import Block, Facts, Figure, Fold, Line, Replies, Section, Span, Table, Text
from editledger.pages.words import NONE, code, count, fixed, joined, mark, number, signed, when
from editledger.record.files import Json
from editledger.schema.stages import Stage
from editledger.verdicts.stage import screen_bars
from editledger.verdicts.view import Run, View

TITLES = {"screen": "Screen", "confirm": "Confirmation", "assay": "Assay"}
_SOURCES = {
    "local": "locally, all arms over one loaded base",
    "imported": "in another harness, and imported",
    "vllm": "on a vLLM server",
    "llama.cpp": "on a llama.cpp server",
    "harness": "through the author's harness",
}
_IN_VIEW = 2
_LONGEST_TEXT = 1200


def decisive(view: View, stage: str | None = None) -> Run | None:
    """The latest run with a result of its own. A replicate never replaces one."""
    return next((r for r in reversed(view.runs) if r.rule and not r.replicate and stage in (None, r.stage)), None)


def screen_plan(view: View) -> tuple[int, float, float] | None:
    """A frozen screen's number of tasks, and the gains that advance and harm."""
    if not (view.freeze and view.freeze["power"]):
        return None
    tasks = view.freeze["power"][0]["tasks"]
    return tasks, *screen_bars(Stage.model_validate(view.spec["stage"][0]), tasks)


def promised_rule(view: View) -> str | None:
    """The first stage's rule, for a frozen entry with no result to quote it from."""
    if plan := screen_plan(view):
        return "On {} tasks, a gain of {:+.3g} or more will advance, and {:+.3g} or less will be harmful.".format(*plan)
    return assays.RULE if view.freeze else None


def outcome(run: Run) -> list[Block]:
    if run.rule and run.stage == "assay":
        return assays.judgement(run)
    if run.rule:
        return stages.judgement(run.verdict or "", run.labels, run.rule, run.measures, run.arms)
    if run.verdict:
        return [Text([mark("invalid"), " · A validity check failed, so this is no finding. ", *run.errors[-1:]])]
    if run.source == "imported":
        missing = [arm for arm in run.arms if arm not in {each["arm"] for each in run.imports}]
        return [Text(["Not yet judged. Arms still to import: ", *joined(missing), "."])]
    return [Text(["Not yet measured: the run is unfinished.", *(f" It stopped with: {e}" for e in run.errors[-1:])])]


def section(view: View, stage: str) -> Section:
    own = [run for run in view.runs if run.stage == stage]
    main = decisive(view, stage) or next((run for run in reversed(own) if not run.replicate), None)
    blocks: list[Block] = [Text("Not yet measured." + _why_not(view, stage))]
    if main:
        blocks = [*outcome(main), *_looks(main), *assays.detail(main), Facts(_conditions(main)), *_probes(main)]
    for run in own:
        if run is not main:
            title = f"{'Replicate' if run.replicate else 'Another attempt'}, batch {run.batch}"
            aside = " It stands beside the verdict and does not change it." * run.replicate
            blocks += [Text(title, "heading"), Text(f"Begun {when(run.started)}.{aside}", "aside"), outcome(run)[0]]
            blocks += [Fold("Its measures", [*outcome(run)[1:], Facts(_conditions(run))])] if run.rule else []
    return Section(TITLES[stage], blocks)


def _why_not(view: View, stage: str) -> str:
    if stage != "confirm" or view.due == stage:
        return ""
    screen = decisive(view, "screen")
    if screen and screen.verdict != "advances":
        return " The screen did not advance, so it will not run."
    return " It runs only after a screen that advances."


def _conditions(run: Run) -> list[tuple[str, Line]]:
    rows: list[tuple[str, Line]] = [
        ("Evaluation set", code(run.evaluation_set)),
        ("Batch", code(run.batch)),
        ("Run", _SOURCES.get(run.source, run.source)),
    ]
    if run.source != "imported" and run.arms and run.rule:
        checked = " and ".join(dict.fromkeys(probe["when"] for probe in run.probes))
        rows.append(("Liveness", f"every arm was probed {checked} the run" if checked else "not proven"))
    if run.rule and run.errors:
        rows.append(("Resumed after", "; ".join(run.errors)))
    return rows


def _probes(run: Run) -> list[Block]:
    blocks: list[Block] = []
    if run.probes:
        rows = [
            [probe["when"], arm, *(number(proof.get(key)) for key in ("shift", "noise")), _amplified(proof)]
            for probe in run.probes
            for arm, proof in probe["arms"].items()
        ]
        title = "How far each arm moved the probe's log-probabilities"
        blocks.append(Fold(title, [Table(["when", "arm", "shift", "noise", ""], rows)]))
    if run.imports:
        files: list[list[Line]] = [
            [each["arm"], each["format"], source["name"], code(source["sha256"])]
            for each in run.imports
            for source in each["sources"]
        ]
        blocks.append(Fold("The imported files", [Table(["arm", "format", "file", "sha256"], files)]))
    return blocks


def _amplified(proof: Json) -> str:
    loud = proof.get("amplified")
    return f"within the noise; a copy {loud['by']} times as large moved it by {number(loud['shift'])}" if loud else ""


def _looks(run: Run) -> list[Block]:
    if not (looks := run.details.get("looks")):
        return []
    rows = [
        [
            str(i),
            number(look["tasks"]),
            signed(look["gain"]),
            *(fixed(look[k], "+", 2) for k in ("z", "futility", "success")),
        ]
        for i, look in enumerate(looks, 1)
    ]
    caption = f"The sequential test goes on while z lies between its bounds. It stopped at look {len(looks)}."
    return [
        Figure("looks", {"path": looks}, caption, Table(["look", "tasks", "gain", "z", "futility", "success"], rows))
    ]


def flipped(run: Run) -> list[Block]:
    """Lost tasks come first."""
    blocks: list[Block] = []
    for won, verb, measure in ((False, "lost", "reference_only"), (True, "won", "edit_only")):
        if not (own := [flip for flip in run.flips if flip.won == won]):
            continue
        total = run.measures[measure].value
        blocks.append(Text(f"{TITLES[run.stage]}: {count(total, 'task')} {verb}", "heading"))
        if all(flip.edit is None for flip in own):
            blocks += [Text([*joined(code(flip.task) for flip in own), Span(" (no replies were recorded)", "quiet")])]
        else:
            pairs = [
                Replies(
                    Span(flip.task, "quiet"),
                    _cut(flip.prompt),
                    [(_side("reference", not won), _cut(flip.reference)), (_side("edit", won), _cut(flip.edit))],
                )
                for flip in own
            ]
            rest = pairs[_IN_VIEW:]
            blocks += [*pairs[:_IN_VIEW], *([Fold(f"{len(rest)} more {verb}", rest)] if rest else [])]
        if total > len(own):
            blocks.append(Text(f"The other {number(total - len(own))} are in the raw observations.", "aside"))
    return blocks


def _side(arm: str, solved: bool) -> Line:
    return [f"{arm} ", Span("solved", "good") if solved else Span("failed", "bad")]


def _cut(text: str | None) -> str:
    if text is None:
        return NONE
    over = len(text) - _LONGEST_TEXT
    return f"{text[:_LONGEST_TEXT]} [{over:,} more characters]" if over > 0 else text
