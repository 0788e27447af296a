"""An entry's story."""

from editledger.pages import stages
from editledger.pages.blocks import Block, Text
from editledger.pages.words import next_step
from editledger.verdicts.view import View


def latest_run(view: View) -> list[Block]:
    run = view.runs[-1]
    blocks: list[Block] = [Text(f"{view.name}: {run.stage} {run.verdict or view.state}", "heading")]
    if run.rule and run.arms:
        blocks += stages.judgement(run.verdict or "", run.labels, run.rule, run.measures, run.arms)
    return blocks + next_step(view.next)
