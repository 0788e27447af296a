"""Batched PEFT forwards, arm by arm, with only the scored positions projected on the vocabulary."""

import torch

from benchmark.child import Clock, Json
from benchmark.peers.common import as_arm, by_length, load, log_probs, padded, with_adapters


def arm_by_arm(job: Json, clock: Clock) -> Json:
    model = with_adapters(load(job), job)
    base = model.get_base_model()
    clock.loaded()

    @torch.inference_mode()
    def run(count: int) -> Json:
        tokens = [call["tokens"] for call in job["calls"][:count]]
        positions = [[at for at, _ in points] for points in job["points"][:count]]
        batches, found, before = by_length(tokens, job["batch"]), {}, []
        for arm in job["arms"]:
            by_call: dict[int, torch.Tensor] = {}
            with as_arm(model, job, arm):
                for number, batch in enumerate(batches):
                    ids = padded([tokens[i] for i in batch])
                    rows, columns = torch.tensor([(row, at) for row, i in enumerate(batch) for at in positions[i]]).T
                    hidden = base.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state
                    after = log_probs(base, hidden[rows, columns])
                    if arm == "reference":
                        before.append(after)
                    kl = (before[number].exp() * (before[number] - after)).sum(1)
                    logged = after.gather(1, ids[rows, columns + 1, None])[:, 0]
                    figures = torch.stack([logged, kl, after.argmax(1), after[:, job["watch"]]])
                    by_call.update(zip(batch, figures.split([len(positions[i]) for i in batch], 1), strict=True))
            values = torch.cat([by_call[i] for i in range(count)], 1).tolist()
            found[arm] = dict(zip(("logp", "kl", "top", "group.watch"), values, strict=True))
        return found

    run(1)
    with clock.timing():
        return run(len(job["calls"]))
