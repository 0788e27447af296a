"""The pre-test: what can be learnt of an edit before the freeze, from the check split alone."""

import json
from collections.abc import Mapping

from editledger.adapters.factors import Adapter, stack
from editledger.adapters.update import Update, low_rank, no_change_like, on_top
from editledger.errors import BadInput
from editledger.experiments.edit.adapters import adapters, champion, edit_of, ensure_build
from editledger.experiments.edit.corpus import Corpus, corpus, model_state
from editledger.experiments.edit.pretest.judgement import judge_pretest, tabulate
from editledger.experiments.edit.schema import EditEntry, PretestSettings
from editledger.experiments.experiment import Experiment
from editledger.fitting.sources import of_tasks
from editledger.formats.tables import read_text
from editledger.formats.tasks import read_passages
from editledger.recipes.base import Source
from editledger.record.environment import environment
from editledger.record.events import Pretest
from editledger.record.files import Json, sha256_json
from editledger.schema.arms import arms_of


def settings_of(experiment: Experiment[EditEntry]) -> PretestSettings:
    """[pretest], with what it leaves out taken from [edit]."""
    own, edit = experiment.entry.pretest or PretestSettings(), experiment.entry.edit
    if isinstance(edit, Source):
        inherited = () if own.transcripts or own.tasks else ("transcripts", "tasks", "max_tokens")
        own = own.model_copy(
            update={key: getattr(edit, key) for key in inherited} | {"protocol": own.protocol or edit.protocol}
        )
    if not (own.transcripts or own.tasks or own.text):
        raise BadInput(
            f"{experiment.name} has nothing to pre-test on. Give [pretest] `transcripts`, `tasks` or `text`."
        )
    return own.model_copy(update={"controls": min(own.controls, edit.controls)})


def observed_on(
    experiment: Experiment[EditEntry],
    settings: PretestSettings,
    read: Corpus,
    beneath: Adapter,
    arms: Mapping[str, Update],
    others: Mapping[str, Update],
) -> Json:
    from editledger.experiments.edit.pretest.observe import observe

    increments: dict[str, Update] = {"reference": no_change_like(arms["edit"]), **arms}
    stacked = {arm: on_top(beneath, increment) for arm, increment in increments.items()}
    text = read_text(experiment.material(settings.text)) if settings.text else ""
    return observe(experiment.engine, {**stacked, **others}, experiment.protocol(settings.protocol), read.calls, text)


def tasks_read(experiment: Experiment[EditEntry], settings: PretestSettings, read: Corpus) -> list[str]:
    """The text counts too, so that no guardrail can be one that was tuned on."""
    return [*read.tasks, *(of_tasks(read_passages(experiment.material(settings.text))) if settings.text else ())]


def _as_it_ran(experiment: Experiment[EditEntry], name: str) -> Update:
    """An earlier entry, on its own champions."""
    beneath = stack(low_rank(edit_of(experiment, own)) for own in experiment.other(name).champions)
    return on_top(beneath, edit_of(experiment, name))


def ensure_pretest(experiment: Experiment[EditEntry]) -> Pretest:
    settings = settings_of(experiment)
    files = [experiment.digest(path) for path in settings.material_paths]
    inputs = sha256_json([ensure_build(experiment).inputs, settings.model_dump(), files, model_state(experiment)])
    recorded = experiment.record.last(Pretest)
    if recorded and recorded.inputs == inputs:
        return recorded
    from editledger.engine.start import describe

    others = {f"entry:{name}": _as_it_ran(experiment, name) for name in settings.compare}
    read = corpus(experiment, settings)
    experiment.runtime.tell(f"Pre-testing {experiment.name}")
    arms = adapters(experiment, arms_of(0, settings.controls))
    observed = observed_on(experiment, settings, read, champion(experiment), arms, others)
    judgement = judge_pretest(tabulate(observed), settings)
    path, digest = experiment.record.store("pretest", ".json", json.dumps(observed, separators=(",", ":")).encode())
    event = Pretest(
        inputs=inputs,
        settings=settings.model_dump(mode="json"),
        observed=path,
        verdict=judgement.verdict,
        rule=judgement.rule,
        measures=judgement.stored_measures,
        details=judgement.details,
        target=observed["target"],
        worst=observed["worst"],
        environment=environment(**describe(experiment.engine)),
        tasks=tasks_read(experiment, settings, read),
        transcripts=read.key,
        written=read.written,
    )
    return experiment.record.append(event, {path: digest} | read.files)
