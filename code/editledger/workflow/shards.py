"""A batch's way through its shards and looks, each saved as it ends."""

from dataclasses import dataclass
from itertools import groupby

from editledger.execution.runner import Finished, Runner, Shard
from editledger.record.environment import environment
from editledger.record.events import Event
from editledger.record.files import Json, json_lines
from editledger.record.values import Proof
from editledger.verdicts.runs import plan_of, run_result
from editledger.verdicts.standing import ending
from editledger.workflow.experiment import Experiment
from editledger.workflow.planning import tasks_of
from editledger.workflow.venues import Venue, runner_for


@dataclass(frozen=True)
class Running:
    """One entry's part in a run."""

    experiment: Experiment
    start: Event

    @property
    def arms(self) -> dict[str, str]:
        """From the batch's names for the entry's arms to its own."""
        name = self.experiment.name
        return {arm if arm.startswith("reference") else f"{arm}@{name}": arm for arm in self.start.data["arms"]}

    def has(self, shard: int) -> bool:
        return bool(self.experiment.record.last("shard", run=self.start.hash, shard=shard))

    def append(self, kind: str, data: Json, files: dict[str, str] | None = None) -> Event:
        return self.experiment.record.append(kind, {"run": self.start.hash, **data}, files)

    def store(self, kind: str, stem: str, data: Json, rows: list[Json], logs: dict[str, str] | None = None) -> Event:
        record, stem = self.experiment.record, f"{self.start.data['stage']}-{stem}"
        files = record.store(stem, ".jsonl", json_lines(rows))
        for arm, log in (logs or {}).items():
            files |= record.store(f"{stem}-{arm}", ".log", log.encode())
        return self.append(kind, data, files)

    def keep(self, done: Finished) -> None:
        arms, data = self.arms, {"shard": done.shard.number, "environment": environment(**done.where)}
        rows = [row | {"arm": arms[row["arm"]]} for row in done.rows if row["arm"] in arms]
        logs = {own: done.logs[arm] for arm, own in arms.items() if done.logs.get(arm)}
        proof = {"probe": self.own_part(done.proof)} if done.proof else {}
        self.store("shard", f"{done.shard.number:03d}", data | proof, rows, logs)

    def own_part(self, proof: Proof) -> Proof:
        return {own: proof[arm] for arm, own in self.arms.items()}

    def result(self) -> Json | None:
        return run_result(self.experiment.record, self.experiment.entry, self.start)


def run_shards(running: list[Running], venue: Venue) -> None:
    first, start = running[0].experiment, running[0].start
    stage, plan = first.entry.stage_named(start.data["stage"]), plan_of(first.record, start)
    tasks, repeat = tasks_of(first, stage, start), len(first.record.all("result", stage=stage.name))
    what, count = f"Running the {stage.name} of {', '.join(each.experiment.name for each in running)}", 0

    with runner_for([each.experiment for each in running], stage, repeat, venue) as runner:
        _prove_live(runner, running, "before")
        for _, look in groupby(plan, key=lambda task: task.look):
            shards = []
            for number, members in groupby(look, key=lambda task: task.shard):
                own = [tasks[task.id] for task in members]
                if arms := list({arm: None for each in running if not each.has(number) for arm in each.arms}):
                    shards.append(Shard(number, own, arms))
                else:
                    count += len(own)
            first.bench.tell(what, count, len(plan))
            for done in runner.run(shards):
                for each in running:
                    if not each.has(done.shard.number):
                        each.keep(done)
                first.bench.tell(what, count := count + len(done.shard.tasks), len(plan))

            ended = [(each, result) for each in running if (result := each.result())]
            _prove_live(runner, [each for each, _ in ended], "after")
            for each, result in ended:
                each.append("result", result)
            if not (running := [each for each in running if not ending(each.experiment.record, each.start)]):
                break


def _prove_live(runner: Runner, among: list[Running], when: str) -> None:
    if among and (proof := runner.prove_live()) is not None:
        for each in among:
            each.append("probe", {"when": when, "arms": each.own_part(proof)})
