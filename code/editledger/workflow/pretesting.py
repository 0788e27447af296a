"""pretest: what can be learnt of an edit before the freeze, from the check split alone."""

import json
from dataclasses import dataclass

from editledger.adapters.build import Arms
from editledger.adapters.factors import Adapter, stack, zeros_like
from editledger.errors import BadInput
from editledger.formats.tables import read_text
from editledger.record.environment import environment
from editledger.record.events import Event
from editledger.record.files import Json, sha256_json
from editledger.record.workspace import Where
from editledger.schema.arms import arms_of
from editledger.schema.entry import Pretest, materials_of
from editledger.schema.measures import Measures
from editledger.schema.recipes import Source
from editledger.verdicts.runs import measures_of, pretest_result
from editledger.workflow.adapters import adapters, champion, edit_of, ensure_build
from editledger.workflow.bench import Bench, Progress
from editledger.workflow.corpus import Corpus, corpus
from editledger.workflow.experiment import Experiment, working_on
from editledger.workflow.fitting import ensure_fit


@dataclass(frozen=True)
class Pretested:
    name: str
    verdict: str
    """inert, active or damaging."""
    rule: str
    measures: Measures
    cells: list[Json]
    """Worst first."""
    worst: list[Json]


def settings_of(experiment: Experiment) -> Pretest:
    """[pretest], with what it leaves out taken from [edit]."""
    own, edit = experiment.entry.pretest or Pretest(), experiment.edit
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
    experiment: Experiment, settings: Pretest, read: Corpus, beneath: Adapter, arms: Arms, others: Arms
) -> Json:
    from editledger.pretests.observe import observe

    increments = {"reference": zeros_like(arms["edit"]), **arms}
    stacked = {arm: stack([beneath, increment]) for arm, increment in increments.items()}
    text = read_text(experiment.material(settings.text)) if settings.text else ""
    return observe(experiment.engine, stacked | others, experiment.protocol(settings.protocol), read.calls, text)


def pretest(
    entry: str, *, workspace: Where = ".", device: str | None = None, progress: Progress | None = None
) -> Pretested:
    """Teacher-force a draft's edit and controls at the check split's decision points."""
    with working_on(Bench(workspace, device, progress), entry) as [experiment]:
        experiment.require_draft("pre-test")
        settings_of(experiment)
        ensure_fit(experiment)
        event = ensure_pretest(experiment)
    data = event.data
    return Pretested(
        experiment.name,
        data["verdict"],
        data["rule"],
        measures_of(event),
        data["details"]["cells"],
        data["worst"],
    )


def ensure_pretest(experiment: Experiment) -> Event:
    settings, built = settings_of(experiment), ensure_build(experiment)
    files = [experiment.digest(path) for path in materials_of(settings)]
    inputs = sha256_json(
        [
            built.data["inputs"],
            settings.model_dump(),
            files,
            experiment.entry.base.dtype,
            experiment.champions,
        ]
    )
    if (event := experiment.record.last("pretest")) and event.data["inputs"] == inputs:
        return event
    from editledger.engine.start import describe

    # An earlier entry is shown as it ran: on its own champions.
    others = {
        f"entry:{name}": stack(edit_of(experiment, part) for part in (*experiment.other(name).champions, name))
        for name in settings.compare
    }
    read = corpus(experiment, settings)
    experiment.bench.tell(f"Pre-testing {experiment.name}")
    arms = adapters(experiment, arms_of(0, settings.controls))
    observed = observed_on(experiment, settings, read, champion(experiment), arms, others)
    data = pretest_result(observed, settings) | {
        "inputs": inputs,
        "settings": settings.model_dump(mode="json"),
        "target": observed["target"],
        "worst": observed["worst"],
        "transcripts": read.key,
        "environment": environment(**describe(experiment.engine)),
        "tasks": read.tasks,
    }
    raw = experiment.record.store("pretest", ".json", json.dumps(observed, separators=(",", ":")).encode())
    return experiment.record.append("pretest", data, raw | read.written)
