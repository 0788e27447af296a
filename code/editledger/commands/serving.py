"""server: the command that starts a server for an entry's arms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from editledger.adapters.update import all_low_rank
from editledger.errors import BadInput
from editledger.execution.adapter_cache import AdapterCache
from editledger.execution.outcomes import check_prompts
from editledger.execution.servers import SERVERS, start_command
from editledger.experiments.batches import stage_due
from editledger.experiments.edit import as_edit
from editledger.experiments.edit.placebos import any_adapters
from editledger.experiments.edit.runners import trial_of
from editledger.experiments.edit.tasks import frozen_tasks
from editledger.experiments.experiment import Experiment, opened
from editledger.experiments.runtime import Runtime
from editledger.record.workspace import Where
from editledger.schema.arms import EDIT, Arm


def server_command(
    entries: str | Sequence[str],
    *,
    stage: str | None = None,
    gguf: Where | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    cards: int | None = None,
    workspace: Where = ".",
) -> list[str]:
    """For the stage that is due, or the one named. llama.cpp needs `gguf`, the base in its own format."""
    batch = [as_edit(experiment) for experiment in opened(Runtime(workspace), entries)]
    caches, stages = [], []
    for experiment in batch:
        experiment.require_frozen()
        name = stage or stage_due(experiment, None)
        own = next((written for written in experiment.entry.stage if written.name == name), None)
        if not (own and own.server):
            raise BadInput(f"{experiment.name} has no {name} with a [stage.server] table.")
        # Each entry brings references too, since a resumed batch may have lost its first.
        trial = trial_of([experiment], own, 0)
        if SERVERS[own.server.kind].selects_by_model:  # it loads placebos once they exist, and now needs only room
            placebos = dict.fromkeys(own.placebo_arms, trial.increments[EDIT.in_batch(experiment.name)])
        else:
            placebos = {Arm(arm): placebo for arm, placebo in any_adapters(experiment, own.placebo_arms).items()}
        increments = dict(trial.increments) | {
            arm.in_batch(experiment.name): placebo for arm, placebo in placebos.items()
        }
        caches.append(
            AdapterCache(experiment.checkpoint, experiment.model_name, trial.champion, all_low_rank(increments))
        )
        stages.append(own)
    servers = [own.server for own in stages if own.server]
    if len({server.kind for server in servers}) != 1 or len({cache.checkpoint.digest for cache in caches}) != 1:
        raise BadInput("Name entries that share one base and one kind of server.")
    tools = any(own.harness for own in stages)
    longest = _longest(batch) if servers[0].kind == "vllm" else None
    file = Path(gguf) if gguf else None
    command = start_command(servers[0], batch[0].base, caches, gguf=file, longest=longest, tools=tools, cards=cards)
    return [*command, "--host", host, "--port", str(port)]


def _longest(batch: Sequence[Experiment[Any]]) -> int | None:
    """Over every served stage, so that one server does for all. A harness or a guardrail may need more."""
    served = [(experiment, stage) for experiment in batch for stage in experiment.entry.stage if stage.server]
    if any(stage.harness or own.entry.guardrail for own, stage in served):
        return None
    return max(check_prompts(stage, frozen_tasks(own.record, stage), own.tokens) for own, stage in served)
