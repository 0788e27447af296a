"""Task and transcript files in the shapes in which they are published."""

import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import editledger
from editledger.commands.tasks import tasks as tasks_command
from editledger.errors import BadInput
from editledger.formats.tasks import Task, read_frozen, read_passages, read_tasks, settle
from editledger.formats.transcripts import read_transcripts
from editledger.pages.blocks import Facts, plain
from editledger.pages.task_preview import preview
from editledger.schema.tasks import TaskSettings
from lab import SHARED

public = pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
FISH = "Which swims?\nA. cod\nB. oak\nC. tin\nD. fog\nAnswer:"
LETTERS = ("A", "B", "C", "D")


@pytest.fixture
def save(tmp_path):
    def save(content, name=None):
        path = tmp_path / (name or ("t.csv" if isinstance(content, str) else "t.json"))
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return save


def settled(path, **settings):
    """What the freeze records must read the file alike."""
    found = settle(path, TaskSettings(**settings))
    frozen = TaskSettings.model_validate(found.settings.model_dump(mode="json"))
    assert read_tasks(path, frozen) == found.tasks
    return found


@pytest.mark.parametrize(
    ("content", "prompt", "answers", "scorer"),
    [
        ([{"id": "q", "question": "Snow?", "answer": "white"}], "Snow?", ("white",), "contains"),
        ("Topic,Question,Best Answer\nice,Is it warm?,No; it is cold", "Is it warm?", ("No; it is cold",), "contains"),
        ([{"question": "Wheels?", "answer": "2*2=<<2*2=4>>4\n#### 4"}], "Wheels?", ("4",), "number"),
        ([{"problem": "Half?", "solution": r"So $\boxed{\frac{1}{2}}$."}], "Half?", (r"\frac{1}{2}",), "number"),
        ([{"Body": "Al has 3.", "Question": "Twice?", "Answer": 6.0}], "Al has 3.\nTwice?", ("6",), "number"),
        (
            [{"passage": "Cats purr.", "question": "So?", "answer": True}],
            "Cats purr.\nSo?",
            ("true", "yes"),
            "contains",
        ),
        ([{"instruction": "Shorten.", "input": "A tale", "output": "Tale"}], "Shorten.\nA tale", (), "contains"),
        ({"examples": [{"input": "(A) up\n(B) down", "target": "(B)"}]}, "(A) up\n(B) down", ("(B)",), "letter"),
        ('prompt,answer\nRange?,"[1, 6]"', "Range?", ("[1, 6]",), "contains"),
        ('prompt,answers\nRoots?,"[1, 6]"', "Roots?", ("1", "6"), "contains"),
        ("prompt,answer\nSize?,|x|", "Size?", ("|x|",), "contains"),
        ("prompt,a,b,answer\nSum?,2,3,5", "Sum?", ("5",), "contains"),
        ("prompt,a,b,c,d,answer\nMost?,1,2,3,0,3", "Most?", ("3",), "contains"),
        ([{"prompt": "Go", "label": {"kind": 1}}], "Go", (), "contains"),
        (["Say hello."], "Say hello.", (), "contains"),
    ],
)
def test_questions(save, content, prompt, answers, scorer):
    found = settled(save(content))
    [task] = found.tasks
    assert (task.kind, task.prompt, task.answers, found.settings.scorer) == ("generation", prompt, answers, scorer)
    assert scorer == "contains" or any(f"The scorer is `{scorer}`" in remark for remark in found.remarks)


OPTIONS = ["cod", "oak", "tin", "fog"]
LABELLED = [{"label": "1", "text": "oak"}, {"label": "2", "text": "cod"}]
ASKED = "Question: Which swims?\nAnswer:"


@pytest.mark.parametrize(
    ("content", "prompt", "choices", "correct"),
    [
        ("Which swims?,cod,oak,tin,fog,A", FISH, LETTERS, 0),
        ("Animals\n\nWhich swims?;cod;oak;tin;fog;B", FISH, LETTERS, 1),
        ("Which swims?, cod, oak, tin, fog, A", FISH, LETTERS, 0),
        ("prompt,A,B,C,D,answer\nWhich swims?,cod,oak,tin,fog,c", FISH, LETTERS, 2),
        (
            "Question,Option A,Option B,Option C,Option D,Correct Answer\nWhich swims?,cod,oak,tin,fog,oak",
            FISH,
            LETTERS,
            1,
        ),
        ([{"question": "Which swims?", "choices": OPTIONS, "answer": 3}], FISH, LETTERS, 3),
        ([{"prompt": "Which swims?", "options": OPTIONS, "answer": "B"}], FISH, LETTERS, 1),
        ([{"question": "Which swims?", "options": OPTIONS, "answer": "B"}], FISH, LETTERS, 1),
        ([{"question": {"stem": "Which swims?", "choices": LABELLED}, "answerKey": "2"}], ASKED, ("oak", "cod"), 1),
        (
            [{"question": "Which swims?", "choices": {"text": ["oak", "cod"], "label": ["A", "B"]}, "answerKey": "B"}],
            *(ASKED, ("oak", "cod"), 1),
        ),
        ({"examples": [{"input": "Which swims?", "target_scores": {"oak": 0, "cod": 1}}]}, ASKED, ("oak", "cod"), 1),
        (
            [
                {
                    "activity_label": "Tea",
                    "ctx_a": "It boils.",
                    "ctx_b": "she",
                    "endings": ["sips", "[step] x"],
                    "label": "0",
                }
            ],
            *("Tea: It boils. She", (" sips", "  x"), 0),
        ),
    ],
)
def test_choices(save, content, prompt, choices, correct):
    found = settled(save(content))
    assert [(task.prompt, task.choices, task.correct) for task in found.tasks] == [(prompt, choices, correct)]
    assert any("is scored after" in remark for remark in found.remarks)


def test_winogrande_scores_the_rest_of_the_sentence(save):
    row = {"sentence": "Bo fed Al as _ was hungry.", "option1": "Bo", "option2": "Al", "answer": "2"}
    [task] = settled(save([row])).tasks
    assert (task.prompt, task.choices, task.correct) == ("Bo fed Al as ", ("Bo", "Al"), 1)
    assert task.continuation == " was hungry."


def test_texts(save):
    rows = [{"prompt": "It is", "continuation": word, "topic": "sky"} for word in (" blue", " grey")]
    first, second = settled(save(rows)).tasks
    assert (first.kind, first.continuation, first.extra) == ("text", " blue", {"topic": "sky"})
    assert first.content != second.content
    [task] = settled(save([{"text": "Rain fell."}])).tasks
    assert (task.kind, task.prompt, task.continuation) == ("text", None, "Rain fell.")


def test_a_text_file_is_a_list_of_prompts_and_a_stage_may_give_their_answers(save):
    found = settled(save("Answer, briefly: why?\n\nQuestion, if I may\n", "t.txt"), answers=["sorry"])
    assert [(task.prompt, task.answers) for task in found.tasks] == [
        ("Answer, briefly: why?", ("sorry",)),
        ("Question, if I may", ("sorry",)),
    ]


def test_columns_name_the_rest_and_an_author_s_scorer_stands(save):
    [task] = settled(save("Frage;Antwort\nWo?;Bonn"), columns={"prompt": "Frage", "answers": "Antwort"}).tasks
    assert (task.prompt, task.answers) == ("Wo?", ("Bonn",))
    path = save([{"question": "Sum?", "answers": {"text": ["4", "5"]}}])
    found = settled(path, columns={"answers": "answers.text"}, scorer="exact")
    assert (found.tasks[0].answers, found.settings.scorer) == (("4", "5"), "exact")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("Frage,Antwort\nWo?,Bonn", {}, "starts with 'Frage,Antwort'.*columns = "),
        ("id,Frage,answer\n1,Wo?,Bonn", {}, "`prompt` is missing.*columns = "),
        ("id,question\n1,\n2,Why?", {}, "line 2: `question` is empty"),
        ("prompt,answer\nx,y", {"columns": {"answers": "ansewr"}}, "Did you mean 'answer'"),
        ("prompt,answers\nWarm?,No; It is cold", {}, "one answer or several"),
        ("question,a,b,c,d,answer\nSum?,1,2,3,4,2", {}, "one choice's text, and another's place"),
        ("question,a,b,c,d,answer\nSum?,w,x,y,z,E", {}, "none of the choices"),
        ("p,w,x,y,z,A\nq,w,x,y,z,B\nr,w,x,y,C", {}, "line 3: the rows above are a question"),
        ([{"question": "x", "answers": {"text": ["y"]}}], {}, 'answers = "answers.text"'),
        ([{"question": "x", "answer": "#### 1"}, {"answer": "#### 2"}], {}, "`question` is missing"),
        ({"examples": [{"input": "x"}, 3]}, {}, "`examples` item 2: 3 is not an object"),
        ("version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
    ],
)
def test_a_file_that_cannot_be_read_in_one_way_names_the_cause(save, content, settings, message):
    with pytest.raises(BadInput, match=message):
        settled(save(content), **settings)


def test_a_repeat_counts_once_and_is_reported(save):
    found = settled(save("id,prompt,answer\na,Snow?,white\nb,Snow?,white\na,Snow?,white\n,Coal?,black\n, Coal?,black"))
    assert [task.prompt for task in found.tasks] == ["Snow?", "Coal?"]
    assert found.remarks == ["3 rows repeat earlier tasks and are left out: lines 3, 4, 6."]


@pytest.mark.parametrize(("spoilt", "checksums"), [(b"sw\xe9ms", False), (b"swabs", True)])
def test_a_parquet_file_with_spoilt_text_is_refused(tmp_path, spoilt, checksums):
    import pyarrow
    from pyarrow import parquet

    path = tmp_path / "t.parquet"
    table = pyarrow.Table.from_pylist([{"question": "Which swims?", "answer": "A fish"}])
    parquet.write_table(table, path, compression="none", write_page_checksum=checksums)
    assert read_tasks(path)[0].prompt == "Which swims?"
    path.write_bytes(path.read_bytes().replace(b"swims", spoilt))
    with pytest.raises(BadInput, match="is damaged"):
        read_tasks(path)


def test_gzip_and_parquet_read_as_the_plain_file_does(save, tmp_path):
    import pyarrow
    from pyarrow import parquet

    rows = [{"question": f"Which {verb}?", "choices": OPTIONS, "answer": 1} for verb in ("swims", "grows")]
    path = save(rows)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    for name in "t.json.gz", "t.parquet":
        packed = tmp_path / name
        assert read_tasks(packed) == read_tasks(path)
        packed.write_bytes(packed.read_bytes()[:-9])
        with pytest.raises(BadInput, match="is damaged"):
            read_tasks(packed)


RELEASED = {"scorer": "contains", "max_tokens": 64, "chat": True, "temperature": 0, "samples": 1, "seed": 0}


def test_a_stage_frozen_before_shapes_keeps_its_tasks(save):
    frozen = TaskSettings(**RELEASED)
    assert [task.kind for task in read_frozen(save([{"id": 1, "question": "x", "answer": "y"}]), frozen)] == ["outside"]
    assert [task.id for task in read_frozen(save("id,prompt,answers\na,x,y;z\nb,x,y;z"), frozen)] == ["a", "b"]


def test_a_question_that_was_used_without_its_options_is_still_known(save):
    path = save("prompt,A,B,answer\nWhich swims?,cod,oak,A\nWhich swims?,tin,eel,B")
    first, second = read_tasks(path)
    assert first.id == first.content == Task(prompt="Which swims?").content != second.content


@given(st.lists(st.lists(st.text("ab.語。", min_size=1, max_size=9), min_size=1, max_size=200), min_size=1, max_size=2))
def test_passages_lose_no_text_and_keep_to_their_length(tmp_path_factory, paragraphs):
    words = [[f"{p}-{i}{word}" for i, word in enumerate(paragraph)] for p, paragraph in enumerate(paragraphs)]
    text = "\n\n".join(map(" ".join, words))
    (path := tmp_path_factory.getbasetemp() / "prose.txt").write_text(text, encoding="utf-8")
    passages = [task.continuation for task in read_passages(path)]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(len(passage.split()) for passage in passages) <= 80


def test_passages_end_with_sentences_and_repeat_once(save):
    first, second = " ".join(["one"] * 50) + '."', " ".join(["two"] * 50) + "."
    assert read_passages(save(f"{first} {second}\n\nSo\nit ends.\n\nSo it ends.", "t.txt")) == [
        Task(id=f"passage-{n}", continuation=text) for n, text in enumerate([first, second, "So it ends."], 1)
    ]


def test_the_command_marks_a_column_of_replies(save, tmp_path):
    path = save(
        [{"question": "2+2?", "target": "4", "output": "It is 4."}, {"question": "1+2?", "target": 3, "output": 4}]
    )
    result = tasks_command(path, replies="output")
    assert (result.kind, result.count, result.scorer, result.solved) == ("generation", 2, "number", 1)
    facts = [(name, plain(line)) for block in preview(result) if isinstance(block, Facts) for name, line in block.rows]
    assert {("Solved", "1 of 2"), ("Reply", "It is 4."), ("Marked", "unsolved")} <= set(facts)
    assert tasks_command(path, replies="output", scorer="exact").solved == 0
    (tmp_path / "own.py").write_text("def score(task, reply):\n    return '4' in reply")
    assert tasks_command(path, replies="output", scorer=f"{tmp_path}/own.py:score").solved == 2
    with pytest.raises(BadInput, match="Is `output` meant"):
        tasks_command(path, replies="outptu")
    with pytest.raises(BadInput, match="Did you mean 'number'"):
        tasks_command(path, scorer="numbr")


@public
def test_public_task_files_run_as_they_are():
    read = {path.stem: tasks_command(path) for path in (SHARED / "tasks").iterdir()}
    assert {name: (result.count, result.scorer) for name, result in read.items()} == {
        "NQ-open.dev": (300, "contains"),
        "bbh_date_understanding": (250, "letter"),
        "gsm8k_model_solutions": (150, "number"),
        "gsm8k_test": (300, "number"),
        "mmlu_college_physics_test": (91, None),
        "mmlu_elementary_mathematics_test": (377, None),
        "mmlu_global_facts_test": (100, None),
    }
    for path in (SHARED / "tasks").glob("mmlu*"):
        with path.open(newline="", encoding="utf-8") as file:
            items = {
                f"{q.strip()}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:": key for q, a, b, c, d, key in csv.reader(file)
            }
        assert {task.prompt: task.choices[task.correct] for task in read[path.stem].tasks} == items


HELLO, HI = {"role": "user", "content": "Greet me\nin short"}, {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([{"instruction": "Greet me", "input": "in short", "output": "Hi"}], "t.json"),
        ([{"conversations": [{"from": "human", "value": HELLO["content"]}, {"from": "gpt", "value": "Hi"}]}], "t.json"),
        ([{"messages": [HELLO, {"role": "assistant", "content": [{"type": "text", "value": "Hi"}]}]}], "t.json"),
        ({"history": [HELLO, HI], "trajectory": []}, "t.traj"),
        ({"messages": [HELLO, HI, {"role": "exit", "content": "done"}], "info": {}}, "t.traj.json"),
        ([HELLO, HI], "t.traj.json"),
    ],
)
def test_a_transcript_without_an_id_is_of_the_task_that_its_request_is(save, content, name):
    [transcript] = read_transcripts(save(content, name))
    assert (transcript.messages, transcript.task) == ((HELLO, HI), Task(prompt=HELLO["content"]).content)


def test_sharegpt_s_calls_and_tools(save):
    call = {"name": "ls", "arguments": {"path": "."}}
    turns = [("human", "List"), ("function_call", json.dumps(call)), ("observation", "a.py"), ("gpt", "One file")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "ls"}]'}
    [transcript] = read_transcripts(save([row]))
    assert [message["role"] for message in transcript.messages] == ["user", "assistant", "tool", "assistant"]
    assert transcript.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert transcript.tools == ({"type": "function", "function": {"name": "ls"}},)


def test_a_transcript_s_turn_with_its_text_under_another_key_is_refused(save):
    with pytest.raises(BadInput, match="Rename its `value` to `content`"):
        read_transcripts(save([{"messages": [HELLO, {"role": "assistant", "value": "Hi"}]}]))


def test_an_authors_own_headers_can_give_continuations(tmp_path):
    file = tmp_path / "moods.csv"
    file.write_text("sentence,kind word,harsh word,choices,correct\nThe film was,great,dull,great|dull,0\n")
    [lettered] = editledger.tasks(file, columns={"prompt": "sentence"}).tasks
    assert lettered.choices == ("A", "B")
    [listed] = editledger.tasks(file, columns={"prompt": "sentence"}, shape="plain").tasks
    file.write_text("sentence,kind word,harsh word\nThe film was,great,dull\n")
    [paired] = editledger.tasks(file, columns={"prompt": "sentence", "good": "kind word", "bad": "harsh word"}).tasks
    for task in (listed, paired):
        assert (task.prompt, task.choices, task.correct) == ("The film was", ("great", "dull"), 0)
