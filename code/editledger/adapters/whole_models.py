"""An arm that is a whole model: the base plus a multiple of a task vector, as it is or shuffled.

No such arm is stored. Each of its weights is computed from the two checkpoints when it is loaded or exported.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from editledger.adapters.build import scale_to
from editledger.adapters.checker import described
from editledger.adapters.placebos import lot
from editledger.errors import CheckFailed
from editledger.models import exact
from editledger.models.architectures import HEAD
from editledger.models.stored import Array
from editledger.models.task_vector import EMBEDDINGS, TaskVector
from editledger.record.files import Json, json_bytes
from editledger.schema.arms import EDIT, arms_of
from editledger.schema.dose import Dose

FILE = "task_vector.json"


@dataclass(frozen=True)
class WholeModel:
    """Says how to compute each weight of one arm."""

    vector: TaskVector
    gain: float = 1.0
    shuffle: str | None = None
    """The seed by which each difference's outputs are permuted and flipped, which keeps its norm and spectrum."""

    @property
    def rewritten(self) -> list[str]:
        """The tuned model's tensors that this arm has otherwise."""
        return [] if (self.gain, self.shuffle) == (1, None) else self.vector.changed

    def weight(self, name: str) -> Array:
        weight = self.change(name)
        weight += self.vector.before(name)
        return weight

    def change(self, name: str) -> Array:
        change = self.vector.difference(name)
        if self.shuffle is None:
            change *= np.float32(self.gain)
            return change
        tuned, role = self.vector.tuned, self.vector.roles[name]
        axis = int(tuned.architecture.transposed and name in tuned.block_weights.values())
        outputs = np.atleast_1d(change).swapaxes(0, axis)
        role = EMBEDDINGS if role == HEAD else role  # so that a tied head stays tied
        order, signs = exact.draw_signed_permutation(lot(self.shuffle, role), len(outputs))
        shuffled = outputs[order]
        shuffled *= (signs * self.gain).astype(np.float32).reshape(-1, *[1] * (shuffled.ndim - 1))
        return np.ascontiguousarray(shuffled.swapaxes(0, axis)).reshape(change.shape)

    @property
    def norm(self) -> float:
        return abs(self.gain) * self.vector.norm(self.vector.roles)

    @property
    def settings(self) -> Json:
        """All that decides its weights, beside the base."""
        vector = self.vector
        return {"checkpoint": vector.name, "sha256": vector.tuned.digest, "gain": self.gain, "shuffle": self.shuffle}

    @property
    def files(self) -> dict[str, bytes]:
        return {FILE: json_bytes(self.settings)}

    @property
    def figures(self) -> Json:
        """What the checker gives for an adapter. The rank 0 stands for none."""
        vector, gain = self.vector, abs(self.gain)
        change = {path: gain * vector.share(names) for path, names in vector.matrices.items()}
        size = gain * _blocks_norm(vector) / vector.base.network_norm
        others = {kind: float(f"{gain * vector.share(names):.6g}") for kind, names in vector.others.items()}
        figures = described(change, size, rank=0)
        figures["others"] = others
        figures["line"] += "".join(f"; {kind} {share:.4%}" for kind, share in others.items() if share)
        return figures


def _blocks_norm(vector: TaskVector) -> float:
    linear = [name for names in vector.matrices.values() for name in names]
    return vector.norm([*linear, *vector.tuned.architecture.expert_inputs])


def build_whole(vector: TaskVector, dose: Dose) -> dict[str, WholeModel]:
    """The edit and its controls."""
    largest = max(map(vector.share, vector.matrices.values()))
    scale = scale_to(dose, lambda: _blocks_norm(vector) / vector.base.network_norm, lambda: largest)
    edit = WholeModel(vector, -scale if dose.gain < 0 else scale)
    return {
        arm: edit if arm == EDIT else replace(edit, shuffle=f"{dose.control_seed} {arm}")
        for arm in arms_of(0, dose.controls)
    }


def read_whole(folder: Path, vector: TaskVector) -> WholeModel:
    settings = json.loads((folder / FILE).read_bytes())
    require_pinned(vector, settings["sha256"])
    return WholeModel(vector, settings["gain"], settings["shuffle"])


def require_pinned(vector: TaskVector, digest: str) -> None:
    if vector.tuned.digest != digest:
        raise CheckFailed(f"The checkpoint {vector.name} has changed since it was hashed. Restore it.")
