"""What an edited GPT-2 recalls, in stock transformers."""

from collections.abc import Mapping, Sequence

import torch

from benchmark.child import Json
from benchmark.peers.common import load, load_tokenizer, log_probs, raw

Question = tuple[str, str, str | None]
"""A prompt, the answer that is wanted, and its rival."""


@torch.inference_mode()
def preferred(job: Json, changes: Json, asked: Mapping[str, Sequence[Question]]) -> dict[str, int]:
    """For each kind of question, how often the wanted answer is the likelier. A matrix's change is [out, in]."""
    model, tokenizer = load(job | {"stock": True}), load_tokenizer(job)
    for path, change in changes.items():
        model.get_submodule(path).weight += torch.from_numpy(change).T

    def score(prompt: str, answer: str | None) -> float:
        before, whole = raw(tokenizer, [prompt, f"{prompt} {(answer or '').strip()}"])
        hidden = model.base_model(input_ids=torch.tensor([whole[:-1]])).last_hidden_state[0, len(before) - 1 :]
        return float(log_probs(model, hidden).gather(1, torch.tensor(whole[len(before) :])[:, None]).sum())

    return {
        kind: sum(score(prompt, wanted) > score(prompt, rival) for prompt, wanted, rival in questions)
        for kind, questions in asked.items()
    }
