"""Try a tiny random model of every causal language model class in the installed transformers.

    python tools/family_check.py [MODEL_TYPE ...]

Each must agree with stock transformers and PEFT on choices, replies and the assay, or be refused in a sentence.
It prints the table of docs/models.md, and fails on a traceback or a wrong number.
"""

import os
import sys
import traceback
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["HF_HUB_OFFLINE"] = "1"  # some classes would look for kernels there
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from editledger.engine.start import start_engine
from editledger.errors import BadInput
from editledger.models.checkpoint import Checkpoint
from editledger.models.skeleton import require_runnable

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import agreement
import every_family
import tiny

NATS = 1e-4
TREE, PLAIN = "Agree, as a token tree", "Agree, in plain batches"
AT_FREEZE, AT_LOADING, UNTRIED, WRONG = "Refused at the freeze", "Refused at loading", "No tiny model", "WRONG"


def check(family: str, folder: Path) -> tuple[str, str]:
    """The outcome, and its figures or its reason."""
    try:
        base = every_family.save(folder / "base", family)
        agreement.stock_scores(tiny.plain(base), agreement.branching_texts()[0])
    except Exception as error:
        return UNTRIED, f"stock transformers: {type(error).__name__}"
    try:
        checkpoint = Checkpoint(base)
        require_runnable(checkpoint)
    except BadInput as error:
        return AT_FREEZE, str(error)
    try:
        engine = start_engine(checkpoint, "float32", "cpu")
    except BadInput as error:
        return AT_LOADING, str(error)
    gaps = [*agreement.stage_gaps(engine, folder / "edit"), agreement.assay_gap(engine)]
    figures = "choices {:.0e}, replies {:.0e}, assay {:.0e}".format(*gaps)
    if max(gaps) > NATS:
        return WRONG, figures
    return (PLAIN, f"{figures}; {engine.plain}") if engine.plain else (TREE, figures)


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes: dict[str, list[str]] = {outcome: [] for outcome in (TREE, PLAIN, AT_FREEZE, AT_LOADING, UNTRIED, WRONG)}
    for family in families:
        with TemporaryDirectory() as folder:
            try:
                outcome, details = check(family, Path(folder))
            except Exception:
                outcome, details = WRONG, traceback.format_exc(-3)
        outcomes[outcome].append(family)
        print(f"{family}: {outcome}: {details}", file=sys.stderr, flush=True)
    print("| Outcome | Count | `model_type` |\n|---|---|---|")
    for outcome, names in outcomes.items():
        if names:
            print(f"| {outcome} | {len(names)} | {', '.join(names)} |")
    return 1 if outcomes[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
