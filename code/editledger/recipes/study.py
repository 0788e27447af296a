"""What a recipe may see: the base with its champion, and fit and check data. No outcome, and no stage's task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.adapters.directions import Directions
from editledger.engine.core import Engine
from editledger.engine.score import activations
from editledger.engine.updates import Updates
from editledger.errors import BadInput, suggest
from editledger.formats.pairs import Pair
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import Point, Reader, by_call, spaced, split_of
from editledger.models.tokens import Call
from editledger.record.files import sha256_json
from editledger.schema.protocol import Protocol
from editledger.schema.recipes import WRITERS, Custom, Placed


@dataclass(frozen=True)
class Writer:
    path: str
    layer: int
    kind: str
    """attn or mlp."""
    share: float
    """The depth envelope at this layer."""


@dataclass(frozen=True)
class Fit:
    directions: Directions
    diagnostics: dict[str, float] = field(default_factory=dict)


def writers_of(edit: Placed, checkpoint: Checkpoint) -> list[Writer]:
    layers = sorted(set(edit.layers or range(checkpoint.layers)))
    if layers[-1] >= checkpoint.layers:
        raise BadInput(
            f"Layer {layers[-1]} is out of range: this model has layers 0-{checkpoint.layers - 1}. Change `layers`."
        )
    knots, shares = zip(*sorted(edit.envelope or [(0, 1.0)]), strict=True)
    writers = [
        Writer(checkpoint.architecture.writer(layer, kind), layer, kind, share)
        for layer in layers
        for kind in WRITERS
        if kind in edit.writers and (share := float(np.interp(layer, knots, shares)))
    ]
    if not writers:
        raise BadInput("The envelope is zero on every chosen layer.")
    for writer in writers:
        checkpoint.matrix(writer.path)
    return writers


@dataclass
class Study:
    edit: Placed
    checkpoint: Checkpoint
    engine: Engine
    champion: Updates
    protocol: Protocol
    calls: list[Call]
    pairs: dict[str, list[Pair]]
    """By split."""
    locate: Callable[[str], Path]
    also: Sequence[Writer] = ()
    """Captured beside the edit's own writers, so that a sweep's variants share one pass."""
    captured: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @cached_property
    def writers(self) -> list[Writer]:
        return writers_of(self.edit, self.checkpoint)

    @property
    def options(self) -> dict[str, Any]:
        return self.edit.options if isinstance(self.edit, Custom) else {}

    def material(self, name: str) -> Path:
        """A file named under [edit.materials]."""
        named = self.edit.materials if isinstance(self.edit, Custom) else {}
        if name not in named:
            raise BadInput(f"[edit.materials] has no {name!r}. {suggest(name, named)}")
        return self.locate(named[name])

    def weight(self, writer: Writer) -> Tensor:
        """The original base's W, as [out, in]."""
        return torch.from_numpy(self.checkpoint.matrix(writer.path).whole())

    def points(self, *kinds: str, split: str = "fit") -> list[Point]:
        """The protocol's positions of these kinds."""
        for kind in kinds:
            if kind not in self.protocol.kind:
                raise BadInput(f"The protocol has no kind {kind!r}. {suggest(kind, self.protocol.kind)}")
        points = [point for point in self._points if point.kind in kinds and split_of(point.call.task) == split]
        if split == "fit" and (absent := set(kinds) - {point.kind for point in points}):
            raise BadInput(
                f"No position of kind {min(absent)!r} occurs in the fit transcripts. "
                "Check its pattern, and that replies hold the tokens that end them."
            )
        return points

    @cached_property
    def _points(self) -> list[Point]:
        return Reader(self.protocol, self.engine.tokens).points(self.calls)

    def background(self, most: int, split: str = "fit") -> list[Point]:
        """Positions of no particular kind, evenly spread over prompts and replies."""
        calls = [call for call in self.calls if split_of(call.task) == split]
        each = max(1, most // max(1, len(calls)))
        return [Point(call, int(at)) for call in calls for at in spaced(np.arange(len(call.tokens) - 1), each)]

    def ends(self, texts: Sequence[str], *, chat: bool = False) -> list[Point]:
        """The last position of each text."""
        tokens = self.engine.tokens
        sequences = (
            tokens.encode([tokens.chat([{"role": "user", "content": t}]) for t in texts]) if chat else tokens.raw(texts)
        )
        return [Point(Call("", ids, len(ids)), len(ids) - 1) for ids in sequences]

    def outputs(self, points: Sequence[Point]) -> dict[str, Tensor]:
        """By writer's path, what it wrote at each point, before any norm that follows it."""
        return self.capture(points, "output")["output"]

    def inputs(self, points: Sequence[Point]) -> dict[str, Tensor]:
        return self.capture(points, "input")["input"]

    def capture(self, points: Sequence[Point], *sides: str) -> dict[str, dict[str, Tensor]]:
        """Inputs, outputs or both, from one pass."""
        sequences, positions = by_call(points)
        keys = {side: side + sha256_json([sequences, positions]) for side in sides}
        if not all(self.captured.get(key, {}).keys() >= {w.path for w in self.writers} for key in keys.values()):
            layers = {writer.path: writer.layer for writer in (*self.writers, *self.also)}
            found = self.engine.within_memory(
                lambda: activations(self.engine, self.champion, sequences, positions, layers, sides)
            )
            self.captured |= {key: found[side] for side, key in keys.items()}
        return {side: self.captured[key] for side, key in keys.items()}

    def contrasts(self, points: Sequence[Point], split: str) -> tuple[Tensor, Tensor]:
        """Two sparse [tasks, points] matrices, which average a task's targets and the foils in the same calls."""
        target, foil = self.protocol.target, self.protocol.foil
        if not (target and foil):
            raise BadInput("This recipe needs the protocol to name a `target` and a `foil`.")
        same_token = self.protocol.kind[foil].same_token_as is not None
        places: dict[tuple[str, int, int], dict[str, list[int]]] = {}
        for i, point in enumerate(points):
            if point.kind in (target, foil) and split_of(point.call.task) == split:
                place = point.call.task, id(point.call), point.token if same_token else 0
                places.setdefault(place, {}).setdefault(point.kind, []).append(i)
        tasks: dict[str, list[dict[str, list[int]]]] = {}
        for (task, _, _), found in places.items():
            if len(found) == 2:
                tasks.setdefault(task, []).append(found)
        if split == "fit" and not tasks:
            raise BadInput(f"No fit transcript has both a {target!r} and a {foil!r} position in one call.")

        def means(kind: str) -> Tensor:
            cells = [
                (row, i, 1 / len(found[kind]) / len(pairs))
                for row, pairs in enumerate(tasks.values())
                for found in pairs
                for i in found[kind]
            ]
            table = torch.tensor(cells, dtype=torch.float64).reshape(-1, 3).T
            return torch.sparse_coo_tensor(table[:2].long(), table[2], (len(tasks), len(points)), check_invariants=True)

        return means(target), means(foil)


class Diagnostics:
    """Figures on the check split, averaged over the layers of each kind of writer."""

    def __init__(self) -> None:
        self._seen: dict[str, list[float]] = {}

    def add(self, writer: Writer, name: str, values: Tensor, *, rms: bool = False) -> None:
        if len(values):
            figure = values.double().square().mean().sqrt() if rms else values.double().mean()
            self._seen.setdefault(f"{writer.kind}.{name}", []).append(float(figure))

    def sign_auc(self, writer: Writer, scores: Tensor) -> None:
        """How often a held-out contrast points the fitted way. Ties count half."""
        self.add(writer, "sign_auc", (scores.sign() + 1) / 2)

    def means(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in sorted(self._seen.items())}
