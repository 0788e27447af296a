"""Greedy generation with PEFT: one arm after another, or all in a mixed batch."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import GenerationConfig

from benchmark.child import Clock, Json
from benchmark.peers.common import (
    Ids,
    adapter_name,
    as_arm,
    by_length,
    load,
    load_tokenizer,
    padded,
    prompts_of,
    with_adapters,
)

Schedule = Callable[[Any, Json, list[Ids], int], dict[str, list[Ids]]]


@torch.inference_mode()
def _generate(model: Any, job: Json, prompts: list[Ids], budget: int, names: Sequence[str] = ()) -> list[Ids]:
    stops = job.get("stops", [])
    replies: dict[int, Ids] = {}
    # A checkpoint's own settings may sample or penalise repeats.
    model.get_base_model().generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=[*stops, 0][0])
    for batch in by_length(prompts, job.get("batch", len(prompts))):
        ids = padded([prompts[i] for i in batch], "left", -1).to(model.device)
        mixed = {"adapter_names": [names[i] for i in batch]} if names else {}
        out = model.generate(
            input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=budget, **mixed
        )
        replies.update(zip(batch, out[:, ids.shape[1] :].tolist(), strict=True))
    return [list(takewhile(lambda token: token not in stops, replies[i])) for i in range(len(prompts))]


def _in_turn(model: Any, job: Json, prompts: list[Ids], budget: int) -> dict[str, list[Ids]]:
    replies = {}
    for arm in job["arms"]:
        with as_arm(model, job, arm):
            replies[arm] = _generate(model, job, prompts, budget)
    return replies


def _together(model: Any, job: Json, prompts: list[Ids], budget: int) -> dict[str, list[Ids]]:
    arms = list(job["arms"])
    names = [adapter_name(job, arm) for arm in arms] * len(prompts)
    replies = _generate(model, job, [prompt for prompt in prompts for _ in arms], budget, names)
    return {arm: replies[i :: len(arms)] for i, arm in enumerate(arms)}


def _stage(job: Json, clock: Clock, schedule: Schedule) -> Json:
    model, tokenizer = with_adapters(load(job), job), load_tokenizer(job)
    clock.loaded()

    def run(tasks: list[Json], budget: int) -> Json:
        prompts = prompts_of(tokenizer, tasks)
        return {
            arm: [tokenizer.decode(reply, clean_up_tokenization_spaces=False) for reply in replies]
            for arm, replies in schedule(model, job, prompts, budget).items()
        }

    run(job["tasks"][:2], 3)
    with clock.timing():
        return run(job["tasks"], job["budget"])


def arm_by_arm(job: Json, clock: Clock) -> Json:
    return _stage(job, clock, _in_turn)


def mixed(job: Json, clock: Clock) -> Json:
    return _stage(job, clock, _together)


def mixed_step(job: Json, clock: Clock) -> Json:
    model = with_adapters(load(job), job)
    clock.loaded()
    return clock.per_step(lambda budget: _together(model, job, job["prompts"], budget), job["steps"])
