"""power: what the rules can detect."""

from contextlib import suppress

from editledger.errors import BadInput
from editledger.experiments.edit.power import Power, frozen_stages, recorded_noise, stage_power
from editledger.experiments.edit.rules.version2 import PLACEBOS
from editledger.record.events import Freeze, Result
from editledger.record.log import Ledger, records
from editledger.record.workspace import Where, Workspace
from editledger.schema.stage import Stage


def power(
    entry: str | None = None,
    *,
    tasks: int | None = None,
    disagreement: float | None = None,
    gain: float | None = None,
    workspace: Where = ".",
) -> list[Power]:
    """What each rule can detect: an entry's own rules, or the default ones.

    `disagreement` is the share of tasks on which identical arms differ, and `gain` a share of the tasks.
    """
    if (
        (tasks is not None and tasks < 1)
        or not 0 <= (disagreement or 0) <= 1
        or not (gain is None or 1e-4 <= gain <= 1)
    ):
        raise BadInput("Give at least one task, and `disagreement` and `gain` as shares of the tasks, such as 0.05.")
    stages = [(Stage(name="screen", tasks="-"), 120), (Stage(name="confirm", tasks="-", placebos=PLACEBOS), 960)]
    ledger: Ledger = {}
    base = None
    if entry:
        place = Workspace.find(workspace)
        ledger = records(place, (Freeze, Result))
        record = ledger[place.entry_name(entry)]
        stages = frozen_stages(record)
        base = record.frozen.base["sha256"]
    else:
        with suppress(BadInput):  # the default rules need no workspace
            ledger = records(Workspace.find(workspace), (Freeze, Result))
    noise = recorded_noise(ledger, base) if disagreement is None else (disagreement, "given")
    return [stage_power(stage, tasks or size, *noise, gain) for stage, size in stages]
