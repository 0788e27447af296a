"""The NP/Z assay's raw scores to its selection, measures and verdict. The family is the unit."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from editledger.experiments.assay import SPLITS
from editledger.record.files import Json
from editledger.record.runs import Judgement
from editledger.schema.measures import Measure, Measures

ASSAY = (
    "baseline_interaction",
    "verb_interaction",
    "patch_interaction",
    "patch_into_no_comma",
    "patch_into_comma",
    "lexical_interaction",
    "random_interaction",
    "over_lexical",
    "over_random",
)
ASSAY_CHECKS = ("identity_error", "median_norm_mismatch", "largest_norm_mismatch")

MEASURES = ["selected_block", *(f"{split}.{name}" for split in SPLITS for name in (*ASSAY, *ASSAY_CHECKS))]
RANDOM = ("random1", "random2", "random3")
_MUST_BE_POSITIVE = (
    "dev.patch_interaction",
    "test.baseline_interaction",
    "test.patch_interaction",
    "test.over_lexical",
    "test.over_random",
)


class _Family:
    """One family's rows, by condition, intervention and block."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str, int | None], Json] = {}

    def margin(self, condition: str, intervention: str = "baseline", block: int | None = None) -> float:
        row = self.rows[condition, intervention, block]
        return float(row["main_logp"] - row["object_logp"])

    def interaction(self, *, first_word: bool = False) -> float:
        def value(condition: str) -> float:
            return self.rows[condition, "baseline", None]["first_word_logp"] if first_word else self.margin(condition)

        optional, intransitive = (value(f"{v}_comma") - value(f"{v}_no_comma") for v in ("optional", "intransitive"))
        return optional - intransitive

    def into(self, recipient: str, intervention: str, block: int) -> float:
        """The shift toward the comma reading, beyond the intransitive verb's."""
        optional, intransitive = (
            self.margin(f"{verb}_{recipient}", intervention, block) - self.margin(f"{verb}_{recipient}")
            for verb in ("optional", "intransitive")
        )
        return (optional - intransitive) * (1 if recipient == "no_comma" else -1)

    def effect(self, intervention: str, block: int) -> float:
        return (self.into("no_comma", intervention, block) + self.into("comma", intervention, block)) / 2

    def effects(self, block: int) -> dict[str, float]:
        cross, lexical = self.effect("cross", block), self.effect("lexical", block)
        random = fmean(self.effect(name, block) for name in RANDOM)
        return {
            "baseline_interaction": self.interaction(),
            "verb_interaction": self.interaction(first_word=True),
            "patch_interaction": cross,
            "patch_into_no_comma": self.into("no_comma", "cross", block),
            "patch_into_comma": self.into("comma", "cross", block),
            "lexical_interaction": lexical,
            "random_interaction": random,
            "over_lexical": cross - lexical,
            "over_random": cross - random,
        }


def _families(rows: Iterable[Json]) -> dict[str, _Family]:
    families: dict[str, _Family] = {}
    for row in rows:
        families.setdefault(row["family"], _Family()).rows[row["condition"], row["intervention"], row["block"]] = row
    return dict(sorted(families.items()))


def curve(sweep: Sequence[Json]) -> list[Measure]:
    """The development effect of each block."""
    from editledger.statistics.bootstrap import bootstrap  # numpy would slow `show`

    families = _families(sweep).values()
    blocks = sorted({row["block"] for row in sweep} - {None})
    return [bootstrap([family.effect("cross", block) for family in families]) for block in blocks]


def select(effects: Sequence[Measure]) -> int:
    """The largest signed mean; of equals, the earliest."""
    return max(range(len(effects)), key=lambda block: effects[block].value)


def judge_assay(sweep: Sequence[Json], rows: Sequence[Json]) -> Judgement:
    from editledger.statistics.bootstrap import bootstrap

    effects = curve(sweep)
    block = select(effects)
    measures: Measures = {"selected_block": Measure(block)}
    by_family = {}
    for split in SPLITS:
        own = [row for row in rows if row["split"] == split]
        by_family[split] = {name: family.effects(block) for name, family in _families(own).items()}
        measures |= {f"{split}.{name}": bootstrap([f[name] for f in by_family[split].values()]) for name in ASSAY}
        controls = [row for row in own if row["intervention"] in ("lexical", *RANDOM)]
        mismatch = [abs(r["actual_norm"] / r["requested_norm"] - 1) if r["requested_norm"] else 0.0 for r in controls]
        measures[f"{split}.identity_error"] = Measure(identity_error(own))
        measures[f"{split}.median_norm_mismatch"] = Measure(median(mismatch))
        measures[f"{split}.largest_norm_mismatch"] = Measure(max(mismatch))
    verdict = "worth-following" if all(measures[name].value > 0 for name in _MUST_BE_POSITIVE) else "not-supported"
    rule = f"Worth following if all of these means are positive: {', '.join(_MUST_BE_POSITIVE)}."
    return Judgement(verdict, rule, measures, {"curve": [vars(effect) for effect in effects], "families": by_family})


def first_word_effect(rows: Sequence[Json]) -> float:
    """How much of the held-out patch effect lies in the main completion's first word, in nats."""
    test = [row | {"main_logp": row["first_word_logp"], "object_logp": 0} for row in rows if row["split"] == "test"]
    block = next(row["block"] for row in test if row["intervention"] == "cross")
    return fmean(family.effect("cross", block) for family in _families(test).values())


def identity_error(rows: Sequence[Json]) -> float:
    """In nats: how far a patch of a state with itself moved either score, or their margin."""
    baseline = {(row["family"], row["condition"]): row for row in rows if row["intervention"] == "baseline"}
    errors = []
    for row in rows:
        if row["intervention"] == "identity":
            main, other = (row[k] - baseline[row["family"], row["condition"]][k] for k in ("main_logp", "object_logp"))
            errors += [abs(main), abs(other), abs(main - other)]
    return float(max(errors))
