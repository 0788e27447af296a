"""Candidates measured as the arms of one batch: on ordinary text, on the development tasks, and on the guardrails."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from editledger.adapters.update import Update, no_change_like
from editledger.errors import BadInput, some
from editledger.execution.local import Local
from editledger.execution.outcomes import run_shard
from editledger.execution.trial import Trial
from editledger.experiments.edit.adapters import champion
from editledger.experiments.edit.dose import ordinary_calls, ordinary_passages
from editledger.experiments.edit.evidence import TEXT_MARGIN, Scores
from editledger.experiments.edit.guardrails import as_stage
from editledger.experiments.edit.plan import require_runnable
from editledger.experiments.edit.pretest.observe import figures_of
from editledger.experiments.edit.rules.version2.metric import Metric
from editledger.experiments.edit.schema import TEXT, EditEntry
from editledger.experiments.edit.tasks import planned
from editledger.experiments.experiment import Experiment
from editledger.formats.tasks import Task, read_tasks
from editledger.models.positions import Point, spaced
from editledger.record.files import Json
from editledger.record.held_out import TaskSet
from editledger.schema.arms import REFERENCE, Arm
from editledger.schema.search import SearchSettings
from editledger.schema.stage import Stage
from editledger.statistics import paired


@dataclass
class Exam:
    """Tasks with the terms on which they are put, and the reference's outcomes once it has met them."""

    stage: Stage
    tasks: list[Task]
    margin: float = 0
    reference: list[Json] = field(default_factory=list)


class Measurer:
    """Runs on the local engine, whatever the stages run on."""

    def __init__(self, experiment: Experiment[EditEntry], entry: EditEntry, search: SearchSettings) -> None:
        """`entry` has its defaults filled in, and `search` its tasks."""
        self._experiment, self._search = experiment, search
        screen = entry.stage_named("screen")
        if screen.harness:
            raise BadInput("A search scores replies itself, and this draft's screen is scored by a harness.")
        written = experiment.entry.stage_named("screen")
        own = {"tasks": search.tasks, "shape": written.shape, "columns": written.columns, "server": None}
        stage = screen.model_copy(update=own)
        self.development = Exam(stage, read_tasks(experiment.material(stage.tasks), stage))
        if self.development.tasks[0].kind == "outside":
            raise BadInput(f"The tasks in {stage.tasks} have no prompts, so a search cannot run them.")
        self.guardrails: dict[str, Exam] = {}
        for guardrail in entry.guardrail:
            tasks = read_tasks(experiment.material(guardrail.tasks), guardrail) if guardrail.tasks else []
            if tasks and tasks[0].kind != "outside" and search.guardrail_tasks:
                chosen = [tasks[at] for at in spaced(np.arange(len(tasks)), search.guardrail_tasks)]
                terms = as_stage(guardrail, stage, tasks[0].kind)
                self.guardrails[guardrail.name] = Exam(terms, chosen, guardrail.margin)
        self._refuse_tasks_of_stages(entry)
        require_runnable(experiment, stage, self.development.tasks)
        self._champion = champion(experiment)

    @property
    def tasks(self) -> list[Task]:
        """All that it reads."""
        exams = [self.development, *self.guardrails.values()]
        return [*(task for own in exams for task in own.tasks), *ordinary_passages()]

    def _refuse_tasks_of_stages(self, entry: EditEntry) -> None:
        for stage in entry.stage:
            judged = TaskSet(planned(read_tasks(self._experiment.material(stage.tasks), stage), stage.tasks))
            for own in (self.development, *self.guardrails.values()):
                shared = [task.id for task in planned(own.tasks, own.stage.tasks) if task in judged]
                if shared:
                    raise BadInput(
                        f"{own.stage.tasks} holds tasks of the {stage.name} ({some(shared)}), which could not judge "
                        "settings that were chosen on them. Give the search tasks of its own."
                    )

    def measure(self, candidates: Mapping[str, Update]) -> dict[str, Json]:
        """By arm: gain, low, high, dose, guardrails and broke. Only those still in the running meet guardrails."""
        found = self._on_text(candidates)
        metric = self._metric(self.development, candidates)
        for arm in candidates:
            gain = metric.gain(Arm(arm), [REFERENCE], paired.Z)
            found[arm] |= {"gain": gain.value, "low": gain.low, "high": gain.high}
        gaining = {arm: own for arm, own in candidates.items() if found[arm]["gain"] > 0 and not found[arm]["broke"]}
        for name, guardrail in self.guardrails.items() if gaining else ():
            metric = self._metric(guardrail, gaining)
            for arm in gaining:
                lead = fmean(metric.lead(Arm(arm), [REFERENCE]))
                found[arm]["guardrails"][name] = metric.sign * lead + 0.0
                if lead <= -guardrail.margin:
                    found[arm]["broke"].append(name)
        return found

    def _on_text(self, candidates: Mapping[str, Update]) -> dict[str, Json]:
        """Text guardrails may not be tuned on, so other prose stands in for them."""
        engine = self._experiment.engine
        calls = ordinary_calls(engine.tokens)
        points = [Point(call, at) for call in calls for at in range(max(call.start, 1) - 1, len(call.tokens) - 1)]
        figures = figures_of(engine, [{}, *candidates.values()], self._champion, points)
        log_probs, doses = figures[:, 0].mean(1).tolist(), figures[:, 1].mean(1).tolist()
        found = {}
        for arm, log_prob, dose in zip(candidates, log_probs[1:], doses[1:], strict=True):
            change = math.expm1(min(log_probs[0] - log_prob, 700))
            limits = {TEXT: change >= TEXT_MARGIN, "most_dose": dose > (self._search.most_dose or math.inf)}
            broke = [name for name, broken in limits.items() if broken]
            found[arm] = {"dose": dose, "guardrails": {TEXT: change}, "broke": broke}
        return found

    def _metric(self, exam: Exam, candidates: Mapping[str, Update]) -> Metric:
        experiment, stage = self._experiment, exam.stage
        increments: dict[str, Update] = dict(candidates)
        if not exam.reference:
            increments = {str(REFERENCE): no_change_like(next(iter(candidates.values())))} | increments
        scorer = experiment.code(stage.scorer_function) if stage.scorer_function else None
        trial = Trial(stage, self._champion, increments, experiment.protocol(stage.protocol), scorer)
        rows = run_shard(Local(experiment.engine, self._champion, increments), trial, exam.tasks, list(increments))
        exam.reference = exam.reference or [row for row in rows if row["arm"] == REFERENCE]
        arms: Sequence[Arm] = [REFERENCE, *map(Arm, candidates)]
        scores = Scores([*exam.reference, *(row for row in rows if row["arm"] != REFERENCE)], arms)
        return Metric(stage, scores, arms, planned(exam.tasks, stage.tasks))
