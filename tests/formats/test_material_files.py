"""Tasks, transcripts, assay families and pairs."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from editledger.errors import BadInput
from editledger.formats.families import CONDITIONS, read_families
from editledger.formats.pairs import Pair, read_pairs
from editledger.formats.tasks import Task, read_tasks
from editledger.formats.transcripts import Transcript, read_transcripts

DATA = Path(__file__).parents[3] / "shared/data"
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def save(tmp_path):
    """Text becomes a CSV file, and objects a JSON Lines file."""

    def save(*rows):
        table = isinstance(rows[0], str)
        path = tmp_path / ("rows.csv" if table else "rows.jsonl")
        path.write_text("\n".join(rows if table else map(json.dumps, rows)), encoding="utf-8")
        return path

    return save


def test_generation_tasks_keep_their_prompt_exactly(save):
    path = save("id,prompt,answer,max_tokens,Note", "007, Two? ,2 | two|,9,x", 'b,Or?,"[""a|b"", 3]",,', "c,Go,,,")
    assert read_tasks(path) == [
        Task(id="007", prompt=" Two? ", answers=("2", "two"), max_tokens=9, extra={"note": "x"}),
        Task(id="b", prompt="Or?", answers=("a|b", "3"), extra={"note": ""}),
        Task(id="c", prompt="Go", extra={"note": ""}),
    ]


def test_a_json_answer_is_never_split(save):
    assert read_tasks(save({"prompt": "p", "answer": "|x|"}))[0].answers == ("|x|",)


def test_a_task_without_an_id_is_named_by_what_the_model_is_shown(save):
    [task] = read_tasks(save({"messages": [HELLO], "answers": ["Hi"]}))
    assert re.fullmatch("[0-9a-f]{16}", task.id)
    assert task.id == Task(id="other", prompt=" Hello\n").content != Task(prompt="hello").content


def test_choice_tasks(save):
    rows = (
        {"id": 1, "prompt": "It", "choices": [" are", " is"], "correct": 1},
        {"id": 2, "good": " a", "bad": "b"},
    )
    assert read_tasks(save(*rows)) == [
        Task(id="1", prompt="It", choices=(" are", " is"), correct=1),
        Task(id="2", choices=(" a", "b")),
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.text("ab語", min_size=1), min_size=2, max_size=5), st.data())
def test_content_ignores_order_and_spacing_but_no_word(choices, data):
    content = Task(choices=tuple(choices)).content
    assert Task(choices=tuple(f" {c}\n" for c in data.draw(st.permutations(choices)))).content == content
    assert Task(choices=(choices[0] + "c", *choices[1:])).content != content
    assert Task(prompt="c", choices=tuple(choices)).content != content


def test_outside_tasks_pass_their_other_keys_on(save):
    [task] = read_tasks(save({"instance_id": "a__b-1", "group": "a", "FAIL_TO_PASS": ["t"]}))
    assert (task.kind, task) == ("outside", Task(id="a__b-1", group="a", extra={"FAIL_TO_PASS": ["t"]}))


@pytest.mark.skipif(not DATA.exists(), reason="needs the public files")
def test_blimp_files_work_as_they_are():
    path = DATA / "blimp/anaphor_gender_agreement.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    assert [(task.id, task.prompt, task.choices, task.correct) for task in read_tasks(path)] == [
        (f"{row['UID']}/{row['pairID']}", None, (row["sentence_good"], row["sentence_bad"]), 0) for row in rows
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["id,prompt", "a,x", "a,y"], "line 3: `id` 'a' is already on line 2"),
        (["prompt,answer", "x,1", " x,2"], "line 3: this task is already on line 2, where it is marked differently"),
        (["id,prompt", "a,x", "b,"], "line 3: this task has no prompt"),
        (["promt,answer", "x,y"], "`prompt` is missing. Is `promt` meant"),
        (["id,promt,answer", "a,x,y"], "`prompt` is missing. Is `promt` meant"),
        (["choices,correct", "a|b,2"], "`correct` is 2.*Count from 0"),
        (["choices,correct", "a|b,TRUE"], "`correct` is 'TRUE'"),
        (["choices,note", "a|b,a"], "`correct` is missing"),
        (["choices,correct", "a,0"], "`choices` needs two"),
        (["choices,correct", "a|a,0"], "`choices` has the right choice twice"),
        (["good,bad", "a,"], "`bad` is empty"),
        (["prompt,answers", "x,\"['a', 'b']\""], "`answers`.*double quotes"),
        (["prompt,max_tokens", "x,1.000"], "`max_tokens` is '1.000'"),
        (["prompt,max_tokens", "x,0"], "`max_tokens` is '0'"),
        ([{"prompt": "x", "messages": [HELLO]}], "both given"),
        ([{"messages": [{"content": "x"}]}], r"`messages\[0\].role` is missing"),
        ([{"prompt": "\ud83d"}], "half of a character"),
    ],
)
def test_bad_tasks(save, rows, message):
    with pytest.raises(BadInput, match=message):
        read_tasks(save(*rows))


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"prompt": "Q ", "completion": " A"}, "Q ", " A"),
        ({"text": "Once"}, "", "Once"),
        ({"prompt_ids": [1, 2], "completion_ids": [3], "prompt": "Q", "reply": "A"}, (1, 2), (3,)),
        ({"token_ids": "[0, 5]"}, (), (0, 5)),
    ],
)
def test_transcripts_as_text_or_ids(save, row, prompt, reply):
    assert read_transcripts(save({"id": "call-1", "task_id": 7, "stratum": "s"} | row)) == [
        Transcript(task="7", stratum="s", prompt=prompt, reply=reply, where="rows.jsonl, line 1")
    ]


def test_a_request_log_becomes_messages_fit_for_a_chat_template(save):
    call = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": '{"path": "."}'}}
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    answer = {
        "role": "assistant",
        "content": None,
        "reasoning": "Look.",
        "refusal": None,
        "tool_calls": [call],
    }
    request = {"messages": [{"role": "user", "content": parts, "tool_calls": []}], "tools": [{"type": "f"}]}
    [log] = read_transcripts(save({"task": "t", "request": request, "response": {"choices": [{"message": answer}]}}))
    assert (log.last_only, log.tools, log.prompt, log.reply) == (True, ({"type": "f"},), None, None)
    assert log.messages == (
        HELLO,
        {
            "role": "assistant",
            "content": "",
            "reasoning": "Look.",
            "reasoning_content": "Look.",
            "tool_calls": [{"id": "c", "type": "function", "function": {"name": "ls", "arguments": {"path": "."}}}],
        },
    )


def test_every_turn_of_a_conversation_counts(save):
    messages = (HELLO, {"role": "assistant", "content": "Hi"}) * 2
    [chat] = read_transcripts(save({"task": "t", "messages": messages}))
    assert (chat.messages, chat.tools, chat.last_only) == (messages, None, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task": None, "text": "x"}, "`task` is empty"),
        ({"prompt": "x"}, "`reply` is missing"),
        ({"reply_ids": [1]}, "`prompt_ids` is missing"),
        ({"token_ids": [1, -100]}, "list of token ids"),
        ({"messages": [HELLO]}, "no assistant turn"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text parts"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "not a JSON object",
        ),
        ({"request": {"messages": [HELLO]}, "response": {"error": "busy"}}, "failed requests"),
    ],
)
def test_bad_transcripts(save, row, message):
    with pytest.raises(BadInput, match=f"line 1: .*{message}"):
        read_transcripts(save({"task": "t"} | row))


HEADER = "family,split,actor,other_actor,optional_verb,intransitive_verb,noun_phrase,main_completion,object_completion"
DEV = "hunt, Dev ,man,boy,hunted ,slept,the  deer,ran,it rained"
TEST = "read,test,girl,aunt,read,smiled,a book,fell,she ate"


def test_a_family_fills_the_template(save):
    family, held_out = read_families(save(HEADER, DEV, TEST))
    assert (family.name, family.split, family.main, family.object) == ("hunt", "dev", " ran", " it rained")
    assert family.prefixes == {
        "optional_no_comma": "While the man hunted the deer",
        "optional_comma": "While the man hunted, the deer",
        "intransitive_no_comma": "While the man slept the deer",
        "intransitive_comma": "While the man slept, the deer",
    }
    assert family.lexical == {name: text.replace("man", "boy") for name, text in family.prefixes.items()}
    renamed, _ = read_families(save(HEADER, DEV.replace("hunt,", "chase,"), TEST))
    assert renamed.content == family.content != held_out.content


def test_prefixes_may_be_spelled_out_in_any_script(save):
    shared = {"main_completion": "跑了", "object_completion": "下雨", "joiner": "none"}
    slotted = {"family": "a", "split": "dev", "actor": "他", "other_actor": "她"}
    slotted |= {condition: f"当{{actor}}{i}" for i, condition in enumerate(CONDITIONS)}
    spelled = {"family": "b", "split": "test"}
    for i, condition in enumerate(CONDITIONS):
        spelled |= {condition: f"我{i}", f"lexical_{condition}": f"你{i}"}
    a, b = read_families(save(shared | slotted, shared | spelled))
    assert (a.prefixes["optional_comma"], a.lexical["optional_comma"], a.main) == ("当他1", "当她1", "跑了")
    assert (b.prefixes["intransitive_comma"], b.lexical["intransitive_comma"]) == ("我3", "你3")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (TEST.replace("read,test", "hunt,test"), "line 3: `family` 'hunt' is already on line 2"),
        (TEST.replace("test", "dev"), "no family has the `split` test"),
        (TEST.replace("test", "tset"), "line 3: `split` is 'tset'. Did you mean 'test'"),
        (TEST.replace("aunt", "girl"), "`actor` and `other_actor` are both 'girl'"),
        (TEST.replace("she ate", "fell"), "`main_completion` and `object_completion` are both"),
        (TEST.replace("a book", ""), "`noun_phrase` is empty"),
        ("b,test,boy,aunt,hunted,smiled,the deer,fell,she ate", "also a prefix of the dev family on line 2"),
    ],
)
def test_bad_families(save, second, message):
    with pytest.raises(BadInput, match=message):
        read_families(save(HEADER, DEV, second))


def test_a_pair_has_the_content_of_the_choice_between_its_texts(save):
    named, unnamed = read_pairs(save("id;positive;negative", "01; Yes.;Well, yes.", ";He is;He are"))
    assert named == Pair(id="01", positive=" Yes.", negative="Well, yes.")
    assert unnamed.id == unnamed.content == Task(choices=("He are", "He is")).content
    with pytest.raises(BadInput, match=r"line 2: .*the same text"):
        read_pairs(save("positive,negative", "a,a"))
