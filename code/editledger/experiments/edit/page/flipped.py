"""The tasks that flipped, with both replies."""

from collections import Counter

from editledger.pages.blocks import Block, Fold, Line, Replies, Span, Text
from editledger.pages.runs import TITLES
from editledger.pages.words import NONE, code, count, joined, number
from editledger.record.view import Flip, Run

_IN_VIEW = 2
_LONGEST_TEXT = 1200


def flipped(run: Run, solved_means: str) -> list[Block]:
    """Lost tasks come first."""
    blocks: list[Block] = []
    for won, verb, measure in ((False, "lost", "reference_only"), (True, "won", "edit_only")):
        own = [flip for flip in run.flips if flip.won == won]
        if not own:
            continue
        total = run.measures[measure].value
        blocks.append(Text(f"{TITLES[run.stage]}: {count(total, 'task')} {verb}", "heading"))
        blocks.append(Text(f"{solved_means} {_reasons(run, won)}".strip(), "aside"))
        if all(flip.edit is None for flip in own):
            why = "the set is private, so its texts are not published" if run.private else "no replies were recorded"
            blocks += [Text([*joined(code(flip.task) for flip in own), Span(f" ({why})", "quiet")])]
        else:
            pairs = [
                Replies(
                    Span(flip.task, "quiet"),
                    _cut(flip.prompt),
                    [
                        (_side("reference", not won, flip), _cut(flip.reference)),
                        (_side("edit", won, flip), _cut(flip.edit)),
                    ],
                )
                for flip in own
            ]
            rest = pairs[_IN_VIEW:]
            blocks += [*pairs[:_IN_VIEW], *([Fold(f"{len(rest)} more {verb}", rest)] if rest else [])]
        if total > len(own):
            blocks.append(Text(f"The other {number(total - len(own))} are in the raw observations.", "aside"))
    return blocks


def _reasons(run: Run, won: bool) -> str:
    counts = run.recount.wins if won else run.recount.losses
    listed = "; ".join(f"{reason}: {times}" for reason, times in Counter(counts).most_common() if reason)
    return f"Why the {'reference' if won else 'edit'} did not solve these. {listed.capitalize()}." if listed else ""


def _side(arm: str, solved: bool, flip: Flip) -> Line:
    return [f"{arm} ", Span("solved", "good") if solved else Span(flip.unsolved or "failed", "bad")]


def _cut(text: str | None) -> str:
    if text is None:
        return NONE
    over = len(text) - _LONGEST_TEXT
    return f"{text[:_LONGEST_TEXT]} [{over:,} more characters]" if over > 0 else text
