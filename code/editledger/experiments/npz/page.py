"""The story of an NP/Z assay: the development curve, the held-out effects, and what they cannot show."""

from editledger.pages.blocks import Block, Figure, Fold, Items, Line, Section, Table, Text, spans
from editledger.pages.teller import Teller
from editledger.pages.words import code, count, fixed, interval, labelled, number, percent, signed
from editledger.record.view import Run, View
from editledger.schema.measures import Measure

_SITES = {"block": "whole output", "attn": "attention write", "mlp": "MLP write"}
_EFFECTS = {
    "baseline_interaction": "no patch, whole completion",
    "verb_interaction": "no patch, first word",
    "patch_interaction": "comma patch",
    "patch_into_no_comma": "into no comma",
    "patch_into_comma": "into comma",
    "lexical_interaction": "lexical control",
    "random_interaction": "random control",
    "over_lexical": "patch over lexical",
    "over_random": "patch over random",
}
_HEADLINE = (
    "patch_interaction",
    "patch_into_no_comma",
    "patch_into_comma",
    "lexical_interaction",
    "random_interaction",
)
METHOD = (
    "The state at the noun is swapped between a sentence with a comma and the same sentence without. The effect is "
    "the shift toward the comma's reading, beyond the shift with a verb that takes no object. Controls push the state "
    "equally far in lexical and random directions."
)
RULE = (
    "Worth following if the development effect, and the held-out baseline interaction, patch interaction and both "
    "contrasts with controls, all have positive means."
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

    def answers(self, view: View, run: Run | None) -> list[tuple[str, Block]]:
        held_up = f"{_MEANINGS[run.verdict or '']} {_against_controls(run)}" if run else "Not yet measured."
        return [
            ("Which part was patched?", Text(_site(view, run))),
            ("How?", Text(METHOD)),
            ("Did it hold up?", Text(held_up)),
        ]

    def figure(self, view: View, run: Run | None) -> Figure | None:
        return _figure(run) if run else None

    def sections(self, view: View) -> list[Section]:
        return [_limits()]


def _site(view: View, run: Run | None) -> str:
    part = _SITES[view.spec["assay"].get("site", "block")]
    if not run:
        return f"One block's {part} at the noun. Development families choose the block, and no weight changes."
    return (
        f"The {part} of block {number(run.measures['selected_block'].value)}, at the noun. The block was chosen on "
        "development families and recorded before any held-out one was run. No weight changes."
    )


def _finding(run: Run) -> str:
    effect, families = run.measures["test.patch_interaction"], run.details["families"]["test"]
    return (
        f"On {count(len(families), 'held-out family', 'held-out families')}, the patch moved the preference by "
        f"{fixed(effect.value, '+', 2)} nats beyond the intransitive control (95% interval {interval(effect, 2)})."
    )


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
        for name, words in _EFFECTS.items()
    ]
    block = number(run.measures["selected_block"].value)
    return [
        Text([*spans(labelled(run.verdict, run.labels)), f" · Block {block} was selected. ", _finding(run)]),
        Text(run.rule or "", "aside"),
        Table(["effect, in nats", "held out", "95% interval", "development", "95% interval", "measure"], rows),
    ]


def _cells(measure: Measure) -> list[str]:
    return [fixed(measure.value, "+", 2), interval(measure, 2)]


def _figure(run: Run) -> Figure:
    families = run.details["families"]["test"].values()
    rows = [
        {
            "label": _EFFECTS[name],
            **vars(run.measures[f"test.{name}"]),
            "main": name.startswith("patch"),
            "dots": [family[name] for family in families],
        }
        for name in _HEADLINE
    ]
    table = Table(
        ["effect", "mean", "95% interval"], [[_EFFECTS[n], *_cells(run.measures[f"test.{n}"])] for n in _HEADLINE]
    )
    caption = "Held-out means with 95% intervals, both directions, and the controls. Each small dot is one family."
    return Figure("forest", {"rows": rows, "axis": "shift toward the comma's reading, in nats"}, caption, table, False)


def _detail(run: Run) -> list[Block]:
    curve, selected = run.details["curve"], int(run.measures["selected_block"].value)
    rows = [[str(i), *_cells(Measure(**point)), "selected" * (i == selected)] for i, point in enumerate(curve)]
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
        blocks.append(Fold(title, [Table(["family", *(_EFFECTS[n] for n in names)], own)]))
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


def _limits() -> Section:
    points = [
        "It shows no mechanism. A patch carries over everything in a state at once, so an effect says that something "
        "useful was there, and nothing of what it is or where it was worked out.",
        "The two kinds of verb differ in meaning and frequency as well as in grammar, and any of these could interact "
        "with a comma.",
        "The score compares two particular endings of unequal length. It is no probability of a reading, and its later "
        "words are scored after the ambiguity has passed.",
        "A comma moves the noun one token along, so a patch also crosses positions.",
        "The intervals resample a handful of purpose-written families. They describe those sentences, and are no test "
        "of significance.",
        "The controls sample only a few directions, and a push of that length may leave the states that the model ever "
        "meets.",
        "The result belongs to this checkpoint and this construction. Its held-out families are now seen, and cannot "
        "confirm a later design.",
    ]
    return Section("What this cannot show", [Items(points)])
