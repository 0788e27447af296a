"""Arms of any form, in the groups in which they can run."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update
from editledger.adapters.whole_models import WholeModel
from editledger.engine.core import Engine
from editledger.engine.start import start_beside
from editledger.engine.updates import Updates

T = TypeVar("T")


class Lineup:
    """The adapters run together on the base. Each whole model runs alone, on an engine of its own."""

    def __init__(
        self, engine: Engine, increments: Sequence[Update], champion: Adapter | None = None, apart: Collection[int] = ()
    ) -> None:
        self._engine = engine
        self._whole = {arm: own for arm, own in enumerate(increments) if isinstance(own, WholeModel)}
        adapters = {arm: own for arm, own in enumerate(increments) if not isinstance(own, WholeModel)}
        self._together = list(adapters)
        alone = [place for place, arm in enumerate(adapters) if arm in apart]
        self._updates = Updates(engine, list(adapters.values()), champion, alone)

    def each(self, work: Callable[[Updates, list[int]], Sequence[T]]) -> list[T]:
        """A result for each arm. `work` is handed a group and its arms' numbers, and gives one for each of those."""
        results: dict[int, T] = {}

        def run(updates: Updates, arms: list[int]) -> None:
            results.update(zip(arms, updates.engine.within_memory(lambda: work(updates, arms)), strict=True))

        if self._together:
            run(self._updates, self._together)
        held = self._engine.beside.arm if self._engine.beside else None
        for arm in sorted(self._whole, key=lambda arm: self._whole[arm].settings != held):
            run(Updates(start_beside(self._engine, self._whole[arm]), [{}]), [arm])
        return [results[arm] for arm in sorted(results)]
