"""A base's chat template, with its options and its date fixed."""

import datetime
import inspect
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from editledger.errors import BadInput, suggest
from editledger.record.files import Json
from editledger.schema.base import Base

_THOUGHT = ("reasoning", "reasoning_content", "thinking")
_STAND_IN_CALL = {"id": "stand0in0", "type": "function", "function": {"name": "stand_in", "arguments": {}}}
_AS_TOKENS = "or give the transcripts as `prompt_ids` and `reply_ids`"


class ChatTemplate:
    """Renders conversations alike on every day, and refuses those of which the template would lose a part."""

    def __init__(self, tokenizer: Any, base: Base) -> None:
        self._tokenizer = tokenizer
        self._model = base.model
        self._options = dict(base.template)
        # transformers would take these for its own arguments.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "strftime_now"}
        words = set(re.findall(r"\w+", str(tokenizer.chat_template or "").replace("\\n", " ")))
        self.prints_date = "strftime_now" in words
        self._clock = _stopped_clock(base.date or datetime.date.today()) if self.prints_date else ""
        for option in self._options:
            if option == "enable_thinking" and "thinking" not in words:
                continue  # a template with one mode ignores the field's usual switch, as on a server
            if option in self._reserved or option not in words:
                known = sorted(word for word in words - self._reserved if "_" in word)
                raise BadInput(
                    f"The chat template of {self._model} has no option {option!r}. Remove it from `template` in "
                    f"[base]. {suggest(option, known) if known else ''}".strip()
                )

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        options: Json | None = None,
        *,
        prompt: bool = True,
    ) -> str:
        """`options` are a logged request's own, and win over the entry's."""
        return self._apply([messages], tools, options, prompt)[0]

    def render_prompts(self, conversations: Sequence[Sequence[Json]]) -> list[str]:
        texts = self._apply(conversations, None, None, True) if conversations else []
        for messages, text in zip(conversations, texts, strict=True):
            self._require_earlier_calls(messages, text)
        return texts

    def _apply(
        self, conversations: Sequence[Sequence[Json]], tools: Sequence[Json] | None, options: Json | None, prompt: bool
    ) -> list[str]:
        if not self._tokenizer.chat_template:
            raise BadInput("This base has no chat template, so it cannot read messages. Give plain prompts.")
        logged = {name: value for name, value in (options or {}).items() if name not in self._reserved}
        try:
            texts = self._tokenizer.apply_chat_template(
                [list(messages) for messages in conversations],
                tools=list(tools) if tools else None,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=self._clock + self._tokenizer.get_chat_template(tools=tools),
                **self._options | logged,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"The base's chat template refuses these messages: {error}") from None
        return list(texts)

    def turn(self, messages: Sequence[Json], tools: Sequence[Json] | None, options: Json | None) -> tuple[str, str]:
        """The prompt for the last message, and the whole conversation with all that the model wrote in that message."""
        *earlier, reply = messages

        def ending_in(turn: Json) -> str:
            return self.render([*earlier, turn], tools, options, prompt=False)

        def keeps(pieces: Sequence[str], keys: Sequence[str]) -> bool:
            """Finding the text is quick. A template may also escape it, which only a second rendering shows."""
            others = str([value for key, value in reply.items() if key not in keys])
            if all(piece in whole[len(head) :] and piece.partition("\n")[0] not in others for piece in pieces):
                return True
            without = {key: value for key, value in reply.items() if key not in keys}
            return ending_in({"content": ""} | without) != whole

        head, whole = self.render(earlier, tools, options), ending_in(reply)
        self._require_earlier_calls(earlier, head)
        if not keeps(_called(reply), ["tool_calls"]):
            raise self._drops("tool calls")
        if reply.get("content", "").strip() and not keeps([reply["content"].strip()], ["content"]):
            raise self._drops("the text beside a tool call" if _called(reply) else "the reply's text")
        reasoning = str(reply.get("reasoning") or reply.get("thinking") or "").strip()
        if not reasoning:
            return head, whole

        if not whole.startswith(head):
            self._require_thinking(earlier, tools, options, head)
        if keeps([reasoning], _THOUGHT):
            return head, whole
        # Gemma 4's template writes a thought only before a call, so a stand-in call shows how it is written.
        calling = reply | {"tool_calls": [_STAND_IN_CALL]}
        thinking = ending_in(calling)
        silent = ending_in({key: value for key, value in calling.items() if key not in _THOUGHT})
        thought = thinking[len(head) :].removesuffix(silent[len(head) :])
        if not (thought and whole.startswith(head) and thinking == head + thought + silent[len(head) :]):
            raise self._drops("reasoning")
        return head, head + thought + whole[len(head) :]

    def _require_thinking(
        self, earlier: Sequence[Json], tools: Sequence[Json] | None, options: Json | None, head: str
    ) -> None:
        if self.render(earlier, tools, (options or {}) | {"enable_thinking": True}) != head:
            raise BadInput(
                f"This turn has reasoning, but the chat template of {self._model} is set not to think. "
                "Put template = { enable_thinking = true } in [base], or remove the reasoning."
            )

    def _require_earlier_calls(self, messages: Sequence[Json], text: str) -> None:
        if any(name not in text for message in messages for name in _called(message)):
            raise self._drops("tool calls")

    def _drops(self, what: str) -> BadInput:
        return BadInput(
            f"The chat template of {self._model} drops {what} from these messages. "
            f"Use the base that wrote them, {_AS_TOKENS}."
        )


def _stopped_clock(day: datetime.date) -> str:
    """A macro that stands in for transformers' strftime_now, since a template can be passed no function."""
    fields = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "dHIjmMS"}
    filters = "".join(f"|replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + "|replace('%%', '%') }}{% endmacro %}\n"


def _called(message: Json) -> list[str]:
    return [call.get("function", call)["name"] for call in message.get("tool_calls", ())]
