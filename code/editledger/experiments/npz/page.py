"""The story of an NP/Z assay: the development curve, the held-out effects, and what they cannot show."""

from typing import NamedTuple

from editledger.pages.blocks import Block, Figure, Fold, Items, Line, Section, Table, Text, spans
from editledger.pages.teller import Teller
from editledger.pages.words import code, count, fixed, interval, labelled, number, percent, signed
from editledger.record.view import Run, View
from editledger.schema.measures import Measure

_SITES = {"block": "whole output", "attn": "attention write", "mlp": "MLP write"}
_SHIPPED_FAMILIES = "702634d3c16599ac"
"""Their evaluation set. Other materials may be of any construction, and their rows hold no text to tell by."""


class _Words(NamedTuple):
    """What a page calls the parts of the materials."""

    cue: str
    place: str
    controls: str
    """The sentences whose effect is taken off."""
    method: str
    limits: tuple[str, ...]

    @property
    def effects(self) -> dict[str, str]:
        return {
            "baseline_interaction": "no patch, whole completion",
            "verb_interaction": "no patch, first word",
            "patch_interaction": f"{self.cue} patch",
            "patch_into_no_comma": f"into no {self.cue}",
            "patch_into_comma": f"into {self.cue}",
            "lexical_interaction": "lexical control",
            "random_interaction": "random control",
            "over_lexical": "patch over lexical",
            "over_random": "patch over random",
        }


_COMMA = _Words(
    "comma",
    "the noun",
    "the intransitive control",
    "The state at the noun is swapped between a sentence with a comma and the same sentence without. The effect is "
    "the shift toward the comma's reading, beyond the shift with a verb that takes no object.",
    (
        "The two kinds of verb differ in meaning and frequency as well as in grammar, and any of these could interact "
        "with a comma.",
        "A comma moves the noun one token along, so a patch also crosses positions.",
        "The families are model-written, and no person has judged whether they are natural.",
    ),
)
_ANY = _Words(
    "cue",
    "the prefix's last token",
    "the control prefixes",
    "A family has an ambiguous prefix and a control prefix, each with and without a cue that settles the reading. The "
    "state at the last token is swapped between the two forms. The effect is the shift toward the cue's reading, "
    "beyond the same shift in the control.",
    (
        "The ambiguous and the control prefixes differ in more than their ambiguity, and any difference could "
        "interact with the cue.",
        "Where the cue changes the number of tokens, a patch also crosses positions.",
        "Nothing in the record shows that a person has judged whether the families are natural.",
    ),
)
_HEADLINE = (
    "patch_interaction",
    "patch_into_no_comma",
    "patch_into_comma",
    "lexical_interaction",
    "random_interaction",
)
RULE = (
    "Worth following if five means are positive: the patch's effect on the development families and, on the held-out "
    "ones, the unpatched effect, the patch's effect, and its leads over the lexical and the random controls."
)
_MEANINGS = {
    "worth-following": "Enough to look further. That is no claim about a mechanism.",
    "not-supported": "No. At least one of the effects that the rule asks for was not positive.",
}


class NpzTeller(Teller):
    def finding(self, run: Run) -> str:
        return _finding(run)

    def result(self, run: Run) -> str:
        return f"{signed(run.measures['test.patch_interaction'].value)} nats, held out"

    def judgement(self, run: Run) -> list[Block]:
        return _judgement(run)

    def detail(self, run: Run) -> list[Block]:
        return _detail(run)

    def promised_rule(self, view: View) -> str:
        return RULE

    def caveats(self, view: View, run: Run | None) -> dict[str, Line]:
        return {"Rule": RULE} if run else {}  # the recorded rule says the same in the measures' names

    def answers(self, view: View, run: Run | None) -> list[tuple[str, Block]]:
        held_up = f"{_MEANINGS[run.verdict or '']} {_against_controls(run)}" if run else "Not yet measured."
        return [
            ("Which part was patched?", Text(_site(view, run))),
            (
                "How?",
                Text(f"{_words(run).method} Controls push the state equally far in lexical and random directions."),
            ),
            ("Did it hold up?", Text(held_up)),
        ]

    def figure(self, view: View, run: Run | None) -> Figure | None:
        return _figure(run) if run else None

    def sections(self, view: View) -> list[Section]:
        return [_limits(_words(view.decisive()))]


def _words(run: Run | None) -> _Words:
    return _COMMA if run and run.evaluation_set == _SHIPPED_FAMILIES else _ANY


def _site(view: View, run: Run | None) -> str:
    part = _SITES[view.spec["assay"].get("site", "block")]
    place = _words(run).place
    if not run:
        return f"One block's {part} at {place}. Development families choose the block, and no weight changes."
    return (
        f"The {part} of block {number(run.measures['selected_block'].value)}, at {place}. Of all blocks but the last, "
        "it had the largest mean effect on the development families, and it went on record before any held-out one "
        "was run. No weight changes."
    )


def _finding(run: Run) -> str:
    effect, families = run.measures["test.patch_interaction"], run.details["families"]["test"]
    finding = (
        f"On {count(len(families), 'held-out family', 'held-out families')}, the patch at block "
        f"{number(run.measures['selected_block'].value)} moved the preference by {fixed(effect.value, '+', 2)} nats "
        f"beyond {_words(run).controls} (95% interval {interval(effect, 2)})."
    )
    if "first_word" in run.details:
        finding += f" The main completion's first word accounts for {fixed(run.details['first_word'], '+', 2)}."
    return finding


def _against_controls(run: Run) -> str:
    families = run.details["families"]["test"].values()
    lexical, random = (fixed(run.measures[f"test.{kind}_interaction"].value, "+", 2) for kind in ("lexical", "random"))
    return (
        f"The effect is positive in {sum(f['patch_interaction'] > 0 for f in families)} of {len(families)} families. "
        f"The lexical control gave {lexical} nats, and the random ones {random}."
    )


def _judgement(run: Run) -> list[Block]:
    rows: list[list[Line]] = [
        [words, *_cells(run.measures[f"test.{name}"]), *_cells(run.measures[f"dev.{name}"]), code(name)]
        for name, words in _words(run).effects.items()
    ]
    return [
        Text([*spans(labelled(run.verdict, run.labels)), " · ", _finding(run)]),
        Text(RULE, "aside"),
        Table(["effect, in nats", "held out", "95% interval", "development", "95% interval", "measure"], rows),
    ]


def _cells(measure: Measure) -> list[str]:
    return [fixed(measure.value, "+", 2), interval(measure, 2)]


def _figure(run: Run) -> Figure:
    words = _words(run)
    families = run.details["families"]["test"].values()
    rows = [
        {
            "label": words.effects[name],
            **vars(run.measures[f"test.{name}"]),
            "main": name.startswith("patch"),
            "dots": [family[name] for family in families],
        }
        for name in _HEADLINE
    ]
    table = Table(
        ["effect", "mean", "95% interval"], [[words.effects[n], *_cells(run.measures[f"test.{n}"])] for n in _HEADLINE]
    )
    caption = "Held-out means with 95% intervals, both directions, and the controls. Each small dot is one family."
    return Figure(
        "forest", {"rows": rows, "axis": f"shift toward the {words.cue}'s reading, in nats"}, caption, table, False
    )


def _detail(run: Run) -> list[Block]:
    curve, selected = run.details["curve"], int(run.measures["selected_block"].value)
    rows = [[str(i), *_cells(Measure(**point)), "selected" if i == selected else ""] for i, point in enumerate(curve)]
    caption = (
        "The patch's effect at each block on the development families, with 95% intervals. The last block is left "
        "out. The peak was picked from this curve, so its height flatters it."
    )
    blocks: list[Block] = [
        Text("The development curve", "heading"),
        Figure(
            "curve",
            {"points": curve, "selected": selected},
            caption,
            Table(["block", "effect", "95% interval", ""], rows),
        ),
    ]
    for split, title in (("test", "Each held-out family"), ("dev", "Each development family")):
        names = ("baseline_interaction", *_HEADLINE)
        own = [[name, *(fixed(f[n], "+", 2) for n in names)] for name, f in run.details["families"][split].items()]
        blocks.append(Fold(title, [Table(["family", *(_words(run).effects[n] for n in names)], own)]))
    median, largest, identity = (
        [run.measures[f"{split}.{check}"].value for split in ("test", "dev")]
        for check in ("median_norm_mismatch", "largest_norm_mismatch", "identity_error")
    )
    columns = (("held out", "development"), map(percent, median), map(percent, largest), map(number, identity))
    checks = list(zip(*columns, strict=True))
    return [
        *blocks,
        Text("Norm mismatch between the controls and the patch", "heading"),
        Table(["families", "median", "largest", "identity patch's error, in nats"], checks),
    ]


def _limits(words: _Words) -> Section:
    points = [
        "It shows no mechanism. A patch carries over everything in a state at once, so an effect says that something "
        "useful was there, and nothing of what it is or where it was worked out.",
        *words.limits,
        "The score compares two particular endings, whatever their lengths. It is no probability of a reading, and its "
        "later words are scored after the ambiguity has passed.",
        "The intervals resample purpose-written families. They describe those sentences, and are no test of "
        "significance.",
        "The controls sample only a few directions, and a push of that length may leave the states that the model ever "
        "meets.",
        "The result belongs to this checkpoint and this construction. Its held-out families are now seen, and cannot "
        "confirm a later design.",
    ]
    return Section("What this cannot show", [Items(points)])
