"""Text becomes the tokens that the base should see."""

import shutil

import pytest

import tiny
from editledger import BadInput
from editledger.formats.tasks import Task
from editledger.models.checkpoint import Checkpoint
from editledger.models.tokens import Tokens
from editledger.schema.base import Base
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


@pytest.mark.parametrize(
    ("prompt", "choices", "joined"),
    [
        ("Answer:", ("-5", "50"), (" -5", " 50")),
        ("Answer:", ("$9", "(none)", '"two"', " ten", ".5"), (" $9", " (none)", ' "two"', " ten", " .5")),
        ("It is", ("Paris", "Rome"), (" Paris", " Rome")),
        ("It is\n", ("Paris", "Rome"), ("Paris", "Rome")),
        ("She paused", (",", "."), (",", ".")),
        ("She paused", (", then left", " and left"), (", then left", " and left")),
        ("首都是", ("北京", "上海"), ("北京", "上海")),
        (None, ("He is", " He are"), (" He is", " He are")),
    ],
)
def test_a_task_s_choices_are_all_joined_in_one_way(base, prompt, choices, joined):
    tokens = Tokens(Checkpoint(base("llama")))
    scored = tokens.choices([Task(prompt=prompt, choices=choices)])
    assert tuple(tokens.decode(ids[start:]) for ids, start in scored) == joined


def test_a_refused_choice_names_its_task(base):
    with pytest.raises(BadInput, match="Task q7: One token spans"):
        Tokens(Checkpoint(base("llama"))).choices([Task(id="q7", choices=("of t",), continuation="he")])


def test_an_entry_may_leave_the_bos_out(base):
    tokens = Tokens(Checkpoint(base("llama")), Base(model="m", bos=False))
    assert tokens.raw(["rain"]) == tokens.encode(["rain"]) == tokens.prompts([Task(prompt="rain")], chat=False)
    assert tokens.texts([Task(continuation="rain")]) == [([2, *tokens.encode(["rain"])[0]], 1)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "tokenizer.json .* damaged or cut short"),
        (lambda text: "{}", "tokenizer.json .* damaged or cut short"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    ],
)
def test_a_spoilt_tokenizer_is_named(base, tmp_path, spoil, message):
    file = shutil.copytree(base("llama"), tmp_path / "copy") / "tokenizer.json"
    file.write_text(spoil(file.read_text()))
    with pytest.raises(BadInput, match=message):
        Tokens(Checkpoint(file.parent))
