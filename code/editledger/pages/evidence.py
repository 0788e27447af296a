"""What lets a reader check an entry: its predictions, its text, its times, its hashes and its raw files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from editledger.pages import findings
from editledger.pages.blocks import Block, Code, Facts, Fold, Items, Line, Prose, Span, Table, Text
from editledger.pages.words import code, entry_link, joined, mark, number, percent, when
from editledger.record.files import Json
from editledger.record.predictions import Scored, for_one_arm, score
from editledger.record.view import Moment, View
from editledger.schema.entry import Prediction

_EVENTS = {
    "fit": "Directions fitted",
    "build": "Weights built",
    "pretest": "Pre-tested: {verdict}",
    "sweep": "Variants swept",
    "search": "Settings searched",
    "inherit": "Copied from a draft, with its tuning history",
    "freeze": "Frozen",
    "placebos": "Placebos made",
    "restart": "The run was taken up again",
    "unmeasured": "The guardrail {guardrail} could not be measured",
    "start": "The {stage} began, as batch {batch}",
    "probe": "Arms probed {when} the run",
    "selection": "Selected: {selected}",
    "import": "The {stage}'s {arm} imported",
    "result": "The {stage} ended: {verdict}",
    "error": "The run stopped on an error",
    "note": "Note added",
    "withdraw": "Withdrawn",
    "promote": "Promoted to generation {generation}",
}
_FLAGS = {"replicate": "replicate", "invalid": "invalid", "correction": "a correction"}


@dataclass(frozen=True)
class Copy:
    """A file that is published beside a page."""

    name: str
    """From the page."""
    data: bytes
    remark: str = ""
    """What it is, unless it is the recorded file, byte for byte."""


@dataclass(frozen=True)
class Setting:
    """What lies around a page: the files beside it, and where its workspace is."""

    files: Mapping[str, Copy] = field(default_factory=dict)
    """By their paths in the workspace."""
    source: str | None = None
    """The workspace's web address. Empty if none was given, and None for a reader who is in the workspace."""

    def link(self, path: str) -> str:
        return quote(self.files[path].name) if path in self.files else ""


def forecasts(view: View) -> list[Scored]:
    """The frozen predictions, or those that a valid draft would freeze."""
    if view.freeze or view.mistake:
        return view.predictions
    return [score(Prediction.model_validate(written), {}) for written in view.spec.get("prediction", [])]


def _amount(p: Scored, value: float | None) -> str:
    sign = "+" if p.versus or p.measure.endswith("gain") else ""
    return percent(value, sign) if p.change == "fraction" else number(value, sign)


def predicted(p: Scored) -> str:
    low, high = _amount(p, p.low), _amount(p, p.high)
    return f"{high} or less" if p.low is None else f"{low} or more" if p.high is None else f"{low} to {high}"


def predictions(view: View) -> list[Block]:
    if not (scored := forecasts(view)):
        return [Text("None were written.")]
    rows: list[list[Line]] = []
    for p in scored:
        notes = [f"against {'the references' if p.versus == 'references' else p.versus}"] * bool(p.versus)
        notes += ["crosses batches"] * p.crosses_batches + ["known at the freeze"] * (not p.forecast)
        if for_one_arm(p.measure) != p.measure:
            notes.append("the worst of them")
        measure: Line = [code(p.measure), *([Span(f" {', '.join(notes)}", "quiet")] if notes else [])]
        outcome = Span("not yet measured", "quiet") if p.value is None else mark(p.outcome)
        rows.append([outcome, measure, predicted(p), _amount(p, p.value)])
    blocks: list[Block] = [Table(["outcome", "measure", "predicted", "measured"], rows)]
    reasons: list[tuple[str, Line]] = [(p.measure, p.reason) for p in scored if p.reason]
    if reasons:
        blocks.append(Fold("Why these ranges", [Facts(reasons)]))
    fates = {"held": Span("not triggered", "good"), "missed": Span("triggered", "bad")}
    if falsifiers := [p for p in scored if p.falsifier]:
        rows = [
            [fates.get(p.outcome, Span("untested", "quiet")), p.falsifier or "", code(p.measure)] for p in falsifiers
        ]
        blocks += [Text("Falsifiers", "heading"), Table(["outcome", "what a miss would mean", "measure"], rows)]
    if any(p.crosses_batches for p in scored):
        blocks.append(
            Text("A prediction that crosses batches also carries whatever differed between the runs.", "aside")
        )
    return blocks


def text(view: View, lead: str) -> list[Block]:
    """`lead` is as much of the hypothesis as the reader has seen already."""
    fixed = f"Frozen on {when(view.freeze['time'])}, and shown as written." if view.freeze else "A draft can change."
    blocks: list[Block] = [Text(fixed, "aside")]
    if (hypothesis := str(view.spec.get("hypothesis", ""))).strip() != lead:
        blocks.append(Prose(hypothesis))
    if view.spec.get("approximations") and not view.mistake:
        blocks += [Text("Approximations", "heading"), Items(view.spec["approximations"])]
    if view.written:
        blocks.append(Fold("entry.toml", [Code(view.written)]))
    for note in view.notes:
        kind = "withdrawal" if note["kind"] == "withdraw" else "correction" if note["correction"] else "note"
        title = f"Later {kind}" if note["later"] else kind.capitalize()
        by = f", by {note['author']}" if note.get("author") else ""
        blocks += [Text([title, Span(f" {when(note['time'])}{by}", "quiet")], "heading"), Prose(note["text"])]
    return blocks


def _observations(view: View) -> list[str]:
    steps = [step["files"] for step in (view.fit, view.pretest, *view.sweeps, *view.searches) if step]
    return list(
        dict.fromkeys(
            path for files in (*steps, *(run.files + run.guardrail_files for run in view.runs)) for path in files
        )
    )


def timeline(view: View, setting: Setting) -> list[Block]:
    rows = [(when(m.time, exact=True), Span(_happened(m), link=setting.link(m.file))) for m in view.timeline]
    return [Facts(rows)] if rows else []


def _happened(moment: Moment) -> str:
    about = {key: "confirmation" if value == "confirm" else value for key, value in moment.about.items()}
    about["selected"] = ", ".join(about.get("selected", ()))
    flags = "".join(f" ({words})" for key, words in _FLAGS.items() if about.get(key))
    return _EVENTS.get(moment.kind, moment.kind).format_map(about) + flags


def provenance(view: View, setting: Setting) -> list[Block]:
    rows: list[tuple[str, Line]] = []
    if view.freeze:
        base = view.spec["base"]
        details = [base["revision"] and f"revision {base['revision']}", base["dtype"], base["quantize"]]
        rows += [
            ("Base", ", ".join(filter(None, [view.model, *details]))),
            ("Base's tensors", code(view.freeze["base"]["sha256"])),
        ]
        for title, key in (("Builds on", "parents"), ("Stacked on", "champions")):
            rows += [(title, joined(map(entry_link, view.freeze[key])))] * bool(view.freeze[key])
        rows += [(path, code(view.freeze["files"][kept])) for path, kept in view.freeze["materials"].items()]
    if view.fit:
        rows.append(("Directions", code(view.fit["directions"])))
    whole = (view.build or {}).get("checkpoint")
    if whole:
        rows.append((f"Tensors of {whole['name']}", code(whole["sha256"])))
    commands = ["editledger verify"]
    blocks: list[Block] = []
    if view.build:
        rows += findings.hashes(view.build["arms"])
        rows += findings.hashes(view.placebos["arms"]) if view.placebos else []
        commands.insert(0, f"editledger build {view.name}")
        blocks += [Text("Checker output", "heading"), findings.checker(view.build["arms"])]
    if rows:
        explained: Line = [
            "A folder's hash is what ",
            code("sha256sum * | sha256sum"),
            " prints in it. A model's covers the hashes of all its tensors. Any other is of one file's bytes.",
        ]
        blocks[:0] = [Text("What it rests on, with SHA256 hashes", "heading"), Facts(rows), Text(explained, "aside")]
    rebuilds = "rebuild the weights against their hashes, and " * bool(view.build)
    return [
        *_whereabouts(setting),
        Text(f"In a copy of the workspace, {rebuilds}recompute every verdict from its raw observations:"),
        Code("\n".join(commands)),
        *blocks,
        *_environments(view),
        Fold("Tasks, raw observations, and this page as JSON", _files(view, setting)),
    ]


def _whereabouts(setting: Setting) -> list[Block]:
    if setting.source is None:
        return []
    what = "The workspace is the folder that holds this ledger and all its materials. "
    if setting.source:
        return [Text([what, "It is at ", Span(setting.source, link=setting.source), "."])]
    return [Text(what + "Its address was not published, so ask the entry's author for it.")]


def _files(view: View, setting: Setting) -> list[Block]:
    extra = [path for path, copy in setting.files.items() if copy.remark]
    lines: list[Line] = [Span(f"editledger show {view.name} --json", "code", "entry.json")]
    for path in dict.fromkeys([*extra, *_observations(view)]):
        remark = setting.files[path].remark if path in setting.files else "only in the workspace"
        said = [Span(f" {remark}", "quiet")] if remark and setting.source is not None else []
        lines.append([Span(path, "code", setting.link(path)), *said])
    return [Items(lines)]


def _environments(view: View) -> list[Block]:
    steps = {"fit": view.fit, "build": view.build, "pre-test": view.pretest, "freeze": view.freeze}
    found = [(name, step["environment"]) for name, step in steps.items() if step]
    users: dict[str, list[str]] = {}
    for name, environment in (*found, *((run.stage, run.environment) for run in view.runs if run.environment)):
        users.setdefault(_described(environment), []).append(name)
    rows = [(", ".join(dict.fromkeys(names)), described) for described, names in users.items()]
    return [Fold("Environment", [Facts(rows)])] if rows else []


def _described(environment: Json) -> str:
    return ", ".join(_described(v) if isinstance(v, dict) else f"{key} {v}" for key, v in environment.items())
