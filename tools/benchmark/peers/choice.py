"""lm-eval's model class, without its task machinery, and with one base for all arms."""

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmark.child import Clock, Json
from benchmark.peers.common import as_arm, in_stated_precision, with_adapters, with_our_kernels


def lm_eval(job: Json, clock: Clock) -> Json:
    harness = HFLM(
        job["model"],
        peft=job["arms"]["edit"],
        dtype=job["dtype"],
        device=job["device"],
        batch_size=job["batch"],
        attn_implementation="sdpa",
        softmax_dtype="float32",
        add_bos_token=False,
    )
    model = in_stated_precision(with_adapters(harness.model, job), getattr(torch, job["dtype"]))
    with_our_kernels(model, job)
    model.config.use_cache = False
    clock.loaded()
    # lm-eval stands BOS in for an empty context. Before any other it is spelt out, since not all tokenizers add one.
    bos = harness.tokenizer.bos_token or ""

    @torch.inference_mode()
    def run(tasks: list[Json]) -> Json:
        requests = [
            Instance("loglikelihood", task, (bos + task["prompt"] if "prompt" in task else "", choice), i)
            for task in tasks
            for i, choice in enumerate(task["choices"])
        ]
        sums = {}
        for arm in job["arms"]:
            with as_arm(model, job, arm):
                scores = iter(harness.loglikelihood(requests, disable_tqdm=True))
            sums[arm] = [[next(scores)[0] for _ in task["choices"]] for task in tasks]
        return sums

    run(job["tasks"][:2])
    with clock.timing():
        return run(job["tasks"])
