"""An entry whose edit is a whole checkpoint: finding it, and what the freeze must refuse or say."""

import re

from editledger.adapters.merged import ENOUGH, whole_survival
from editledger.adapters.whole_models import WholeModel, build_whole
from editledger.errors import BadInput, some
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.models.checkpoint import tokenizer_files
from editledger.models.task_vector import TaskVector
from editledger.models.tokens import Tokens
from editledger.recipes.checkpoint import WholeCheckpoint
from editledger.schema.arms import EDIT
from editledger.schema.base import Base, shareable

_SAMPLE = "It's 12,345 km from Zürich to 東京:\n\n\tdef  f(x): return x**2 "
"""Text on which two ways of splitting, with one vocabulary, are likely to differ."""
_INERT = re.compile(r"^_|_token_id$|version$|dtype$|^use_cache$|^architectures$|drop|^init|^task_specific|\.js")
"""Settings that change no logit."""


def task_vector(experiment: Experiment[EditEntry]) -> TaskVector:
    frozen, written = experiment.entry.edit, experiment.as_written.edit
    assert isinstance(frozen, WholeCheckpoint) and isinstance(written, WholeCheckpoint)
    if experiment.champions:
        raise BadInput("A checkpoint is judged as it is, and stacks on no champion. Set generation = 0 in [base].")
    source = Base(model=written.checkpoint, revision=frozen.revision, dtype=experiment.base.dtype)
    return experiment.runtime.bases.task_vector(experiment.base, source)


def resolved_checkpoint(
    experiment: Experiment[EditEntry], recipe: WholeCheckpoint, remarks: list[str]
) -> WholeCheckpoint:
    """With its revision pinned, and no path of this machine."""
    for stage in experiment.entry.stage:
        if stage.server or stage.harness:
            raise BadInput(
                f"The {stage.name}'s server or harness would be handed adapters, and a checkpoint is a whole model. "
                "Run it locally or on a cluster, or write its arms with `export --merged` and `import` their outcomes."
            )
    vector = task_vector(experiment)
    if tokenizer_files(vector.tuned.folder):
        remarks += _compare_tokenizers(vector.name, experiment.tokens, Tokens(vector.tuned))
    remarks += _compare_settings(vector)
    remarks += _rounding(build_whole(vector, recipe)[EDIT], experiment.base.dtype)
    if not vector.changed:
        remarks.append(f"{vector.name} has the very weights of the base.")
    return recipe.model_copy(update={"checkpoint": shareable(recipe.checkpoint), "revision": vector.tuned.revision})


def _compare_tokenizers(name: str, ours: Tokens, theirs: Tokens) -> list[str]:
    """Every arm is put the base's tokens, so they must mean the same to both models."""
    known, own = ours.tokenizer.get_vocab(), theirs.tokenizer.get_vocab()
    moved = sorted(token for token, number in known.items() if own.get(token) != number)
    if moved or ours.encode([_SAMPLE]) != theirs.encode([_SAMPLE]):
        how = f"it lacks or numbers otherwise {some(map(repr, moved), 2)}" if moved else "it splits text otherwise"
        raise BadInput(
            f"The checkpoint {name} has another tokenizer than the base: {how}. "
            "Run both in a harness, and `compare` their outcomes."
        )
    habits = {
        "special tokens": own != known,
        "chat template": ours.tokenizer.chat_template != theirs.tokenizer.chat_template,
        "tokens that end a turn": ours.stops != theirs.stops,
    }
    return [f"{name} has its own {what}, and every arm is run with the base's." for what, odd in habits.items() if odd]


def _compare_settings(vector: TaskVector) -> list[str]:
    """As transformers reads them, since its releases spell the same settings in several ways."""
    from editledger.models.skeleton import model_config

    ours, theirs = (model_config(own).get_text_config().to_dict() for own in (vector.base, vector.tuned))
    keys = sorted(key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key] and not _INERT.search(key))
    if not keys:
        return []
    return [
        f"The config.json of {vector.name} differs from the base's in {some(keys)}. "
        "Its controls and placebos have those settings too, and no gain scales them."
    ]


def _rounding(edit: WholeModel, dtype: str) -> list[str]:
    share = 1.0 if dtype == "float32" else whole_survival(edit, dtype)
    if share >= ENOUGH:
        return []
    return [
        f"Only {share:.0%} of the edit survives being rounded to {dtype}, and its sizes are from before that. "
        'Set dtype = "float32" to measure all of it.'
    ]
