"""The verdict rules by version. A freeze takes the latest, and an entry is always judged by its own."""

from collections.abc import Sequence
from typing import Protocol

from editledger.experiments.edit.evidence import Evidence, Needed
from editledger.experiments.edit.rules import version1, version2
from editledger.record.runs import Judgement
from editledger.schema.stage import Stage


class Rules(Protocol):
    """One version's module."""

    def judge(self, evidence: Evidence) -> Judgement | Needed: ...

    def measure_names(self, stage: Stage, behaviours: Sequence[str], guardrails: Sequence[str]) -> list[str]: ...


RULES: dict[int, Rules] = {1: version1, 2: version2}
