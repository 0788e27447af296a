"""A throwaway workspace with one draft, or one frozen edit whose adapters both sides use."""

from pathlib import Path

import numpy as np
import tomlkit

import editledger
from benchmark.child import Json
from editledger.adapters.directions import Direction, Directions, Solution, solution_bytes
from editledger.experiments.edit.adapters import arm_folder, directions_path
from editledger.experiments.edit.fit import fit_inputs
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from editledger.models.checkpoint import Checkpoint
from editledger.record.events import Fit
from editledger.record.files import json_lines, sha256
from editledger.record.workspace import Workspace
from editledger.schema.arms import arms_of

NAME = "timed"
RANK = 4
GUARD = 12
TOKENS = 40
_UNUSED_TASKS = [{"prompt": "What is two plus two?", "answers": ["four"]}]


def edited_layers(checkpoint: Checkpoint) -> list[int]:
    return list(range(checkpoint.layers // 6, checkpoint.layers))


def writers(checkpoint: Checkpoint) -> list[str]:
    return [
        checkpoint.architecture.writer(layer, kind) for layer in edited_layers(checkpoint) for kind in ("attn", "mlp")
    ]


def _directions(checkpoint: Checkpoint) -> Directions:
    """Random, since no timing depends on where an edit points."""
    chance, directions = np.random.default_rng(0), Directions()
    for path in writers(checkpoint):
        drawn = chance.standard_normal((checkpoint.matrix(path).shape[0], RANK + GUARD))
        rows = np.linalg.qr(drawn).Q.T.astype(np.float32)
        directions[path] = Direction(rows[:RANK], np.geomspace(1, 0.1, RANK), guard=rows[RANK:], share=1.0)
    return directions


def draft(
    root: Path, checkpoint: Checkpoint, tables: Json, materials: dict[str, bytes], dtype: str = "float32"
) -> Json:
    """A new workspace, whose one entry has these tables."""
    workspace = Workspace.create(root)
    for name, content in materials.items():
        workspace.path(f"materials/{name}").write_bytes(content)
    about = dict.fromkeys(("title", "author", "hypothesis"), "Benchmark")
    base = {"base": {"model": str(checkpoint.folder), "dtype": dtype}}
    (folder := workspace.path(f"ledger/{NAME}")).mkdir()
    (folder / "entry.toml").write_text(tomlkit.dumps(about | base | tables), "utf-8")
    return {"workspace": str(root), "entry": NAME}


def frozen_edit(
    root: Path,
    checkpoint: Checkpoint,
    dtype: str,
    *,
    tasks: list[Json] = _UNUSED_TASKS,
    references: int = 2,
    controls: int = 3,
    size: float = 0.0048,
) -> Json:
    """What a job needs to know of it. A reference has no adapter folder: a peer runs the bare base, which is faster."""
    arms_run = {"references": references, "controls": controls}
    tables = {
        "edit": {"recipe": "custom", "size": size, "controls": controls},
        "stage": [{"name": "screen", "tasks": "materials/tasks.jsonl", "max_tokens": TOKENS} | arms_run],
    }
    job, workspace = draft(root, checkpoint, tables, {"tasks.jsonl": json_lines(tasks)}, dtype), Workspace(root)
    workspace.path(f"ledger/{NAME}/recipe.py").touch()

    # The fit is recorded and not run: it would load the base, which at 31B's shape needs a large machine.
    experiment, directions = Experiment(Runtime(root), NAME), _directions(checkpoint)
    (file := workspace.path(directions_path(experiment))).write_bytes(stored := solution_bytes(Solution(directions)))
    fit = {"inputs": fit_inputs(experiment), "directions": sha256(stored), "matrices": len(directions)}
    experiment.record.append(Fit(**fit, diagnostics={}, environment={}, tasks=[]))
    editledger.freeze(NAME, workspace=root)

    arms = {
        arm: None if arm.is_reference else str(root / arm_folder(NAME, arm)) for arm in arms_of(references, controls)
    }
    return job | {"arms": arms, "directions": str(file), "size": size}
