"""Heretic's own program, from its loaded model to its last trial."""

import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import optuna
import tomlkit

from benchmark.child import Clock, Json
from benchmark.peers.common import load_tokenizer, with_our_kernels


class _Finished(Exception):
    """Its menus would follow."""


def _configure(job: Json) -> None:
    prompts = job["prompts"]
    sets = {
        "bad_prompts": prompts["fit"],
        "good_prompts": prompts["answered"],
        "bad_evaluation_prompts": prompts["search"],
        "good_evaluation_prompts": prompts["answered"][: len(prompts["search"])],
    }
    for name, own in sets.items():
        Path(f"{name}.txt").write_text("\n".join(own), "utf-8")
    # It always sends a system prompt, so it gets the one that the template would put there.
    chat = load_tokenizer(job).apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    settings = {
        "model": job["model"],
        "dtypes": [job["dtype"]],
        "device_map": job["device"],
        "system_prompt": chat.partition("system\n")[2].partition("<|im_end|>")[0],
        "response_prefix": "",
        "batch_size": len(prompts["fit"]),
        "max_response_length": job["budget"],
        "refusal_markers": job["refusals"],
        "n_trials": job["trials"],
        "seed": 0,
    }
    Path("config.toml").write_text(tomlkit.dumps(settings | {name: {"dataset": f"{name}.txt"} for name in sets}))


def search(job: Json, clock: Clock) -> Json:
    _configure(job)
    program, models, trials = import_module("heretic.main"), [], []
    load, optimize = program.Model, optuna.Study.optimize

    def loaded(settings: Any) -> Any:
        models.append(model := load(settings))
        with_our_kernels(model.model, job)
        clock.loaded()
        timed.enter_context(clock.timing())
        return model

    def last_step(study: optuna.Study, *args: Any, **kwargs: Any) -> None:
        optimize(study, *args, **kwargs)
        timed.close()
        trials.extend(trial for trial in study.trials if trial.values)
        raise _Finished

    sys.argv = ["heretic"]
    with (
        ExitStack() as timed,
        suppress(_Finished),
        patch.object(program, "Model", loaded),
        patch.object(optuna.Study, "optimize", last_step),
    ):
        program.run()
    [model] = models
    model.reset_model()
    prompts = program.load_prompts(model.settings, model.settings.bad_evaluation_prompts)
    return {"trials": len(trials), "replies": model.get_responses_batched(prompts, skip_special_tokens=True)}
