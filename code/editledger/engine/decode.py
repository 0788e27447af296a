"""Generation: every arm's rows in one batch, which finished rows leave and waiting ones join."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from editledger.engine.core import Engine
from editledger.engine.kv_cache import KvCache
from editledger.engine.plain_cache import PlainCache, company
from editledger.engine.score import finite
from editledger.engine.updates import Updates
from editledger.models.tokens import Ids, Request


@dataclass(frozen=True)
class _Row:
    """One request under one arm."""

    reply: Ids
    budget: int
    chance: random.Random | None
    """The row's own stream, so that its draws do not depend on its company."""


def decode(engine: Engine, updates: Updates, requests: Sequence[Request], temperature: float = 0) -> list[list[Ids]]:
    """Each request's reply under each arm, with the token that ended it."""
    companies: dict[Hashable, list[int]] = {}
    for i, request in enumerate(requests):
        engine.tokens.admit([request.prompt], request.budget - 1)
        companies.setdefault(company(engine, request), []).append(i)
    replies: dict[int, list[Ids]] = {}
    for members in companies.values():
        decoded = _decode_together(engine, updates, [requests[i] for i in members], temperature)
        replies.update(zip(members, decoded, strict=True))
    return [replies[i] for i in range(len(requests))]


def _decode_together(
    engine: Engine, updates: Updates, requests: Sequence[Request], temperature: float
) -> list[list[Ids]]:
    replies: list[list[Ids]] = [[[] for _ in range(updates.arms)] for _ in requests]
    length = max(len(request.prompt) + request.budget for request in requests)
    cache = (PlainCache if engine.plain else KvCache)(engine, updates, [request.prompt for request in requests], length)
    waiting = sorted(range(len(requests)), key=lambda i: requests[i].prompt)
    rows: list[_Row] = []
    while waiting or rows:
        room = cache.room() if waiting else 0
        if room:
            joining, waiting = waiting[:room], waiting[room:]
            scores = cache.join([requests[i].prompt for i in joining])
            for arm, i in product(range(updates.arms), joining):
                chance = random.Random(requests[i].seeds[arm]) if temperature else None
                rows.append(_Row(replies[i][arm], requests[i].budget, chance))
        else:
            scores = cache.step(engine.tensor([row.reply[-1] for row in rows]))
        scored = rows[-len(scores) :]
        for row, token in zip(scored, _choose(scores, scored, temperature), strict=True):
            row.reply.append(token)
        going = [row.reply[-1] not in engine.tokens.stops and len(row.reply) < row.budget for row in rows]
        if not all(going):
            order = _fill_gaps(going)
            cache.keep(order)
            rows = [rows[i] for i in order]
    return replies


def _choose(scores: Tensor, rows: list[_Row], temperature: float) -> list[int]:
    if temperature:
        chances = (scores.float() / temperature).softmax(-1)
        if not chances.is_cuda:  # Apple's MPS has no float64
            chances = chances.cpu()
        cumulative = chances.double().cumsum(-1)
        finite(cumulative[:, -1].cpu().numpy())
        draws = cumulative.new_tensor([[row.chance.random()] for row in rows if row.chance])
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0].tolist()
    best = Engine.best(scores)
    finite(scores.gather(1, best[:, None]).float().cpu().numpy())
    return best.tolist()


def _fill_gaps(going: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the places of those that ended."""
    count = sum(going)
    spare = (i for i in range(count, len(going)) if going[i])
    return [i if going[i] else next(spare) for i in range(count)]
