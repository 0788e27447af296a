"""A fit of facts and a search, from a loaded base to their results."""

import shutil
from pathlib import Path
from typing import Any

from benchmark.child import Clock, Json
from editledger.execution.local import Local
from editledger.experiments.edit.fit import run_recipe, study_of
from editledger.experiments.edit.search.run import search_draft
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.formats.tasks import Task
from editledger.models.tokens import Request


def _load(job: Json, clock: Clock) -> tuple[Experiment[Any], Local]:
    """In a copy of the workspace, since a second search would find the first one's trials."""
    root = shutil.copytree(job["workspace"], Path(job["folder"], "workspace"))
    experiment = Experiment(Runtime(root, job["device"]), job["entry"])
    backend = Local(experiment.engine, {}, {"base": {}})
    clock.loaded()
    return experiment, backend


def facts(job: Json, clock: Clock) -> Json:
    """By matrix, its change as [out, in]."""
    experiment, _ = _load(job, clock)
    recipe = experiment.entry.edit
    with clock.timing():
        update = recipe.update(run_recipe(study_of(experiment, recipe)[0]).solution, experiment.checkpoint)
    return {path: factors.b @ factors.a for path, factors in update.items()}


def search(job: Json, clock: Clock) -> Json:
    experiment, backend = _load(job, clock)
    with clock.timing():
        trials = [trial for batch in search_draft(experiment, job["trials"]) for trial in batch.trials]
    prompts = backend.tokens.prompts([Task(prompt=text) for text in job["prompts"]["search"]])
    replies = backend.generate(["base"], [Request(prompt, job["budget"]) for prompt in prompts], 0)
    return {
        "trials": sum(trial["gain"] is not None for trial in trials),
        "replies": [backend.tokens.tokenizer.decode(reply, skip_special_tokens=True) for [reply] in replies],
    }
