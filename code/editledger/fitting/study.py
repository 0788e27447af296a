"""What a recipe may see: the base with its champion, and fit and check data. No outcome, and no stage's task."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from editledger.adapters.directions import Directions, Solution
from editledger.adapters.factors import Adapter
from editledger.engine.core import Engine
from editledger.engine.gradients import AddedVectors
from editledger.engine.moments import second_moments
from editledger.engine.score import activations, next_token
from editledger.engine.updates import Updates
from editledger.errors import BadInput, suggest
from editledger.fitting.sources import Finding, Sources, of_material, of_pairs, of_tasks, of_texts
from editledger.formats.facts import Fact, read_facts
from editledger.formats.pairs import Pair, read_pairs
from editledger.formats.tasks import Task, read_tasks
from editledger.models.architectures import layer_of
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import Point, Reader, by_call, spaced, split_of
from editledger.models.stored import Array
from editledger.models.tokens import Call, Ids
from editledger.recipes.base import Fitted, OnWriters
from editledger.record.files import sha256_json
from editledger.schema.protocol import Protocol

_BATCH_POINTS = 1024


@dataclass(frozen=True)
class Writer:
    """A matrix that writes into the residual stream."""

    path: str
    layer: int
    kind: str
    """attn, mlp or experts."""
    share: float
    """The depth envelope at this layer."""


@dataclass(frozen=True)
class Fit:
    """What a recipe returns: a direction for each matrix that it edits, and figures for the page."""

    directions: Directions
    diagnostics: dict[str, float] = field(default_factory=dict)
    tensors: dict[str, Array] = field(default_factory=dict, kw_only=True)
    """Whatever else a built-in recipe needs for its build or its placebos."""

    @property
    def solution(self) -> Solution:
        return Solution(self.directions, self.tensors)


def writers_of(edit: Fitted, checkpoint: Checkpoint) -> list[Writer]:
    if not isinstance(edit, OnWriters):
        return []
    found, _ = checkpoint.writers(edit.layers or range(checkpoint.layers), edit.writers)
    knots, shares = zip(*sorted(edit.envelope or [(0, 1.0)]), strict=True)
    shared = [Writer(own.path, own.layer, own.kind, float(np.interp(own.layer, knots, shares))) for own in found]
    writers = [writer for writer in shared if writer.share]
    if not writers:
        raise BadInput("The envelope is zero on every chosen layer.")
    return writers


@dataclass
class Study:
    """A recipe's laboratory. Whatever it reads or runs here is recorded, and is no longer fresh for the entry."""

    edit: Fitted
    checkpoint: Checkpoint
    engine: Engine
    champion: Updates
    protocol: Protocol
    calls: list[Call]
    sources: Sources
    also: Sequence[Writer] = ()
    """Captured beside the edit's own writers, so that a sweep's variants share one pass."""
    also_blocks: Sequence[int] = ()
    """Likewise, the layers of the residual stream."""
    shared: bool = False
    """Other variants will read the same points, so even batches are kept."""
    captured: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    """The tasks and texts that it has read so far."""
    ran: dict[int, Point] = field(default_factory=dict)
    """The last point of each call that it has run."""
    beneath: Adapter = field(default_factory=dict)
    """The champion's factors."""

    @cached_property
    def writers(self) -> list[Writer]:
        return writers_of(self.edit, self.checkpoint)

    def at_layers(self, layers: list[int]) -> "Study":
        return replace(self, edit=self.edit.model_copy(update={"layers": layers}))

    def under(self, update: Adapter) -> "Study":
        """The same study, of the model as this update leaves it."""
        return replace(self, champion=Updates(self.engine, [update], self.beneath), captured={})

    @property
    def options(self) -> dict[str, Any]:
        """[edit.options]"""
        return getattr(self.edit, "options", {})

    def material(self, name: str) -> Path:
        """A file named under [edit.materials]."""
        named = getattr(self.edit, "materials", {})
        if name not in named:
            raise BadInput(f"[edit.materials] has no {name!r}. {suggest(name, named)}")
        return self.file(named[name])

    def file(self, relative: str) -> Path:
        """One of the recipe's materials. Whatever it can be read as counts as read."""
        path = self.sources.material(relative)
        self.read.update(of_material(path))
        return path

    def pairs(self, relative: str) -> dict[str, list[Pair]]:
        """A file's pairs, by split."""
        pairs = read_pairs(self.sources.material(relative))
        self.read.update(of_pairs(pairs))
        return {split: [pair for pair in pairs if split_of(pair.id) == split] for split in ("fit", "check")}

    def tasks(self, relative: str) -> list[Task]:
        tasks = read_tasks(self.sources.material(relative))
        self.read.update(of_tasks(tasks))
        return tasks

    def facts(self, relative: str) -> list[Fact]:
        """Only their prompts count as read. A recipe must leave their paraphrases and neighbours alone."""
        facts = read_facts(self.sources.material(relative))
        self.read.update(of_texts(fact.prompt for fact in facts))
        return facts

    def assay(self, name: str, *, needs_layers: bool = True) -> Finding:
        finding = self.sources.finding(name, needs_layers=needs_layers)
        self.read.update(of_pairs(finding.pairs))
        return finding

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokens.tokenizer

    @property
    def matrices(self) -> list[str]:
        """The path of every linear matrix in the blocks. A recipe may return a direction for any of them."""
        return list(self.checkpoint.block_weights)

    def block(self, layer: int) -> str:
        """A block's path. Its output is the residual stream."""
        if not 0 <= layer < self.checkpoint.layers:
            raise BadInput(f"Layer {layer} is out of range: this model has layers 0-{self.checkpoint.layers - 1}.")
        return self.checkpoint.architecture.site(layer, "block")

    def weight(self, matrix: Writer | str) -> Tensor:
        """The original base's W, as [out, in], of a writer or of any linear matrix by its path."""
        return torch.from_numpy(self.checkpoint.matrix(matrix if isinstance(matrix, str) else matrix.path).whole())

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
        return [points[-1] for points in self.positions(texts, chat=chat)]

    def positions(self, texts: Sequence[str], *, chat: bool = False) -> list[list[Point]]:
        """Every position of each text."""
        calls = [Call("", ids, len(ids)) for ids in self._encoded(texts, chat)]
        return [[Point(call, at) for at in range(len(call.tokens))] for call in calls]

    def before_replies(self, tasks: Sequence[Task], *, chat: bool = True) -> list[Point]:
        """The last position of each task's prompt, as a stage would put it to the model."""
        prompts = self.engine.tokens.prompts(tasks, chat)
        return [Point(Call(task.id, ids, len(ids)), len(ids) - 1) for task, ids in zip(tasks, prompts, strict=True)]

    def after_the_first(self, sequences: Sequence[Ids]) -> list[Point]:
        """Every position but the first, whose states are huge and say nothing."""
        calls = [Call("", ids, len(ids)) for ids in sequences]
        return [Point(call, at) for call in calls for at in range(1, len(call.tokens))]

    def _encoded(self, texts: Sequence[str], chat: bool) -> list[Ids]:
        self.read.update(of_texts(texts))
        tokens = self.engine.tokens
        if not chat:
            return tokens.raw(texts)
        return tokens.encode([tokens.chat([{"role": "user", "content": text}]) for text in texts])

    def note(self, points: Sequence[Point]) -> None:
        """Count these as run. Points can be made by hand, so they are recorded by their tokens too."""
        recorded = {id(call) for call in self.calls}
        new = {id(point.call): point.call for point in points if id(point.call) not in self.ran}
        for point in points:
            last = self.ran.setdefault(id(point.call), point)
            if point.position > last.position:
                self.ran[id(point.call)] = point
        others = [call.tokens for key, call in new.items() if key not in recorded]
        if others:
            self.read.update(of_texts(self.tokenizer.batch_decode(others, skip_special_tokens=True)))

    def with_layers(self, paths: Iterable[str]) -> dict[str, int]:
        """Each module's layer, by its path."""
        layers = {}
        for path in paths:
            if path not in self.engine.modules:
                raise BadInput(f"This base has no module {path}. {suggest(path, self.matrices)}")
            layer = layer_of(path)
            layers[path] = self.checkpoint.layers if layer is None else layer
        return layers

    def outputs(self, points: Sequence[Point]) -> dict[str, Tensor]:
        """By writer's path, what it wrote at each point, before any norm that follows it."""
        return self.capture(points, "output")["output"]

    def in_batches(
        self, points: Sequence[Point], *sides: str
    ) -> Iterator[tuple[list[Point], dict[str, dict[str, Tensor]]]]:
        """`capture` for some whole tasks at a time, so that memory need not grow with the transcripts."""
        by_task: dict[str, list[Point]] = {}
        for point in points:
            by_task.setdefault(point.call.task, []).append(point)
        batch: list[Point] = []
        for number, own in enumerate(by_task.values(), 1):
            batch += own
            if len(batch) >= _BATCH_POINTS or number == len(by_task):
                yield batch, (self if self.shared else replace(self, captured={})).capture(batch, *sides)
                batch = []

    def inputs(self, points: Sequence[Point]) -> dict[str, Tensor]:
        return self.capture(points, "input")["input"]

    def capture(self, points: Sequence[Point], *sides: str) -> dict[str, dict[str, Tensor]]:
        """Inputs, outputs or both, from one pass."""
        sequences, positions = by_call(points)
        keys = {side: side + sha256_json([sequences, positions]) for side in sides}
        if not all(self.captured.get(key, {}).keys() >= {w.path for w in self.writers} for key in keys.values()):
            found = self._run(points, [writer.path for writer in (*self.writers, *self.also)], sides)
            self.captured |= {key: found[side] for side, key in keys.items()}
        return {side: self.captured[key] for side, key in keys.items()}

    def activations(self, points: Sequence[Point], paths: Iterable[str], side: str = "output") -> dict[str, Tensor]:
        """By path, the input or output of any linear matrix or block at each point."""
        return self._run(points, paths, [side])[side]

    def residual(self, points: Sequence[Point], layers: Iterable[int]) -> dict[int, Tensor]:
        """By layer, the residual stream as it leaves that block."""
        paths = {layer: self.block(layer) for layer in layers}
        found = self.captured.setdefault("stream" + sha256_json(by_call(points)), {})
        if not found.keys() >= set(paths.values()):
            found |= self.activations(points, [*paths.values(), *map(self.block, self.also_blocks)])
        return {layer: found[path] for layer, path in paths.items()}

    def everywhere(self, sequences: Sequence[Ids], paths: Iterable[str], side: str) -> dict[str, Tensor]:
        """Activations at every position of sequences that are no tasks, or that count as read already."""
        positions, layers = [range(len(tokens)) for tokens in sequences], self.with_layers(paths)
        return self.engine.within_memory(
            lambda: activations(self.engine, self.champion, sequences, positions, layers, [side])
        )[side]

    def next_token(self, points: Sequence[Point]) -> Tensor:
        """The next token's log-probabilities at each point, as [points, vocabulary]."""
        last = self.checkpoint.layers - 1
        hidden = self.activations(points, [self.block(last)])[self.block(last)]
        return next_token(self.engine, hidden.to(self.engine.device), self.champion)

    def _run(self, points: Sequence[Point], paths: Iterable[str], sides: Sequence[str]) -> dict[str, dict[str, Tensor]]:
        sequences, positions = by_call(points)
        self.note(points)
        layers = self.with_layers(paths)
        return self.engine.within_memory(
            lambda: activations(self.engine, self.champion, sequences, positions, layers, sides)
        )

    def second_moments(self, texts: Sequence[str], paths: Iterable[str]) -> dict[str, Tensor]:
        """By matrix, the mean of x xᵀ over its input at every position. Memory does not grow with the texts."""
        sequences = self._encoded(texts, chat=False)
        layers = self.with_layers(paths)
        return self.engine.within_memory(lambda: second_moments(self.engine, self.champion, sequences, layers))

    def with_added(self, path: str, added: Sequence[Point], read: Sequence[Point]) -> Callable[[Tensor], Tensor]:
        """A differentiable function of vectors, one added to the output of `path` at each of the points `added`.

        It gives the next token's log-probabilities at the points `read`, as [points, vocabulary].
        """
        calls = list({id(point.call): point.call for point in (*added, *read)}.values())
        sequences = [call.tokens for call in calls]
        self.note([*added, *read])
        added_order, added_at = _grouped(added, calls)
        read_order, read_at = _grouped(read, calls)
        prepared = AddedVectors(self.engine, self.champion, sequences, path, added_at, read_at)
        as_given = np.argsort(read_order)
        return lambda vectors: prepared.log_probs(vectors[added_order], as_given)

    def contrasts(self, points: Sequence[Point], split: str, *, needed: bool = True) -> tuple[Tensor, Tensor]:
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
        if needed and split == "fit" and not tasks:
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


def _grouped(points: Sequence[Point], calls: Sequence[Call]) -> tuple[list[int], list[list[int]]]:
    """The points' numbers in the order of their calls, and each call's positions."""
    numbers: dict[int, list[int]] = {id(call): [] for call in calls}
    for number, point in enumerate(points):
        numbers[id(point.call)].append(number)
    order = [number for own in numbers.values() for number in own]
    return order, [[points[number].position for number in own] for own in numbers.values()]
