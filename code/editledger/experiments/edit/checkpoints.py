"""An entry whose edit is a whole checkpoint: finding it, and what the freeze must refuse or say."""

from editledger.errors import BadInput
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.models.checkpoint import tokenizer_files
from editledger.models.locate import shareable
from editledger.models.task_vector import TaskVector
from editledger.models.tokens import Tokens
from editledger.recipes.checkpoint import WholeCheckpoint
from editledger.schema.base import Base

_SAMPLE = "It's 12,345 km from Zürich to 東京:\n\n\tdef  f(x): return x**2 "
"""Text on which two ways of splitting, with one vocabulary, are likely to differ."""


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
    if not vector.changed:
        remarks.append(f"{vector.name} has the very weights of the base.")
    return recipe.model_copy(update={"checkpoint": shareable(recipe.checkpoint), "revision": vector.tuned.revision})


def _compare_tokenizers(name: str, ours: Tokens, theirs: Tokens) -> list[str]:
    """Every arm is put the same tokens, so they must mean the same to both models."""
    known, own = ours.tokenizer.get_vocab(), theirs.tokenizer.get_vocab()
    differing = sorted(token for token in known.keys() | own.keys() if known.get(token) != own.get(token))
    if differing or ours.encode([_SAMPLE]) != theirs.encode([_SAMPLE]):
        how = (
            f"they differ in {len(differing)} tokens, such as {differing[0]!r}"
            if differing
            else "it splits text otherwise"
        )
        raise BadInput(
            f"The checkpoint {name} has another tokenizer than the base: {how}. "
            "Run both in a harness, and `compare` their outcomes."
        )
    habits = {
        "chat template": ours.tokenizer.chat_template != theirs.tokenizer.chat_template,
        "tokens that end a turn": ours.stops != theirs.stops,
    }
    return [f"{name} has its own {what}, and every arm is run with the base's." for what, odd in habits.items() if odd]
