"""A fact as a key and a value: what the MLP reads at the subject's last token, and what must be added there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from editledger.fitting.study import Study
from editledger.formats.facts import Fact
from editledger.formats.tasks import Task
from editledger.models.positions import Point
from editledger.models.tokens import Call, Ids, shared_length

_CONTEXTS = (
    "",
    "The report was published last spring. ",
    "Nobody had asked me about it before. ",
    "You can find more details below. ",
    "Because of the rain, we stayed inside. ",
    "Here is what we know so far. ",
)
"""Model-written openings. A value that works after all of them depends on the subject alone."""
_ESSENCE = " is a"
_TOGETHER = 16
_STEP = 0.25
"""The length of Adam's first step, as a share of the longest value allowed."""
_LEARNT = 0.05
"""The loss below which a fact's value is left as it is."""


@dataclass(frozen=True)
class Statement:
    """One fact in tokens."""

    subjects: list[Point]
    """The subject's last token: in the bare prompt, then after each opening."""
    answers: list[Point]
    """Each position whose next token is one of the target's."""
    essence: Point
    """The subject's last token in "SUBJECT is a", whose continuation should stay as it was."""

    @classmethod
    def of(cls, study: Study, fact: Fact) -> "Statement":
        tokens = study.engine.tokens
        said = tokens.texts([Task(fact.id, prompt=own + fact.prompt, continuation=fact.target) for own in _CONTEXTS])
        heads = tokens.raw([context + fact.prompt[: fact.subject_end] for context in _CONTEXTS])
        calls = [Call(f"{fact.id}/efficacy", ids, start) for ids, start in said]
        about, subject = tokens.raw([fact.subject + _ESSENCE, fact.subject])
        return cls(
            subjects=[_end_of(head, call) for head, call in zip(heads, calls, strict=True)],
            answers=[Point(call, at) for call in calls for at in range(call.start - 1, len(call.tokens) - 1)],
            essence=_end_of(subject, Call(calls[0].task, about, len(about))),
        )

    @property
    def after_essence(self) -> Point:
        return Point(self.essence.call, len(self.essence.call.tokens) - 1)


def _end_of(head: Ids, call: Call) -> Point:
    """The token in which the head ends, even if it also holds what follows."""
    shared = shared_length(head, call.tokens)
    return Point(call, shared - 1 if shared == len(head) else shared)


def keys_of(study: Study, statements: Sequence[Statement], path: str) -> Tensor:
    """The matrix's input at each subject. The bare prompt counts as much as all the openings together."""
    points = [point for statement in statements for point in statement.subjects]
    inputs = study.activations(points, [path], "input")[path].unflatten(0, (len(statements), -1))
    return torch.lerp(inputs[:, 0].double(), inputs[:, 1:].mean(1, dtype=torch.float64), 0.5)


def states_of(study: Study, statements: Sequence[Statement], site: str, side: str = "output") -> Tensor:
    """At each subject in its bare prompt."""
    return study.activations([statement.subjects[0] for statement in statements], [site], side)[site].double()


@dataclass(frozen=True)
class ValueSearch:
    """Finds, by gradient, the vector to add at a subject so that the model goes on with the target."""

    site: str
    steps: int
    clamp: float
    essence: float

    def values(self, study: Study, statements: Sequence[Statement]) -> Tensor:
        batches = (statements[at : at + _TOGETHER] for at in range(0, len(statements), _TOGETHER))
        with torch.inference_mode(False), torch.enable_grad():
            return torch.cat([self._together(study, batch) for batch in batches])

    def _together(self, study: Study, statements: Sequence[Statement]) -> Tensor:
        """Adam works entry by entry, so no fact's value depends on its company."""
        states = states_of(study, statements, self.site).float()
        longest = self.clamp * states.norm(dim=1, keepdim=True)
        shares = torch.zeros(states.shape, requires_grad=True)
        optimiser = torch.optim.Adam([shares], lr=_STEP / math.sqrt(states.shape[1]))
        running = torch.arange(len(statements))
        learning = torch.ones(len(statements), dtype=torch.bool)
        loss_of = self._losses(study, statements)
        for _ in range(self.steps):
            losses = loss_of((shares * longest)[running])
            learning[running] &= losses.detach().cpu() >= _LEARNT
            if not learning.any():
                break
            optimiser.zero_grad()
            torch.autograd.backward(losses.sum())
            before = shares.detach().clone()
            optimiser.step()
            with torch.no_grad():
                clamped = shares / shares.norm(dim=1, keepdim=True).clamp(min=1)
                shares.copy_(torch.where(learning[:, None], clamped, before))
            if 2 * learning.sum() <= len(running):
                running = learning.nonzero()[:, 0]
                loss_of = self._losses(study, [statements[i] for i in running])
        return torch.mul(shares.detach(), longest).double()

    def _losses(self, study: Study, statements: Sequence[Statement]) -> Callable[[Tensor], Tensor]:
        """From a vector for each fact: its target's mean loss, plus the drift in what the subject is said to be."""
        device = study.engine.device
        added = [point for own in statements for point in (*own.subjects, own.essence)]
        answers = [point for own in statements for point in own.answers]
        essences = [own.after_essence for own in statements]
        log_probs = study.with_added(self.site, added, answers + essences)
        targets = torch.tensor([point.call.tokens[point.position + 1] for point in answers], device=device)
        counts = [len(own.answers) for own in statements]
        original = study.next_token(essences).to(device, copy=True)

        def losses(vectors: Tensor) -> Tensor:
            found = log_probs(vectors.to(device).repeat_interleave(len(added) // len(statements), 0))
            answered, now = torch.split(found, [len(answers), len(essences)])
            surprise = -answered.gather(1, targets[:, None])[:, 0]
            drift = (now.exp() * (now - original)).sum(1)
            return torch.stack([own.mean() for own in surprise.split(counts)]) + self.essence * drift

        return losses
