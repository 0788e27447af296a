"""Text becomes the tokens that the base should see."""

import pytest

import tiny
from editledger import BadInput
from editledger.formats.tasks import Task
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import Tokens
from references import chat


def test_raw_text_has_one_bos_and_chat_text_what_its_template_gives(base):
    tokens = Tokens(Checkpoint(base("llama")))
    assert [ids.count(2) for ids in tokens.raw(["rain", "<bos>rain", ""])] == [1, 1, 1]
    assert tokens.prompts([Task(prompt="rain")]) == [chat("rain")]
    tokens.tokenizer.chat_template = tiny.TEMPLATE.removeprefix("{{ bos_token }}")
    assert 2 not in tokens.prompts([Task(prompt="rain")])[0]


def test_a_continuation_is_scored_exactly_or_refused(base):
    tokens = Tokens(Checkpoint(base("llama")))
    assert tokens.continued([("of ", "the")]) == tokens.continued([("of", " the")])
    with pytest.raises(BadInput, match="One token spans"):
        tokens.continued([("of t", "he")])
    assert tokens.choices([Task(prompt="Answer:", choices=("the",))]) == tokens.continued([("Answer:", " the")])
    with pytest.raises(BadInput, match="would run together"):
        tokens.choices([Task(prompt="It is", choices=("Paris", " Rome"))])
    with pytest.raises(BadInput, match="empty continuation"):
        tokens.continued([("of", "")])
