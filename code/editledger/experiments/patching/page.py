"""The story of a patching assay: the held-out result, the maps, the materials, and what they cannot show."""

from editledger.experiments.patching.judgement import RULE
from editledger.experiments.patching.maps import PARTS, maps, share
from editledger.experiments.patching.schema import Patching
from editledger.experiments.patching.sites import Site
from editledger.pages.blocks import Block, Facts, Figure, Fold, Items, Line, Section, Table, Text, spans
from editledger.pages.teller import Teller
from editledger.pages.words import code, count, fixed, interval, joined, labelled, number
from editledger.record.view import Run, View
from editledger.schema.measures import Measure

_INTERVENTIONS = {
    "clean-into-corrupt": "The model reads the corrupt prompt, and the site gets its state from the clean one.",
    "corrupt-into-clean": "The model reads the clean prompt, and the site gets its state from the corrupt one.",
    "mean": "The model reads the clean prompt, and the site gets its mean state over the development prompts.",
    "zero": "The model reads the clean prompt, and the site is set to zero.",
}
_POSITIONS = {
    "last": "at the last token",
    "all": "at all tokens at once",
    "each": "at each token in turn",
    "spans": "at each marked span in turn",
}
_NATS = {"clean_margin": "clean prompts", "corrupt_margin": "corrupt prompts", "gap": "the gap"}
_SHARES = {
    "recovered": "selected together",
    "noise": "noise",
    "random": "random sets",
    "over_noise": "lead over noise",
    "over_random": "lead over random sets",
}
_FAILURES = {
    "gap": "the clean prompts did not clearly beat the corrupt ones",
    "recovered": "the share is not clearly above zero",
    "over_noise": "the patch has no clear lead over noise",
    "over_random": "the patch has no clear lead over random sets of sites",
    "best_random": "a random set of sites did as well",
    "units": "there are too few test items or groups to tell",
}
_FEW_UNITS = 20
_STRONGEST = 6
_SHOWN_ITEMS = 3


class PatchingTeller(Teller):
    """Its words follow the entry's sites, positions and intervention."""

    def finding(self, run: Run) -> str:
        recovered, selected = run.measures["test.recovered"], run.details["selected"]
        sites = selected[0] if len(selected) == 1 else f"the {len(selected)} selected {_plural(selected)}"
        doing = "ablating" if run.details["intervention"] in ("mean", "zero") else "patching"
        failures = _failures(run)
        but = f" But {failures[0]}." if failures else ""
        return (
            f"On {count(run.details['test']['items'], 'held-out item')}, {doing} {sites} {_verb(run)} "
            f"{_whole(recovered.value)} of the gap between clean and corrupt prompts "
            f"(95% interval {_whole(recovered.low)} to {_whole(recovered.high)}).{but}"
        )

    def result(self, run: Run) -> str:
        return f"{_whole(run.measures['test.recovered'].value)} of the gap {_verb(run)}, held out"

    def judgement(self, run: Run) -> list[Block]:
        head = ["held out", "95% interval", "development", "95% interval", "measure"]
        alone = {name: f"{name} alone" for name in _alone(run)}
        shares: list[list[Line]] = [
            [words, *_share_cells(run.measures[f"test.{name}"]), *_share_cells(run.measures[f"dev.{name}"]), code(name)]
            for name, words in (_SHARES | alone).items()
        ]
        nats: list[list[Line]] = [
            [words, *_nat_cells(run.measures[f"test.{name}"]), *_nat_cells(run.measures[f"dev.{name}"]), code(name)]
            for name, words in _NATS.items()
        ]
        return [
            Text([*spans(labelled(run.verdict, run.labels)), " · ", self.finding(run)]),
            Text(run.rule or "", "aside"),
            Table(["share of the gap", *head], shares),
            Table(["margin, in nats", *head], nats),
        ]

    def detail(self, run: Run) -> list[Block]:
        return [*maps(run.details), *_strongest(run), *_checks(run)]

    def promised_rule(self, view: View) -> str:
        return RULE

    def answers(self, view: View, run: Run | None) -> list[tuple[str, Block]]:
        assay = _assay(view)
        how = (
            f"{_INTERVENTIONS[assay.intervention]} The score is the margin: the answer's log-probability less the "
            "foil's. No weight changes."
        )
        if assay.subspace:
            how += f" Only the directions in {assay.subspace} change."
        return [
            ("Which parts were patched?", Text(_parts(assay, run))),
            ("How?", Text(how)),
            ("Did it hold up?", Text(_held_up(run) if run else "Not yet measured.")),
        ]

    def figure(self, view: View, run: Run | None) -> Figure | None:
        if not run:
            return None
        names = ["recovered", *_alone(run)[:_STRONGEST], "noise", "random"]
        rows = []
        for name in names:
            ends = {key: 100 * value for key, value in vars(run.measures[f"test.{name}"]).items()}
            dots = [100 * value for value in run.details["test"].get(name, [])]
            rows.append({"label": _SHARES.get(name, name), **ends, "main": name == "recovered", "dots": dots})
        numbers = [[_SHARES.get(name, name), *_share_cells(run.measures[f"test.{name}"])] for name in names]
        caption = (
            "Held-out shares with 95% intervals: the selected sites together and alone, and the controls. "
            "Each small dot is one draw of a control."
        )
        data = {"rows": rows, "axis": f"% of the gap {_verb(run)}"}
        return Figure("forest", data, caption, Table(["patch", "share", "95% interval"], numbers), brief=False)

    def sections(self, view: View) -> list[Section]:
        if view.mistake or "assay" not in view.spec:
            return []
        assay, run = _assay(view), view.decisive()
        return [
            Section("Materials", _materials(assay, run) if run else []),
            Section("What this cannot show", [Items(_limits(assay, run))]),
        ]


def _assay(view: View) -> Patching:
    return Patching.model_validate(view.spec["assay"])


def _verb(run: Run) -> str:
    return "recovered" if run.details["intervention"] == "clean-into-corrupt" else "removed"


def _plural(selected: list[str]) -> str:
    return "heads" if all(Site.named(name).part == "head" for name in selected) else "sites"


def _alone(run: Run) -> list[str]:
    selected: list[str] = run.details["selected"]
    return selected if len(selected) > 1 else []


def _whole(value: float | None) -> str:
    return f"{fixed(100 * (value or 0), '', 0)}%"


def _share_cells(measure: Measure) -> list[str]:
    return [share(measure.value), f"{share(measure.low)} to {share(measure.high)}"]


def _nat_cells(measure: Measure) -> list[str]:
    return [fixed(measure.value, "+", 2), interval(measure, 2)]


def _parts(assay: Patching, run: Run | None) -> Line:
    swept = "; ".join(f"every {PARTS[part]} {_POSITIONS[assay.positions_of(part)]}" for part in assay.sites)
    if not run:
        return f"First {swept}, on development items. The strongest {assay.select} go on to the test items."
    return [
        f"First {swept}, on development items. The strongest, ",
        *joined(map(code, run.details["selected"])),
        ", went on record before any held-out item was run.",
    ]


def _failures(run: Run) -> list[str]:
    return [_FAILURES[name] for name in run.details["unmet"]]


def _held_up(run: Run) -> str:
    measures, test, failures = run.measures, run.details["test"], _failures(run)
    moved = "rose" if _verb(run) == "recovered" else "fell"
    opening = f"No: {'; '.join(failures)}." if failures else "Enough to look further."
    return (
        f"{opening} The margin {moved} in {test['moved']} of {test['items']} items. Noise of the same "
        f"length moved {share(measures['test.noise'].value)} of the gap, and the best of {len(test['random'])} random "
        f"sets of sites {share(measures['test.best_random'].value)}."
    )


def _strongest(run: Run) -> list[Block]:
    """Sites that push the other way are never selected, so this is where they show."""
    shares = {Site.named(name): value for name, value in run.details["sweep"].items()}
    parts = {Site.named(name).part for name in run.details["selected"]}
    ranked = sorted((site for site in shares if site.part in parts), key=lambda site: -shares[site])
    rows = []
    for one, other in list(zip(ranked, reversed(ranked), strict=True))[:_STRONGEST]:
        toward = [one.name, share(shares[one])] if shares[one] > 0 else ["", ""]
        against = [other.name, share(shares[other])] if shares[other] < 0 else ["", ""]
        rows.append(toward + against)
    return [
        Text("The strongest sites of each sign, on the development items", "heading"),
        Table(["positive", "share", "negative", "share"], rows),
    ]


def _checks(run: Run) -> list[Block]:
    sets = [
        [sites, share(value)]
        for sites, value in zip(run.details["random_sets"], run.details["test"]["random"], strict=True)
    ]
    identity, mismatch = (
        max(run.measures[f"{split}.{check}"].value for split in ("dev", "test"))
        for check in ("identity_error", "largest_norm_mismatch")
    )
    checks: list[tuple[str, Line]] = [
        ("Identity patch", f"largest change of a score: {number(identity)} nats"),
        ("Noise", f"largest mismatch with the patch's length: {mismatch:.2%}"),
    ]
    return [Fold("Each random set", [Table(["sites", "held-out share"], sets)]), Facts(checks)]


def _materials(assay: Patching, run: Run) -> list[Block]:
    dev, test = run.details["dev"], run.details["test"]
    sizes = f" holds {count(dev['items'], 'development item')} and {count(test['items'], 'test item')}."
    if test["units"] < test["items"]:
        sizes += f" Intervals resample whole groups, of which the test items make {test['units']}."
    texts = ["clean", "corrupt", "answer", "foil"]
    examples = [[item[key].strip() for key in texts] for item in test["listed"][:_SHOWN_ITEMS]]
    blocks: list[Block] = [Text([code(assay.materials), sizes]), Table(texts, examples)]
    for split, name in ((test, "test"), (dev, "development")):
        rows = [
            [item["item"], *(item[key].strip() for key in texts)]
            + [fixed(item[key], "+", 2) for key in ("clean_margin", "corrupt_margin", "effect")]
            for item in split["listed"]
        ]
        title = f"Each {name} item" if len(rows) == split["items"] else f"The first {len(rows)} {name} items"
        blocks.append(Fold(title, [Table(["item", *texts, "clean margin", "corrupt margin", "nats moved"], rows)]))
    return blocks


def _limits(assay: Patching, run: Run | None) -> list[str]:
    points = [
        "It shows no mechanism. An effect says that a state matters here, and not what it holds or how it is used."
    ]
    if assay.restores:
        points.append(
            "A site that restores the answer is enough for it. The model may not need it: others can step in."
        )
    else:
        points.append("A site that the model needs can look idle, if later ones make up for its loss.")
    if assay.ablates:
        points.append("Ablation leaves states that the model never meets, and removes all that a site does at once.")
    else:
        points.append("Only what differs between the two prompts can show. A part that serves both alike stays blank.")
    if "block" in assay.selectable:
        points.append(
            "A block's output holds all that came before it, so later blocks inherit the effect of earlier ones."
        )
    if assay.subspace:
        points.append("A patch within a subspace can wake a pathway that the unpatched model does not use.")
    if any(assay.positions_of(part) == "last" for part in assay.selectable):
        points.append("Sites were selected at the last token alone, which misses those that act earlier in the prompt.")
    points += [
        "Each cell is patched alone, so a map misses sites that matter only together, and its shares need not add up.",
        "The margin compares two particular strings. It can move because the foil did, or while both become unlikely.",
    ]
    if run and run.details["test"]["units"] < _FEW_UNITS:
        points.append(
            f"The intervals resample only {run.details['test']['units']} items or groups, so they are too narrow."
        )
    points.append(
        "The result belongs to this checkpoint and these prompts, and nothing here checks that they are natural or "
        "varied. Once run, the test items cannot confirm a later design."
    )
    return points
