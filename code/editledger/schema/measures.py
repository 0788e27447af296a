"""The names of everything that is measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ASSAY = (
    "baseline_interaction",
    "verb_interaction",
    "patch_interaction",
    "patch_into_no_comma",
    "patch_into_comma",
    "lexical_interaction",
    "random_interaction",
    "over_lexical",
    "over_random",
)
ASSAY_CHECKS = ("identity_error", "median_norm_mismatch", "largest_norm_mismatch")
SPLITS = ("dev", "test")

BUILT_IN_BEHAVIOURS = {"tokens": "mean", "closed": "sum", "correct": "sum", "cap_hit": "sum", "errors": "sum"}


@dataclass(frozen=True)
class Measure:
    value: float
    low: float | None = None
    high: float | None = None


Measures = dict[str, Measure]


def assay_names() -> list[str]:
    return ["selected_block", *(f"{split}.{name}" for split in SPLITS for name in (*ASSAY, *ASSAY_CHECKS))]


def stage_names(arms: Sequence[str], behaviours: Iterable[str]) -> list[str]:
    """What a stage with these arms can measure, without the stage's name in front."""
    controls = [arm for arm in arms if arm.startswith("control")]
    needs = {
        "reference_disagreement": "reference2" in arms,
        "over_controls": len(controls) >= 1,
        "direction_p": len(controls) >= 2,
    }
    names = ["tasks", "gain", "reference_only", "edit_only", "exact_p", "untouched_tasks", "untouched_gain"]
    names += [name for name, met in needs.items() if met]
    names += [f"{arm}.{name}" for name in ("solved", *BUILT_IN_BEHAVIOURS, *behaviours) for arm in arms]
    return names + [f"{arm}.gain" for arm in controls]
