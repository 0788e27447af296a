"""Every arm's next-token distribution against the reference's, at the same points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from editledger.adapters.factors import Adapter
from editledger.adapters.update import Update, low_rank
from editledger.engine.core import Engine
from editledger.engine.lineup import Lineup
from editledger.engine.score import final_states, finite, head_batches, next_token, visits
from editledger.engine.updates import Updates
from editledger.engine.walk import walk
from editledger.errors import BadInput
from editledger.models.positions import Point, Reader, by_call, split_of
from editledger.models.stored import Array
from editledger.models.tokens import Call, Ids
from editledger.record.files import Json
from editledger.schema.protocol import Protocol

_WORST = 10
_CONTEXT = 24
_PASSAGE = 512


def observe(
    engine: Engine, arms: Mapping[str, Update], protocol: Protocol, calls: Sequence[Call], text: str = ""
) -> Json:
    """Columns of figures for each arm. The reference comes first and the edit second. Only the check split is read."""
    reader = Reader(protocol, engine.tokens)
    points = reader.points([call for call in calls if split_of(call.task) == "check"]) + _drift_points(engine, text)
    if all(point.kind == protocol.target for point in points):
        raise BadInput(
            "The pre-test could see no damage: no kind but the target occurs in the check split. "
            "Give the protocol more kinds, or [pretest] more transcripts or a `text`."
        )
    named = protocol.group | ({} if protocol.watch is None else {"watch": [protocol.watch]})
    groups = {name: sorted({reader.token(token) for token in tokens}) for name, tokens in named.items()}
    margins = {name: [reader.token(token) for token in pair] for name, pair in protocol.margin.items()}
    figures = figures_of(engine, list(arms.values()), {}, points, list(groups.values()), list(margins.values()))

    names = [
        "logp",
        "kl",
        "top",
        *(f"group.{name}" for name in groups),
        *(f"margin.{name}" for name in margins),
    ]
    return {
        "kinds": [*(protocol.kind if calls else ()), *(["text"] if text else ())],
        "target": protocol.target,
        "bands": protocol.bands,
        "strata": sorted({call.stratum for call in calls if call.stratum}),
        "groups": groups,
        "points": {
            "task": [point.call.task for point in points],
            "position": [point.position for point in points],
            "kind": [point.kind for point in points],
            "depth": [point.depth for point in points],
            "stratum": [point.call.stratum or "" for point in points],
        },
        "arms": {
            arm: {
                name: [int(v) if name == "top" else float(f"{v:.7g}") for v in values]
                for name, values in zip(names, columns.tolist(), strict=True)
            }
            for arm, columns in zip(arms, figures, strict=True)
        },
        "worst": _worst(engine, points, protocol, figures[0], figures[1]),
    }


def _drift_points(engine: Engine, text: str) -> list[Point]:
    paragraphs = [part.strip() for part in text.replace("\r\n", "\n").split("\n\n") if part.strip()]
    passages = [
        engine.tokens.bos + ids[first : first + _PASSAGE]
        for ids in engine.tokens.encode(paragraphs)
        for first in range(0, len(ids), _PASSAGE)
    ]
    calls = [Call(f"passage {number}", ids, 1) for number, ids in enumerate(passages, 1)]
    return [Point(call, at, "text", at) for call in calls for at in range(len(call.tokens) - 1)]


def figures_of(
    engine: Engine,
    increments: Sequence[Update],
    champion: Adapter,
    points: list[Point],
    groups: Sequence[Ids] = (),
    margins: Sequence[Ids] = (),
) -> Array:
    """[arms, columns, points]. The reference comes first."""

    def of_group(updates: Updates, arms: list[int]) -> list[Array]:
        reference = [Updates(engine, [low_rank(increments[0])], champion)] if arms[0] else []
        return list(_figures_at([*reference, updates], points, groups, margins)[len(reference) :])

    return np.stack(Lineup(engine, increments, champion).each(of_group))


def _figures_at(runs: list[Updates], points: list[Point], groups: Sequence[Ids], margins: Sequence[Ids]) -> Array:
    """Only a few rows of the vocabulary exist at any time."""
    engine = runs[0].engine
    arms = [(updates, arm) for updates in runs for arm in range(updates.arms)]
    logged = np.array([point.call.tokens[point.position + 1] for point in points])
    figures = np.empty((len(arms), 3 + len(groups) + len(margins), len(points)))
    for visit in visits(engine, *by_call(points)):
        on_each = [replace(visit, walk=walk(updates.engine, visit.walk.tree)) for updates in runs]
        hidden = [state for pair in zip(on_each, runs, strict=True) for state in final_states(*pair)]
        for states, among, rows in head_batches(engine, visit.rows):
            own = visit.points[among]
            for arm, (updates, place) in enumerate(arms):
                after = next_token(updates.engine, hidden[arm][states], updates, place)
                if arm == 0:
                    before, weights = after.clone(), after.exp()
                columns = [after[:, ids].logsumexp(1) for ids in groups]
                columns += [after[:, first] - after[:, second] for first, second in margins]
                logp, top = after[rows, engine.tensor(logged[own])], engine.best(after).float()
                kl = after.sub_(before).mul_(weights).sum(1).neg_().clamp_(min=0)
                figures[arm][:, own] = torch.stack([logp, *(c[rows] for c in (kl, top, *columns))]).cpu().numpy()
                del after  # before the next arm's is made
            del before, weights
    return finite(figures)


def _worst(engine: Engine, points: list[Point], protocol: Protocol, before: Array, after: Array) -> list[Json]:
    """The points of largest KL, other than the edit's target."""
    decode = engine.tokens.decode
    order = [i for i in np.argsort(-after[1], kind="stable") if points[i].kind != protocol.target][:_WORST]
    return [
        {
            "task": (point := points[i]).call.task,
            "kind": point.kind,
            "kl": float(after[1, i]),
            "context": decode(point.call.tokens[max(0, point.position + 1 - _CONTEXT) : point.position + 1]),
            "logged": decode([point.call.tokens[point.position + 1]]),
            "top_before": decode([int(before[2, i])]),
            "top_after": decode([int(after[2, i])]),
        }
        for i in order
    ]
