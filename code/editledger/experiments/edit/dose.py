"""An arm's dose: its mean KL from the reference, on inputs that no stage uses."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update, scaled
from editledger.engine.core import Engine
from editledger.experiments.edit.pretest.observe import figures_of
from editledger.formats.tasks import Task, read_passages
from editledger.models.positions import Point
from editledger.models.tokens import Call, Ids, Tokens

_ORDINARY = Path(__file__).parents[2] / "templates/materials/ordinary-text.txt"
_PASSAGE = 48
_PASSAGES = 6
_CLOSE = 1.3
"""A factor within which a placebo's dose is left alone. The rules allow 1.5."""
_TRIES = 8
_LONGEST_STEP = 16
_NO_DOSE = 1e-9


def ordinary_passages() -> list[Task]:
    passages = read_passages(_ORDINARY)
    return passages[:: len(passages) // _PASSAGES][:_PASSAGES]


def ordinary_calls(tokens: Tokens) -> list[Call]:
    """A little prose: as raw text and, where the base has a chat template, as replies."""
    chosen = ordinary_passages()
    encoded = [ids[:_PASSAGE] for ids in tokens.encode([passage.continuation or "" for passage in chosen])]
    [asking] = tokens.prompts([Task(prompt="Write a few sentences.")])
    openings = [tokens.bos, asking if tokens.tokenizer.chat_template else tokens.bos]
    wholes = [(openings[number % 2] + ids)[-2 * _PASSAGE :] for number, ids in enumerate(encoded)]
    return [Call("", whole, len(whole) - len(ids)) for whole, ids in zip(wholes, encoded, strict=True)]


def ordinary_inputs(tokens: Tokens) -> list[Ids]:
    return [call.tokens for call in ordinary_calls(tokens)]


def doses(engine: Engine, champion: Adapter, arms: Mapping[str, Update], inputs: Sequence[Ids]) -> dict[str, float]:
    # A point needs a next token, though the KL does not read it.
    calls = [Call("", [*tokens, 0], 1) for tokens in inputs]
    points = [Point(call, at) for call in calls for at in range(1, len(call.tokens) - 1)]
    figures = figures_of(engine, [{}, *arms.values()], champion, points)
    return {arm: float(f"{kl:.6g}") for arm, kl in zip(arms, figures[1:, 1].mean(1), strict=True)}


def scales_for(
    engine: Engine, champion: Adapter, placebos: Mapping[str, Update], wanted: float, inputs: Sequence[Ids]
) -> tuple[dict[str, float], dict[str, float]]:
    """The multiple of each placebo that has the wanted dose, and the dose that was measured there."""
    searches = {arm: _Search(wanted) for arm in placebos}
    for _ in range(_TRIES):
        tried = {arm: scaled(placebos[arm], search.next) for arm, search in searches.items() if not search.done}
        if not tried:
            break
        for arm, dose in doses(engine, champion, tried, inputs).items():
            searches[arm].tell(dose)
    best = {arm: search.best for arm, search in searches.items()}
    return {arm: scale for arm, (scale, _) in best.items()}, {arm: dose for arm, (_, dose) in best.items()}


class _Search:
    """For one scale. KL grows as its square at first and more slowly later, so two tries give the power."""

    def __init__(self, wanted: float) -> None:
        self.next = 1.0
        self._wanted = max(wanted, _NO_DOSE)
        self._tries: list[tuple[float, float]] = []

    def _miss(self, dose: float) -> float:
        return math.log(self._wanted / max(dose, _NO_DOSE))

    @property
    def best(self) -> tuple[float, float]:
        return min(self._tries, key=lambda tried: abs(self._miss(tried[1])))

    @property
    def done(self) -> bool:
        return bool(self._tries) and abs(self._miss(self.best[1])) <= math.log(_CLOSE)

    def tell(self, dose: float) -> None:
        power = 2.0
        if self._tries and self._tries[-1][0] != self.next:
            scale, earlier = self._tries[-1]
            power = (self._miss(earlier) - self._miss(dose)) / math.log(self.next / scale)
        self._tries.append((self.next, dose))
        step = math.exp(self._miss(dose) / min(4, max(0.5, power)))
        self.next = float(f"{self.next * min(_LONGEST_STEP, max(1 / _LONGEST_STEP, step)):.4g}")
