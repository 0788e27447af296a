"""All arms over one base loaded in this process."""

from collections.abc import Sequence

import numpy as np

from editledger.adapters.factors import Adapter, norm
from editledger.engine.core import Engine
from editledger.engine.decode import decode
from editledger.engine.score import log_probs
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

    def __init__(self, engine: Engine, champion: Adapter, increments: dict[str, Adapter]) -> None:
        self.engine, self.tokens = engine, engine.tokens
        self._champion, self._increments = champion, increments
        self._held: tuple[list[str], Updates] | None = None

    def _updates(self, arms: Sequence[str]) -> Updates:
        if not self._held or self._held[0] != list(arms):
            # The second reference shares nothing with the first, or their agreement would prove nothing.
            apart = [i for i, arm in enumerate(arms) if arm == SECOND_REFERENCE]
            increments = [self._increments[arm] for arm in arms]
            self._held = list(arms), Updates(self.engine, increments, self._champion, apart)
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
            if headroom(movement) <= 0 and norm(self._increments[arm]):
                raise InvalidRun(f"The arm {arm} is not zero, yet it moves no log-probability, so it is not live.")
        return proof

    def generate(self, arms: Sequence[str], requests: Sequence[Request], temperature: float) -> list[list[Ids]]:
        return self.engine.within_memory(lambda: decode(self.engine, self._updates(arms), requests, temperature))

    def score(self, arms: Sequence[str], continued: Sequence[tuple[Ids, int]]) -> list[Array]:
        return self.engine.within_memory(lambda: log_probs(self.engine, self._updates(arms), continued))
