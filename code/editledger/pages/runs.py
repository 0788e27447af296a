"""The story of an entry's runs: how each was made, and what stands beside it."""

from editledger.pages.blocks import Block, Facts, Fold, Line, Section, Table, Text
from editledger.pages.teller import Teller
from editledger.pages.words import code, joined, mark, number, when
from editledger.record.files import Json
from editledger.record.view import Run, View

TITLES = {"screen": "Screen", "confirm": "Confirmation", "assay": "Assay"}
_SOURCES = {
    "local": "locally, all arms over one loaded base",
    "imported": "in another harness, and imported",
    "vllm": "on a vLLM server",
    "llama.cpp": "on a llama.cpp server",
    "harness": "through the author's harness",
}


def outcome(run: Run, teller: Teller) -> list[Block]:
    if run.rule:
        return teller.judgement(run)
    if run.verdict:
        return [Text([mark("invalid"), " · A validity check failed, so this is no finding. ", *run.errors[-1:]])]
    if run.source == "imported":
        missing = [arm for arm in run.arms if arm not in {each["arm"] for each in run.imports}]
        return [Text(["Not yet judged. Arms still to import: ", *joined(missing), "."])]
    return [Text(["Not yet measured: the run is unfinished.", *(f" It stopped with: {e}" for e in run.errors[-1:])])]


def section(view: View, stage: str, teller: Teller) -> Section:
    own = [run for run in view.runs if run.stage == stage]
    main = view.decisive(stage) or next((run for run in reversed(own) if not run.replicate), None)
    blocks: list[Block] = [Text("Not yet measured." + _why_not(view, stage))]
    if main:
        detail = teller.detail(main) if main.rule else []
        blocks = [*outcome(main, teller), *detail, Facts(_conditions(main)), *_probes(main)]
    for run in own:
        if run is not main:
            blocks += _beside(run, teller)
    return Section(TITLES[stage], blocks)


def _beside(run: Run, teller: Teller) -> list[Block]:
    title, aside = "Another attempt", f"Begun {when(run.started)}."
    if run.replicate:
        title, aside = "Replicate", f"{aside} It stands beside the verdict and does not change it."
    headline, *measures = outcome(run, teller)
    blocks: list[Block] = [Text(f"{title}, batch {run.batch}", "heading"), Text(aside, "aside"), headline]
    if run.rule:
        blocks.append(Fold("Its measures", [*measures, Facts(_conditions(run))]))
    return blocks


def _why_not(view: View, stage: str) -> str:
    if stage != "confirm" or view.due == stage:
        return ""
    screen = view.decisive("screen")
    if screen and screen.verdict != "advances":
        return " The screen did not advance, so it will not run."
    return " It runs only after a screen that advances."


def _conditions(run: Run) -> list[tuple[str, Line]]:
    rows: list[tuple[str, Line]] = [
        ("Evaluation set", code(run.set or run.evaluation_set)),
        ("Batch", code(run.batch)),
        ("Run", _SOURCES.get(run.source, run.source)),
    ]
    if run.source != "imported" and run.arms and run.rule:
        checked = " and ".join(dict.fromkeys(probe["when"] for probe in run.probes))
        rows.append(("Liveness", f"every arm was probed {checked} the run" if checked else "not proven"))
    if run.restarts:
        rows.append(("Restarts", str(run.restarts)))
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
