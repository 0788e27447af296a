"""search: look for a draft's best settings on development tasks."""

from dataclasses import dataclass

from editledger.errors import BadInput
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.search.trade_off import recommended
from editledger.experiments.experiment import working_on
from editledger.experiments.runtime import Progress, Runtime
from editledger.record.events import Search
from editledger.record.files import Json
from editledger.record.values import SearchTrial
from editledger.record.workspace import Where


@dataclass(frozen=True)
class Searched:
    """What a search found."""

    name: str
    metric: str
    development_tasks: int
    trials: list[SearchTrial]
    tried: int
    """In all of the entry's searches."""
    recommended: Json | None
    """Keys of [edit]. None if no trial gained while it kept within the limits."""
    written: bool
    next: str | None


def search(
    entry: str,
    *,
    trials: int = 32,
    write: bool = False,
    workspace: Where = ".",
    device: str | None = None,
    progress: Progress | None = None,
) -> Searched:
    """Try settings until the draft has had so many `trials`. With `write`, put the recommended ones in its [edit]."""
    if trials < 1:
        raise BadInput("A search needs at least one trial.")
    with working_on(Runtime(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("search")
        from editledger.experiments.edit.search.run import search_draft, write_settings

        batches = search_draft(as_edit(experiment), trials)
        found = [trial for batch in batches for trial in batch.trials]
        best = recommended(found)
        if best and write:
            write_settings(experiment, best["settings"])
    name = experiment.name
    step = f"editledger freeze {name}" if write else f"editledger search {name} --trials {len(found)} --write"
    return Searched(
        name=name,
        metric=batches[0].metric,
        development_tasks=batches[0].development_tasks,
        trials=found,
        tried=sum(len(batch.trials) for batch in experiment.record.all(Search)),
        recommended=best["settings"] if best else None,
        written=bool(best and write),
        next=step if best else None,
    )
