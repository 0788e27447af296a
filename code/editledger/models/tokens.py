"""Text to tokens, exactly as the base will see them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from editledger.errors import BadInput
from editledger.formats.content import is_letter, is_unspaced
from editledger.formats.replies import after_thought
from editledger.formats.tasks import Task
from editledger.formats.transcripts import Transcript
from editledger.models.chat import ChatTemplate
from editledger.models.checkpoint import Checkpoint, read_json
from editledger.models.tokenizer import load_tokenizer
from editledger.record.files import Json
from editledger.schema.base import Base

Ids = list[int]


@dataclass(frozen=True)
class Call:
    """One prompt and its reply."""

    task: str
    tokens: Ids
    start: int
    """The index of the reply's first token."""
    stratum: str | None = None


@dataclass(frozen=True)
class Request:
    """A reply to generate under every arm."""

    prompt: Ids
    budget: int
    seeds: Sequence[int] = ()
    """One for each arm, when sampling."""


class Tokens:
    """A base's tokenizer and chat template, under an entry's `template`, `date` and `bos`."""

    def __init__(self, checkpoint: Checkpoint, base: Base | None = None) -> None:
        self.base = base or Base(model=checkpoint.folder.name)
        loaded = load_tokenizer(checkpoint)
        self._checkpoint, self._positions = checkpoint, loaded.positions
        self.tokenizer, self.vocabulary = loaded.tokenizer, loaded.vocabulary
        self.template = ChatTemplate(self.tokenizer, self.base)
        self._own_bos: Ids = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        self.bos = self._own_bos if self.base.bos else []

    @property
    def prints_date(self) -> bool:
        """Whether prompts would change from day to day if the entry fixed no date."""
        return self.template.prints_date

    @cached_property
    def stops(self) -> frozenset[int]:
        """Tokens that end a turn."""
        generation = self._checkpoint.folder / "generation_config.json"
        configs = [self._checkpoint.config, read_json(generation) if generation.is_file() else {}]
        named = [self.tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
        return frozenset(t for ids in named if ids is not None for t in (ids if isinstance(ids, list) else [ids]))

    def admit(self, sequences: Iterable[Sequence[int]], more: int = 0) -> None:
        """Refuse what the base cannot read, with room for `more` tokens."""
        vocabulary, limit = self.vocabulary, self._positions
        for tokens in sequences:
            if not tokens:
                raise BadInput("A prompt has no tokens.")
            if min(tokens) < 0 or max(tokens) >= vocabulary:
                raise BadInput(f"Token ids must lie between 0 and {vocabulary - 1} for this base.")
            if limit and len(tokens) + more > limit:
                start = self.decode(tokens[:12])
                raise BadInput(f"{start!r}... needs {len(tokens) + more} positions, and the base has {limit}.")

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def raw(self, texts: Sequence[str]) -> list[Ids]:
        """Raw text starts with one BOS (even if it spells one out), unless the entry or the tokenizer has none."""
        return [ids if ids[:1] == self.bos else self.bos + ids for ids in self.encode(texts)]

    def continued(self, pairs: Sequence[tuple[str, str]], tasks: Sequence[str] = ()) -> list[tuple[Ids, int]]:
        """For each context and continuation: the tokens of both, and where the continuation's begin.

        `tasks` has each pair's task id, for messages.
        """
        contexts = [context.rstrip(" ") for context, _ in pairs]  # a space belongs to the word after it
        distinct = list(dict.fromkeys(contexts))
        heads = dict(zip(distinct, self.raw(distinct), strict=True))
        wholes = self.raw([context + continuation for context, continuation in pairs])
        found = []
        for index, (context, continuation) in enumerate(pairs):
            head, whole = heads[contexts[index]], wholes[index]
            owner = f"Task {tasks[index]}: " if tasks else ""
            if not continuation.strip():
                raise BadInput(f"{owner}An empty continuation of {context!r} cannot be scored.")
            if whole[: len(head)] != head:
                raise BadInput(
                    f"{owner}One token spans {context[-20:]!r} and {continuation[:20]!r}, so they cannot be scored "
                    "apart. Split them between words, with the space in the continuation."
                )
            if head:
                found.append((whole, len(head)))
            else:  # something must come before the first token, for it to be predicted
                found.append(((self._own_bos or sorted(self.stops)[:1]) + whole, 1))
        return found

    def choices(self, tasks: Sequence[Task]) -> list[tuple[Ids, int]]:
        """Every choice of every task."""
        pairs = [pair for task in tasks for pair in _choice_pairs(task)]
        return self.continued(pairs, [task.id for task in tasks for _ in task.choices])

    def texts(self, tasks: Sequence[Task]) -> list[tuple[Ids, int]]:
        """Each text task's continuation. With no prompt, it is scored as it stands."""
        pairs = []
        for task in tasks:
            text = task.continuation or ""
            pairs.append((task.prompt, _spaced(task, [text])[0]) if task.prompt else ("", text))
        return self.continued(pairs, [task.id for task in tasks])

    def chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None, *, prompt: bool = True) -> str:
        return self.template.render(messages, tools, prompt=prompt)

    def prompts(self, tasks: Sequence[Task], chat: bool = True) -> list[Ids]:
        """Chat text has the special tokens that its template gives, and no others."""
        templated = chat and bool(self.tokenizer.chat_template)
        in_chat = [templated or bool(task.messages) for task in tasks]
        conversations = [
            task.messages or [{"role": "user", "content": task.prompt}] for task in compress(tasks, in_chat)
        ]
        rendered = iter(self.encode(self.template.render_prompts(conversations)))
        raw = iter(self.raw([task.prompt or "" for task, wrapped in zip(tasks, in_chat, strict=True) if not wrapped]))
        return [next(rendered if wrapped else raw) for wrapped in in_chat]

    def calls(self, transcript: Transcript) -> list[Call]:
        try:
            parts = self._turns(transcript) if transcript.messages else [self._plain(transcript)]
            self.admit(tokens for tokens, _ in parts)
        except BadInput as error:
            raise BadInput(f"{transcript.where}: {error}") from None
        return [Call(transcript.task, tokens, max(start, 1), transcript.stratum) for tokens, start in parts]

    def _plain(self, transcript: Transcript) -> tuple[Ids, int]:
        prompt, reply = transcript.prompt or "", transcript.reply or ""
        head = self.raw([prompt])[0] if isinstance(prompt, str) else list(prompt)
        if isinstance(reply, str):
            tail = self.encode([reply])[0]
            return head + (tail[1:] if not prompt and tail[:1] == self.bos else tail), len(head)
        return (head if prompt else []) + list(reply), len(head) if prompt else 0

    def _turns(self, transcript: Transcript) -> list[tuple[Ids, int]]:
        """Each turn is rendered as the last of its conversation, since templates drop earlier reasoning."""
        messages = transcript.messages or ()
        turns = [i for i, turn in enumerate(messages) if i and turn["role"] == "assistant" and not turn.get("is_demo")]
        turns = turns[-1:] if transcript.last_only else turns
        texts = [self.template.turn(messages[: i + 1], transcript.tools, transcript.template) for i in turns]
        heads = self.encode([head for head, _ in texts])
        wholes = self.encode([whole for _, whole in texts])
        parts = []
        for head, whole in zip(heads, wholes, strict=True):
            start = shared_length(head, whole)
            if len(head) - start > _GENERATION_PROMPT:
                raise BadInput("The chat template rewrites earlier turns when a reply is added. Give token ids.")
            opening = self.decode(head[start:])
            if opening.strip() and after_thought(opening.strip()) == "":
                # The model replied after an empty thought, which the template leaves out of a finished turn.
                whole, start = head + whole[start:], len(head)
            stop = next((i for i in range(start, len(whole)) if whole[i] in self.stops), len(whole))
            parts.append((whole[: stop + 1], start))
        return parts


def _choice_pairs(task: Task) -> list[tuple[str, str]]:
    context = task.prompt or ""
    if task.continuation:
        return [(context + choice, task.continuation) for choice in task.choices]
    return [(context, choice) for choice in _spaced(task, task.choices)]


def _spaced(task: Task, choices: Sequence[str]) -> list[str]:
    """The choices as they follow the prompt: after a space, as in lm-eval, unless running text would have none."""
    context = task.prompt or ""
    with_spaces = [choice if choice[:1].isspace() else f" {choice}" for choice in choices]
    if not context:
        return with_spaces
    last = context[-1]
    opens = last in "([{$\u201c\u2018-/" or (last == '"' and context.count('"') % 2 == 1)
    if last.isspace() or opens or is_unspaced(last) or all(_CLOSING.match(choice) for choice in choices):
        return list(choices)
    if last in ".,:;?!" or not any(choice[:1].isspace() for choice in choices):
        return with_spaces
    # The author has spaced some choices, so the others are meant as they stand.
    for choice in choices:
        if is_letter(last) and is_letter(choice[:1]):
            raise BadInput(
                f"In task {task.id}, {context[-20:]!r} and the choice {choice[:20]!r} would run together as one word. "
                "Begin every choice with a space, or none."
            )
    return list(choices)


_CLOSING = re.compile(r"[.,:;?!)](?!\d)|['\u2019](s|t|d|m|re|ve|ll)\b")
_GENERATION_PROMPT = 16
"""A template may open a turn in a few tokens that a finished turn lacks."""


def shared_length(x: Sequence[int], y: Sequence[int]) -> int:
    """The length of the common prefix, by halving, so that long ones are compared at C's speed."""
    low, high = 0, min(len(x), len(y))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if x[low:middle] == y[low:middle] else (low, middle - 1)
    return low
