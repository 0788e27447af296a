"""The base, and any number of distinct tasks, families and transcripts, made from the materials with fixed seeds."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, cycle, islice
from pathlib import Path
from typing import TypeVar

import tomlkit

from benchmark.cases import Options
from benchmark.child import Json
from editledger.experiments.assay import SPLITS
from editledger.formats.families import Family, read_families
from editledger.formats.patching_items import read_items
from editledger.formats.tasks import Task, read_tasks
from editledger.formats.transcripts import Transcript
from editledger.models.checkpoint import Checkpoint
from editledger.models.locate import locate
from editledger.models.positions import split_of
from editledger.models.tokens import Call, Tokens
from editledger.schema.base import Base
from editledger.schema.protocol import Protocol

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MATERIALS = Path(__file__).resolve().parents[2] / "materials"
_LONG_WORDS = 300
T = TypeVar("T")


def base(options: Options, default: str = SMOL) -> tuple[Checkpoint, Json, str]:
    """The checkpoint, how a job names it, and how a title does."""
    name = options.model or default
    base = Base.model_validate({"model": name, "dtype": options.dtype, "quantize": "nf4" if options.nf4 else None})
    checkpoint = locate(base, Path.cwd())
    prompts = "a long shared opening" if options.shared else "long prompts"
    label = ", ".join([Path(name).name, options.dtype, *["NF4"] * options.nf4, *[prompts] * options.long])
    return checkpoint, {"model": str(checkpoint.folder), "dtype": options.dtype, "device": "cpu"}, label


@cache
def _sentences() -> list[str]:
    text = " ".join((MATERIALS / "ordinary-text.txt").read_text("utf-8").split())
    return [sentence for sentence in re.split(r"(?<=[.?!]) ", text) if sentence.endswith(".")]


def _prose(seed: str, words: int) -> str:
    chance, text = random.Random(seed), ""
    while len(text.split()) < words:
        text += f"{chance.choice(_sentences())} "
    return text


def _varied(items: Sequence[T], wanted: int, options: Options, name: str = "") -> Iterator[tuple[str, str, T]]:
    """Each with an id and an opening. Items that come round again differ, so that no side can skip a duplicate."""
    for i, item in enumerate(islice(cycle(items), wanted)):
        opening = f"Part {i // len(items)}. " if i >= len(items) else ""
        if options.shared:
            opening = _prose("", _LONG_WORDS) + opening
        elif options.long:
            opening = f"{i}. {_prose(f'{name}{i}', _LONG_WORDS)}"
        yield f"{name}{i}", opening, item


def _tasks(*names: str) -> list[Task]:
    return [task for name in names for task in read_tasks(MATERIALS / f"{name}.jsonl")]


def questions(options: Options) -> list[Json]:
    pool = _tasks("questions-screen", "questions-confirm")
    return [
        {"id": name, "prompt": f"{opening}{task.prompt}", "answers": task.answers}
        for name, opening, task in _varied(pool, options.scaled(120), options)
    ]


def pairs(options: Options) -> list[Json]:
    """Each choice starts with its space, as in lm-eval's own BLiMP task."""
    pool = read_tasks(options.blimp) if options.blimp else _tasks("clauses-screen", "clauses-fit", "clauses-confirm")
    return [
        {"id": name, "choices": [f" {choice.lstrip()}" for choice in task.choices], "correct": task.correct}
        | ({"prompt": prompt} if (prompt := (opening + (task.prompt or "")).rstrip()) else {})
        for name, opening, task in _varied(pool, options.scaled(1000), options)
    ]


def families(options: Options) -> list[Family]:
    shipped = read_families(MATERIALS / "npz-families.csv")
    return [
        replace(
            family,
            name=name,
            prefixes={condition: opening + text for condition, text in family.prefixes.items()},
            lexical={condition: opening + text for condition, text in family.lexical.items()},
        )
        for split in SPLITS
        for name, opening, family in _varied(
            [f for f in shipped if f.split == split], options.scaled(6), options, split
        )
    ]


def items(options: Options) -> list[Json]:
    """Development items, which all have as many tokens, as TransformerLens needs."""
    shipped = [item for item in read_items(MATERIALS / "ioi-items.csv") if item.split == "dev"]
    opening = _prose("", _LONG_WORDS) if options.long else ""
    return [
        {"id": str(i), "split": "dev", "answer": item.answer, "foil": item.foil}
        | {"clean": opening + item.clean.text, "corrupt": opening + item.corrupt.text}
        for i, item in enumerate(shipped[: options.scaled(8)])
    ]


def calls(tokens: Tokens, options: Options, tasks: int, turns: int, split: str | None = None) -> list[Call]:
    """An agent's calls. History keeps a reply's answer and drops its reasoning, so calls branch and are not nested."""
    asked = _varied(_tasks("questions-fit", "questions-confirm"), tasks * turns, options)
    names = (name for i in count() if split in (None, split_of(name := f"task-{i}")))
    found = []
    for task in islice(names, tasks):
        history: list[Json] = []
        for name, opening, question in islice(asked, turns):
            history = [] if options.long else history
            history.append({"role": "user", "content": f"{opening}{question.prompt}"})
            answer = f"The answer is {question.answers[0]}."
            reply = {"role": "assistant", "content": _prose(f"reasoning {name}", 25) + answer}
            found += tokens.calls(Transcript(task, messages=(*history, reply), last_only=True, where=task))
            history += [reply | {"content": answer}]
    return found


def protocol(close: int) -> Protocol:
    """The shipped ChatML protocol, for a base whose turns end with this token."""
    text = (MATERIALS / "chatml-protocol.toml").read_text("utf-8")
    return Protocol.model_validate(tomlkit.loads(text.replace('"<|im_end|>"', str(close))).unwrap())
