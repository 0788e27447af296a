"""What every build must satisfy, judged from the rounded factors that are stored."""

import numpy as np

from editledger.adapters.build import Arms
from editledger.adapters.directions import Directions
from editledger.adapters.factors import Adapter, norm
from editledger.errors import CheckFailed
from editledger.models.checkpoint import Checkpoint
from editledger.record.files import Json
from editledger.schema.arms import EDIT, Arm
from editledger.schema.dose import Dose

MATCH = 1e-4
"""A control's norm against the edit's, on every matrix."""
OVERLAP = 1e-2
"""A cosine that bfloat16 rounding can leave between orthogonal vectors."""


def check(arms: Arms, directions: Directions, dose: Dose, checkpoint: Checkpoint) -> dict[str, Json]:
    """Each arm's figures, with a line that says them. `directions` is empty for an imported adapter."""
    report = {}
    for arm, adapter in arms.items():
        for path, factors in adapter.items():
            if not (np.isfinite(factors.a).all() and np.isfinite(factors.b).all()):
                raise CheckFailed(f"The {arm} holds values that are not finite in {path}.")
        change = {path: f.norm / checkpoint.norm(path) if f.norm else 0.0 for path, f in adapter.items()}
        rank = max(factors.rank for factors in adapter.values())
        figures = described(change, norm(adapter) / checkpoint.network_norm, rank)
        if arm == EDIT:
            _check_dose(figures, dose)
        elif Arm(arm).role == "placebo":
            _check_placebo(arm, adapter, directions)
        else:
            figures["line"] += _check_control(arm, adapter, arms[EDIT], directions)
        report[arm] = figures
    return report


def described(change: dict[str, float], size: float, rank: int) -> Json:
    """From each matrix's |dW| / |W|."""
    largest = max(change, key=change.__getitem__)
    changed = sum(value > 0 for value in change.values())
    form = f"rank {rank}" if rank else "a whole model"
    return {
        "matrices": len(change),
        "changed": changed,
        "rank": rank,
        "size": size,
        "largest": change[largest],
        "change": [float(f"{value:.6g}") for value in change.values()],
        "line": f"{changed} of {len(change)} matrices changed, {form}, all finite, "
        f"size {size:.6%}, largest {change[largest]:.6%} at {largest}",
    }


def _check_dose(figures: Json, dose: Dose) -> None:
    for name, wanted in (("size", dose.size), ("largest", dose.largest)):
        if wanted and dose.gain and abs(figures[name] / wanted - 1) > 1e-2:
            raise CheckFailed(f"The edit's {name} came out as {figures[name]:.4%}, not {wanted:.4%}.")


def _check_control(arm: str, control: Adapter, edit: Adapter, directions: Directions) -> str:
    mismatch = {path: abs(control[path].norm - f.norm) / (f.norm or 1) for path, f in edit.items()}
    overlap = {path: _largest_cosine(control[path].b.T, d.avoided) for path, d in directions.items()}
    for found, limit, fault in (
        (mismatch, MATCH, "misses the edit's norm"),
        (overlap, OVERLAP, "overlaps the edit"),
    ):
        for path, value in found.items():
            if value > limit:
                raise CheckFailed(f"The {arm} {fault} by {value:.1e} in {path}; the limit is {limit:.0e}.")
    orthogonal = f", overlap at most {max(overlap.values()):.1e}" if overlap else ""
    return f"; norms match within {max(mismatch.values()):.1e}{orthogonal}"


def _check_placebo(arm: str, placebo: Adapter, directions: Directions) -> None:
    for path, direction in directions.items():
        guarded = direction.guard is not None and len(direction.guard)
        if guarded and _largest_cosine(placebo[path].b.T, np.asarray(direction.guard)) > OVERLAP:
            raise CheckFailed(f"The {arm} overlaps the edit's guard in {path}.")


def _largest_cosine(x: np.ndarray, y: np.ndarray) -> float:
    x, y = x.astype(np.float64), y.astype(np.float64)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1))
    return float((np.abs(x @ y.T) / np.where(lengths > 0, lengths, 1)).max())
