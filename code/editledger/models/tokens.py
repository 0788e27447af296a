"""Text to tokens, exactly as the base will see them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from editledger.errors import BadInput
from editledger.formats.tasks import Task
from editledger.formats.transcripts import Transcript
from editledger.models.checkpoint import Checkpoint, read_json
from editledger.record.files import Json
from editledger.schema.base import Base

Ids = list[int]
LETTER = r"[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
"""A letter or digit of a script in which spaces mark the ends of words."""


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
    def __init__(self, checkpoint: Checkpoint, base: Base | None = None) -> None:
        from transformers import AutoTokenizer

        from editledger.models.loading import model_config

        self.base = base or Base(model=checkpoint.folder.name)
        self._checkpoint, self._config = checkpoint, model_config(checkpoint).get_text_config()
        if not any(
            (checkpoint.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise BadInput(f"The model {checkpoint.folder.name} has no tokenizer. Save one into its folder.")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.vocabulary: int = self._config.vocab_size
        self.bos: Ids = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]

    @cached_property
    def stops(self) -> frozenset[int]:
        """Tokens that end a turn."""
        generation = self._checkpoint.folder / "generation_config.json"
        configs = [self._checkpoint.config, read_json(generation) if generation.is_file() else {}]
        named = [self.tokenizer.eos_token_id, *(config.get("eos_token_id") for config in configs)]
        return frozenset(t for ids in named if ids is not None for t in (ids if isinstance(ids, list) else [ids]))

    def admit(self, sequences: Iterable[Sequence[int]], more: int = 0) -> None:
        """Refuse what the base cannot read, with room for `more` tokens."""
        vocabulary, limit = self.vocabulary, getattr(self._config, "max_position_embeddings", None)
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
        """Raw text starts with one BOS where the tokenizer has one, even if the text spells it out."""
        return [ids if ids[:1] == self.bos else self.bos + ids for ids in self.encode(texts)]

    def continued(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Ids, int]]:
        """For each context and continuation: the tokens of both, and where the continuation's begin."""
        contexts = [context.rstrip(" ") for context, _ in pairs]  # a space belongs to the word after it
        wholes = self.raw([context + continuation for context, continuation in pairs])
        found = []
        for (context, continuation), head, whole in zip(pairs, self.raw(contexts), wholes, strict=True):
            if not continuation.strip():
                raise BadInput(f"An empty continuation of {context!r} cannot be scored.")
            if whole[: len(head)] != head:
                raise BadInput(
                    f"One token spans {context[-20:]!r} and {continuation[:20]!r}, so they cannot be scored "
                    "apart. Split them between words, with the space in the continuation."
                )
            # Without a BOS or a context, nothing predicts the first token.
            found.append((whole, len(head)) if head else ([*sorted(self.stops)[:1], *whole], 1))
        return found

    def choices(self, tasks: Sequence[Task]) -> list[tuple[Ids, int]]:
        """Every choice of every task."""
        return self.continued([(task.prompt or "", _joined(task, choice)) for task in tasks for choice in task.choices])

    def chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None, *, prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise BadInput("This base has no chat template, so it cannot read messages. Give plain prompts.")
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages),
                    tools=list(tools) if tools else None,
                    add_generation_prompt=prompt,
                    tokenize=False,
                )
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"The base's chat template refuses these messages: {error}") from None

    def prompts(self, tasks: Sequence[Task], chat: bool = True) -> list[Ids]:
        """Chat text has the special tokens that its template gives, and no others."""
        templated = chat and bool(self.tokenizer.chat_template)
        return [
            self.encode([self.chat(task.messages or [{"role": "user", "content": task.prompt}])])[0]
            if task.messages or templated
            else self.raw([task.prompt or ""])[0]
            for task in tasks
        ]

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
        messages, tools = transcript.messages or (), transcript.tools
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i]
        turns = turns[-1:] if transcript.last_only else turns
        heads = self.encode([self.chat(messages[:i], tools) for i in turns])
        wholes = self.encode([self.chat(messages[: i + 1], tools, prompt=False) for i in turns])
        parts = []
        for head, whole in zip(heads, wholes, strict=True):
            start = shared_length(head, whole)
            if len(head) - start > _GENERATION_PROMPT:
                raise BadInput("The chat template rewrites earlier turns when a reply is added. Give token ids.")
            stop = next((i for i in range(start, len(whole)) if whole[i] in self.stops), len(whole))
            parts.append((whole[: stop + 1], start))
        return parts


def _joined(task: Task, choice: str) -> str:
    """A choice follows a space if it has no context or begins a new phrase, as in lm-eval and in running text."""
    if not task.prompt:
        return choice if choice[:1].isspace() else f" {choice}"
    if re.fullmatch(LETTER * 2, task.prompt[-1] + choice[:1]):
        raise BadInput(
            f"In task {task.id}, {task.prompt[-20:]!r} and the choice {choice[:20]!r} would run together as one word. "
            "End the prompt, or begin each choice, with a space."
        )
    return f" {choice}" if task.prompt[-1] in ".,:;?!" and re.match(LETTER, choice) else choice


_GENERATION_PROMPT = 16
"""A template may open a turn in a few tokens that a finished turn lacks."""


def shared_length(x: Sequence[int], y: Sequence[int]) -> int:
    """The length of the common prefix, by halving, so that long ones are compared at C's speed."""
    low, high = 0, min(len(x), len(y))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if x[low:middle] == y[low:middle] else (low, middle - 1)
    return low
