"""The five questions that a reader asks first, answered in plain words. Each term is explained where it appears."""

from statistics import fmean

from editledger.experiments.edit.page import measures, safeguards, weights
from editledger.experiments.edit.page.breakdowns import lopsided, parts_of
from editledger.experiments.edit.page.recount import RIGHT_BUT_LONG
from editledger.pages.blocks import Line, Span, Style
from editledger.pages.words import count, number, signed
from editledger.record.files import Json
from editledger.record.view import Run, View
from editledger.schema.arms import EDIT, with_role

_HELPED: dict[str, tuple[str, Style]] = {
    "advances": ("Perhaps.", "even"),
    "no-gain": ("No.", "warn"),
    "harmful": ("No, it did harm.", "bad"),
    "not-confirmed": ("Not reliably.", "warn"),
}
_SOLVED = {
    "contains": "the reply holds an answer",
    "closed-contains": "the reply holds an answer and ends within {max_tokens} tokens",
    "exact": "the reply is exactly an answer",
    "number": "the reply arrives at the right number",
    "letter": "the reply picks the right letter",
    "contains-all": "the reply holds every answer",
    "contains-none": "the reply holds none of the listed phrases",
    "matches": "the reply matches a pattern",
    "matches-none": "the reply matches none of the listed patterns",
}
_NOT_PROMOTED = {
    "no-gain": "It did not pass the screen, the first and lenient test.",
    "harmful": "It did harm.",
    "not-confirmed": "Its gain did not hold on fresh tasks.",
    "not-specific": "It was not shown to beat chance, and a champion must be.",
    "side-effects": "It was not shown to keep within its guardrails, and a champion must be.",
    "invalid": "Its run was invalid, and must be made again.",
}


def brief(view: View, run: Run | None) -> list[tuple[str, Line]]:
    rows: list[tuple[str, Line]] = [("What changed?", weights.in_short(view))]
    if run:
        rows += [
            ("Did it help?", _helped(view, run)),
            ("What did it cost?", _cost(view, run)),
            ("Would chance have done as well?", _chance(run)),
        ]
    else:
        rows.append(("Did it help?", "Not yet measured."))
    return [*rows, ("Is it champion?", _champion(view))]


def _answer(word: str, tone: Style, *sentences: str) -> Line:
    return [Span(word, tone), *(f" {sentence}" for sentence in sentences if sentence)]


def _stage(view: View, run: Run) -> Json:
    return dict(next(own for own in view.spec["stage"] if own["name"] == run.stage))


def _helped(view: View, run: Run) -> Line:
    gain = run.measures["gain"].value
    said = [
        measures.gain_sentence(run.measures, run.details, against="the model without it"),
        _zero_in_interval(run),
        solved_means(view, run),
        lopsided(parts_of(run.measures, run.details, run.recount), gain),
        _wins_of_length(run),
    ]
    return _answer(*_HELPED.get(run.verdict or "", ("Yes.", "good")), *said)


def _zero_in_interval(run: Run) -> str:
    if run.verdict in _HELPED or (run.measures["gain"].low or 0) > 0:
        return ""
    return "That interval is stricter than the one-sided test that it passed."


def solved_means(view: View, run: Run) -> str:
    if not view.freeze:  # a damaged record may have lost it
        return ""
    stage = _stage(view, run)
    if stage["metric"] != "solved":
        return ""
    if run.source in ("imported", "harness"):
        return "Solved means that the author's harness said so."
    if "edit.margin" in run.measures and "edit.closed" not in run.measures:
        return "Solved means that the right choice was the likeliest."
    if stage["scorer"] not in _SOLVED:
        return f"Solved is as {stage['scorer']} marks the reply."
    return f"Solved means that {_SOLVED[stage['scorer']].format_map(stage)}."


def _wins_of_length(run: Run) -> str:
    wins, long = sum(run.recount.wins.values()), run.recount.wins.get(RIGHT_BUT_LONG)
    return f"In {long} of its {count(wins, 'win')}, the other reply was right but too long." if long else ""


def _cost(view: View, run: Run) -> Line:
    """A confirmation that stopped short of its guardrails leaves the screen's as the latest word."""
    guarded = next((own for own in (run, view.decisive("screen")) if own and own.details.get("guardrails")), run)
    guardrails = guarded.details.get("guardrails", [])
    losses = [_fewer_right(run), _damage(view)]
    if not guardrails:
        unknown = "No guardrail, or test for damage on other tasks, was run."
        if any(losses):
            return _answer("Something.", "warn", *losses, unknown)
        return _answer("Not known.", "warn", unknown)
    changes = "; ".join(safeguards.in_short(own, guarded.measures) for own in guardrails)
    said = f"On its guardrails, which test for damage elsewhere: {changes}."
    outcomes = {own["outcome"] for own in guardrails}
    if "fails" in outcomes:
        return _answer("Too much.", "bad", said, *losses)
    if outcomes != {"holds"}:
        return _answer("Perhaps too much.", "warn", said, *losses)
    return _answer("Within its limits.", "warn" if any(losses) else "good", said, *losses)


def _fewer_right(run: Run) -> str:
    """Where a reply must also end to be solved, a gain can hide a loss of right answers."""
    right = {arm: run.measures.get(f"{arm}.correct") for arm in run.arms}
    counts = {arm: measure.value for arm, measure in right.items() if measure}
    if EDIT not in counts or "correct" in run.recount.aggregates or run.measures["gain"].value <= 0:
        return ""
    lost = fmean(counts[arm] for arm in with_role("reference", counts)) - counts[EDIT]
    return f"It gave {count(lost, 'fewer right answer')}." if lost > 0 else ""


def _damage(view: View) -> str:
    if not view.pretest or view.pretest["verdict"] != "damaging":
        return ""
    return "A pre-test found that it disturbs text that it was not aimed at."


def _chance(run: Run) -> Line:
    if run.details.get("race"):
        return _against_placebos(run)
    gains = [run.measures[f"{arm}.gain"].value for arm in with_role("control", run.arms)]
    if not gains:
        return _answer("Not tested.", "warn", "No meaningless change was run beside it.")
    spread = " to ".join(dict.fromkeys([signed(min(gains)), signed(max(gains))]))
    own = signed(run.measures["gain"].value)
    gained = "It gained" if measures.in_tasks(run.details) else "Summed over the tasks, it gained"
    said = f"{gained} {own}, and {count(len(gains), 'control')} (random changes of its size) gained {spread}."
    if "metric" not in run.details and run.verdict in ("confirmed", "not-specific"):
        p = f"direction p {number(run.measures['direction_p'].value)}"
        if run.verdict == "confirmed":
            return _answer("Unlikely.", "good", said, f"One more control would seldom match it ({p}).")
        return _answer("Possibly.", "warn", said, f"They vary so much that one more could match it ({p}, too high).")
    if max(gains) >= run.measures["gain"].value:
        return _answer("Yes.", "warn", said)
    return _answer("Not settled.", "even", said, "Placebos, the stricter test, were not run.")


def _against_placebos(run: Run) -> Line:
    lanes = run.details["race"]
    placebos = f"{count(len(lanes), 'placebo')} (meaningless edits that move the model as much)"
    level = sum(lane["lead"] <= 0 for lane in lanes)
    if level:
        return _answer("Yes.", "bad", f"Of {placebos}, {level} did as well or better.")
    odds = f"as one more of them would 1 time in {len(lanes) + 1}"
    if run.verdict == "confirmed":
        return _answer("Unlikely.", "good", f"It beat all {placebos}, {odds}.")
    return _answer("Not settled.", "warn", f"It led its {placebos}, {odds}.")


def _is_overtaken(view: View) -> bool:
    return bool(view.next and view.next.startswith("editledger new"))


def _champion(view: View) -> Line:
    generation = next((own.about["generation"] for own in view.timeline if own.kind == "promote"), None)
    if view.problems:
        promoted = "It was promoted, but its record" if generation else "Its record"
        return _answer("No.", "bad", f"{promoted} fails verification.")
    if view.state == "withdrawn":
        return _answer("No.", "warn", "It was promoted, and then withdrawn." if generation else "It was withdrawn.")
    if generation:
        said = f"It was promoted to generation {generation}: the model on which later edits build."
        return _answer("Yes, but undermined.", "bad", said) if view.doubts else _answer("Yes.", "good", said)
    what = "A champion is the edit on which later ones build."
    if view.obstacle:
        again = "So it would have to be tested again, on top of that one." if _is_overtaken(view) else ""
        return _answer("No.", "warn", what, view.obstacle, again)
    if view.verdict in _NOT_PROMOTED:
        return _answer("No.", "warn", what, _NOT_PROMOTED[view.verdict])
    if view.verdict in ("confirmed", "improved"):
        return _answer("Not yet.", "even", what, "This one has earned it, and waits to be promoted.")
    if not any(stage["name"] == "confirm" for stage in view.spec["stage"]):
        return _answer("No.", "even", what, "That takes a confirmation on fresh tasks, and this entry plans none.")
    return _answer("Not yet.", "even", what, "This one must first be confirmed on fresh tasks.")
