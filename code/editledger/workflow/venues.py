"""Where a stage's shards run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from editledger.edits.factors import Adapter, zeros_like
from editledger.errors import BadInput
from editledger.formats.tasks import read_tasks
from editledger.schema.stages import SCORERS, Stage, arm_names
from editledger.trials.runner import InProcess, Runner
from editledger.trials.trial import Trial
from editledger.workflow.adapters import adapters, champion
from editledger.workflow.experiment import Experiment


@dataclass(frozen=True)
class Venue:
    """What `run` was told about machines. None of it reaches the record."""


def source_of(experiment: Experiment, name: str, venue: Venue) -> str:
    """How the record names the way in which a stage runs. Refuses one that cannot run."""
    if name != "assay":
        stage = experiment.entry.stage_named(name)
        if read_tasks(experiment.material(stage.tasks))[0].kind == "outside":
            raise BadInput(
                f"The tasks in {stage.tasks} have no `prompt`, `messages` or `choices`, so they cannot run here. "
                "Run them in your own harness and use `editledger import`."
            )
    return "local"


def trial_of(batch: Sequence[Experiment], stage: Stage, repeat: int) -> Trial:
    first = batch[0]
    increments: dict[str, Adapter] = {}
    for experiment in batch:
        own = adapters(experiment, arm_names(0, experiment.entry.stage_named(stage.name).controls or 0))
        increments |= {f"{arm}@{experiment.name}": adapter for arm, adapter in own.items()}
    zero = zeros_like(increments[f"edit@{first.name}"])
    references = dict.fromkeys(stage.arms[: stage.references], zero)
    scorer = None if stage.scorer in SCORERS else first.source(stage.scorer)
    return Trial(stage, champion(first), references | increments, first.protocol(stage.protocol), scorer, repeat)


@contextmanager
def runner_for(batch: Sequence[Experiment], stage: Stage, repeat: int, venue: Venue) -> Iterator[Runner]:
    from editledger.backends.local import Local

    trial = trial_of(batch, stage, repeat)
    yield InProcess(Local(batch[0].engine, trial.champion, trial.increments), trial)
