"""All arms over one base loaded in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update, norm
from editledger.adapters.whole_models import WholeModel
from editledger.engine.core import Engine
from editledger.engine.decode import decode
from editledger.engine.lineup import Lineup
from editledger.engine.score import by_sequence, token_log_probs
from editledger.engine.start import describe
from editledger.engine.updates import Updates
from editledger.errors import InvalidRun
from editledger.execution.liveness import PROBE, headroom
from editledger.models.stored import Array
from editledger.models.tokens import Ids, Request
from editledger.record.files import Json
from editledger.record.values import Movement, Proof
from editledger.schema.arms import SECOND_REFERENCE


class Local:
    """Generates and scores under each arm on an engine, and proves that each arm moves it."""

    def __init__(self, engine: Engine, champion: Adapter, increments: Mapping[str, Update]) -> None:
        self.engine, self.tokens = engine, engine.tokens
        self._champion, self._increments = champion, increments
        self._held: tuple[list[str], Lineup] | None = None

    def _lineup(self, arms: Sequence[str]) -> Lineup:
        if not self._held or self._held[0] != list(arms):
            # The second reference shares nothing with the first, or their agreement would prove nothing.
            apart = [i for i, arm in enumerate(arms) if arm == SECOND_REFERENCE]
            increments = [self._increments[arm] for arm in arms]
            self._held = list(arms), Lineup(self.engine, increments, self._champion, apart)
        return self._held[1]

    def describe(self) -> Json:
        return describe(self.engine)

    def prove_live(self) -> Proof:
        arms = list(self._increments)
        [scores] = self.score(arms, [(self.tokens.raw([PROBE])[0], 1)])
        shifts = dict(zip(arms, np.abs(scores - scores[0]).max(1).tolist(), strict=True))
        noise = shifts.get(SECOND_REFERENCE, 0.0)
        proof = {arm: Movement(shift=shift, noise=noise) for arm, shift in shifts.items()}
        for arm, movement in proof.items():
            update = self._increments[arm]
            # A whole model has no hook that could be dead, and may differ only in tokens that the probe lacks.
            if headroom(movement) <= 0 and not isinstance(update, WholeModel) and norm(update):
                raise InvalidRun(f"The arm {arm} is not zero, yet it moves no log-probability, so it is not live.")
        return proof

    def generate(self, arms: Sequence[str], requests: Sequence[Request], temperature: float) -> list[list[Ids]]:
        def by_arm(updates: Updates, group: list[int]) -> list[tuple[Ids, ...]]:
            own = [replace(one, seeds=[one.seeds[arm] for arm in group]) if temperature else one for one in requests]
            return list(zip(*decode(updates.engine, updates, own, temperature), strict=True))

        return list(map(list, zip(*self._lineup(arms).each(by_arm), strict=True)))

    def score(self, arms: Sequence[str], continued: Sequence[tuple[Ids, int]]) -> list[Array]:
        by_arm = self._lineup(arms).each(lambda updates, _: list(token_log_probs(updates, continued)))
        return by_sequence(np.stack(by_arm), continued)
