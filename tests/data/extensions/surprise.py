"""A toy kind of experiment: is a sentence less surprising than a limit?"""

from typing import Literal

from editledger.experiments.kind import Kind, Plan, Resolved
from editledger.pages.blocks import Text
from editledger.pages.teller import Teller
from editledger.record.runs import Judgement, Planned, rows_of
from editledger.schema.entry import Entry
from editledger.schema.fields import Material, Settings
from editledger.schema.measures import Measure


class Assay(Settings):
    kind: Literal["surprise"]
    sentence: Material
    limit: float


class SurpriseEntry(Entry):
    assay: Assay


class SurpriseTeller(Teller):
    def finding(self, run):
        return f"The sentence costs {self.result(run)}."

    def result(self, run):
        return f"{run.measures['nats'].value:.1f} nats"

    def judgement(self, run):
        return [Text(self.finding(run))]


class Surprise(Kind[SurpriseEntry]):
    name = "surprise"
    entry_type = SurpriseEntry
    teller = SurpriseTeller()

    def resolve(self, experiment):
        return Resolved(experiment.entry, stages=["assay"], measures=["nats"])

    def plan(self, batch, stage):
        return Plan([Planned("the sentence")])

    def run(self, runs):
        from editledger.execution.local import Local

        [run] = runs
        experiment = run.experiment
        [tokens] = experiment.tokens.raw([experiment.material(experiment.entry.assay.sentence).read_text()])
        backend = Local(experiment.engine, {}, {"reference": {}})
        [scores] = backend.score(["reference"], [(tokens, 1)])
        run.keep_shard(0, [{"nats": -float(scores.sum())}], backend.describe())
        run.finish()

    def judge(self, record, entry, start):
        [row] = rows_of(record, start)
        verdict = "expected" if row["nats"] < entry.assay.limit else "surprising"
        return Judgement(verdict, "Expected if it is under the limit.", {"nats": Measure(row["nats"])})


KIND = Surprise()
