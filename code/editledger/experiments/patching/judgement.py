"""A patching assay's raw margins to its selection, controls, measures and verdict."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import fsum

from editledger.errors import InvalidRun
from editledger.experiments.assay import SPLITS
from editledger.experiments.patching.schema import Patching, PatchingEntry
from editledger.experiments.patching.sites import Site, candidates
from editledger.record.files import Json, sha256
from editledger.record.runs import Judgement
from editledger.schema.measures import Measure, Measures

NOISE = tuple(f"noise{number}" for number in range(1, 4))
RANDOM = tuple(f"random{number}" for number in range(1, 20))
_IN_NATS = ("clean_margin", "corrupt_margin", "gap")
_SHARES = ("recovered", "noise", "random", "over_noise", "over_random")
_PLAIN = ("best_random", "identity_error", "largest_norm_mismatch")
MEASURES = [f"{split}.{name}" for split in SPLITS for name in (*_IN_NATS, *_SHARES, *_PLAIN)]
_LEAST_UNITS = 5
"""Fewer than five agree in sign by chance more than one time in twenty, so no interval over them can be trusted."""
_MUST_BE_POSITIVE = ("gap", "recovered", "over_noise", "over_random")
RULE = (
    "Worth following if, on five or more test items or groups, the selected sites do more than each of 19 random "
    "sets, and four 95% intervals lie above zero: the gap between clean and corrupt, the sites' share of it, and "
    "their leads over noise and over the random sets' mean."
)
_LISTED_ITEMS = 50
"""Of each split, for the page. The observations hold them all."""


def shares(assay: Patching, sweep: Sequence[Json]) -> dict[Site, float]:
    """The share of the development gap that each site moves alone, in the sweep's order."""
    gap = _nonzero([row["clean"] - row["corrupt"] for row in sweep], "dev")
    return {Site.named(name): fsum(_swept(assay, sweep, name)) / gap + 0.0 for name in sweep[0]["patched"]}


def _swept(assay: Patching, sweep: Sequence[Json], name: str) -> list[float]:
    unpatched = "corrupt" if assay.restores else "clean"
    return [_oriented(assay, row["patched"][name] - row[unpatched]) for row in sweep]


def _oriented(assay: Patching, change: float) -> float:
    """Positive toward the other prompt's margin: up from the corrupt one, or down from the clean one."""
    return change if assay.restores else -change


def _nonzero(gaps: Sequence[float], split: str) -> float:
    total = fsum(gaps)
    if abs(total) < 1e-4 * len(gaps):
        raise InvalidRun(
            f"On the {split} items, clean and corrupt prompts give the same mean margin, so there is no gap to "
            "share out. Start a new entry whose corrupt prompts change the answer."
        )
    return total


def select(assay: Patching, effects: dict[Site, float]) -> list[Site]:
    """The largest signed shares; of equals, the earliest."""
    return sorted(candidates(assay, list(effects)), key=lambda site: -effects[site])[: assay.select]


def random_sets(assay: Patching, effects: dict[Site, float], selected: Sequence[Site]) -> dict[str, list[Site]]:
    """Each set has a stand-in for every selected site: another site of its layer, or of the nearest that has one.

    A site that did nothing at all, such as one before the first difference, is too easy to beat, and comes late.
    A selected site comes last, when nothing else is left.
    """
    pool, chosen = candidates(assay, list(effects)), set(selected)
    sets: dict[str, list[Site]] = {}
    for name in RANDOM:
        queues: dict[tuple[bool, bool, int, str], deque[tuple[str, Site]]] = defaultdict(deque)
        for lot, other in sorted((sha256(f"{name} {site.name}".encode()), site) for site in pool):
            queues[other in chosen, not effects[other], other.layer, other.part].append((lot, other))
        sets[name] = []
        for site in selected:
            ranked = {
                (taken, idle, abs(layer - site.layer), part != site.part, queue[0][0]): queue
                for (taken, idle, layer, part), queue in queues.items()
                if queue
            }
            sets[name].append(ranked[min(ranked)].popleft()[1])
    return sets


def identity_error(rows: Sequence[Json]) -> float:
    """In nats: how far a patch of states with themselves moved either score, or their margin."""
    errors = []
    for row in rows:
        scores = row["log_probs"]
        answer, foil = (after - before for after, before in zip(scores["identity"], scores["unpatched"], strict=True))
        errors += [abs(answer), abs(foil), abs(answer - foil)]
    return float(max(errors))


def _ratio(rows: Sequence[Json], above: Sequence[float], below: Sequence[float]) -> Measure:
    """A ratio of sums. Its interval resamples groups, or else items, with the ratio linearised about its value."""
    from editledger.statistics.bootstrap import bootstrap  # numpy would slow `show`

    total = fsum(below)
    value = fsum(above) / total
    residuals: dict[str, float] = {}
    for row, top, bottom in zip(rows, above, below, strict=True):
        residuals[row["unit"]] = residuals.get(row["unit"], 0) + top - value * bottom
    spread = bootstrap([value + residual * len(residuals) / total for residual in residuals.values()])
    return Measure(value, spread.low, spread.high)


class _Split:
    """The items of one split, under the selected sites' patches and their controls."""

    def __init__(self, assay: Patching, name: str, rows: Sequence[Json]) -> None:
        self._assay = assay
        self.rows = [row for row in rows if row["split"] == name]
        self.gaps = _less(self.margins("clean"), self.margins("corrupt"))
        self._gap = _nonzero(self.gaps, name)

    def margins(self, run: str) -> list[float]:
        return [row["log_probs"][run][0] - row["log_probs"][run][1] for row in self.rows]

    def effects(self, *runs: str) -> list[float]:
        """For each item, in nats, averaged over these runs."""
        changes = [_less(self.margins(run), self.margins("unpatched")) for run in runs]
        return [_oriented(self._assay, fsum(own) / len(runs)) for own in zip(*changes, strict=True)]

    def share(self, run: str) -> float:
        return fsum(self.effects(run)) / self._gap

    def measures(self, selected: Sequence[Site]) -> Measures:
        rows, ones = self.rows, [1.0] * len(self.rows)
        together, noise, random = self.effects("together"), self.effects(*NOISE), self.effects(*RANDOM)
        in_nats = zip(_IN_NATS, (self.margins("clean"), self.margins("corrupt"), self.gaps), strict=True)
        moved = dict(
            zip(_SHARES, (together, noise, random, _less(together, noise), _less(together, random)), strict=True)
        )
        moved |= {site.name: self.effects(site.name) for site in selected}
        pushed = [row["norms"] for row in rows if row["norms"]["together"]]
        mismatches = [abs(norms[name] / norms["together"] - 1) for norms in pushed for name in NOISE]
        return {
            **{name: _ratio(rows, values, ones) for name, values in in_nats},
            **{name: _ratio(rows, values, self.gaps) for name, values in moved.items()},
            "best_random": Measure(max(map(self.share, RANDOM))),
            "identity_error": Measure(identity_error(rows)),
            "largest_norm_mismatch": Measure(max(mismatches, default=0.0)),
        }

    def details(self) -> Json:
        together = self.effects("together")
        columns = zip(self.rows, self.margins("clean"), self.margins("corrupt"), together, strict=True)
        listed = [
            {"item": row["item"], **row["text"], "clean_margin": clean, "corrupt_margin": corrupt, "effect": effect}
            for row, clean, corrupt, effect in columns
        ]
        return {
            "items": len(self.rows),
            "units": len({row["unit"] for row in self.rows}),
            "moved": sum(effect > 0 for effect in together),
            "noise": [self.share(name) for name in NOISE],
            "random": [self.share(name) for name in RANDOM],
            "listed": listed[:_LISTED_ITEMS],
        }


def _less(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [one - other for one, other in zip(first, second, strict=True)]


def judge_patching(entry: PatchingEntry, sweep: Sequence[Json], rows: Sequence[Json]) -> Judgement:
    assay = entry.assay
    effects = shares(assay, sweep)
    selected = select(assay, effects)
    measures: Measures = {}
    details: Json = {"intervention": assay.intervention, "selected": [site.name for site in selected]}
    for name in SPLITS:
        split = _Split(assay, name, rows)
        measures |= {f"{name}.{key}": measure for key, measure in split.measures(selected).items()}
        details[name] = split.details()
    gaps = [row["clean"] - row["corrupt"] for row in sweep]
    for prediction in entry.prediction:  # any cell is a measure, but only those that were predicted get an interval
        source, _, cell = prediction.measure.partition(".")
        if source == "sweep":
            measures[prediction.measure] = _ratio(sweep, _swept(assay, sweep, cell), gaps)
    details["sweep"] = {site.name: share for site, share in effects.items()}
    details["tokens"] = sweep[0]["tokens"]
    sets = random_sets(assay, effects, selected)
    details["random_sets"] = [" ".join(site.name for site in sites) for sites in sets.values()]

    met = {name: (measures[f"test.{name}"].low or 0) > 0 for name in _MUST_BE_POSITIVE}
    met["best_random"] = measures["test.recovered"].value > measures["test.best_random"].value
    met["units"] = details["test"]["units"] >= _LEAST_UNITS
    details["unmet"] = [name for name, holds in met.items() if not holds]
    return Judgement("not-supported" if details["unmet"] else "worth-following", RULE, measures, details)
