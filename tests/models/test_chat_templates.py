"""Prompts are frozen, and a transcript keeps all that the model wrote, under real templates and invented ones."""

import datetime
import json
import lzma
from collections import defaultdict

import pytest
import transformers

import tiny
from editledger import BadInput
from editledger.formats.tasks import Task
from editledger.formats.toml import read_toml
from editledger.formats.transcripts import Transcript, read_transcripts
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import Reader
from editledger.models.tokens import Tokens
from editledger.schema.base import Base
from editledger.schema.protocol import Protocol
from lab import ROOT, SHARED, Lab, write_lines

public = pytest.mark.skipif(not SHARED.exists(), reason="needs the public files")
GEMMA, QWEN, QWEN_NEXT = "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
LLAMA = "meta-llama-Llama-3.2-3B-Instruct"
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|eot_id|>"]
STOPS = [".\n", ".\n\n"]  # single tokens in Qwen's and Llama 3's vocabularies
THINKING = {"enable_thinking": True}

ASK = {"role": "user", "content": "Is the gate shut?"}
SAY = {"role": "assistant", "content": "It is shut."}
THOUGHT = {"reasoning": "I saw a latch.", "reasoning_content": "I saw a latch."}
LOOK = {"type": "function", "function": {"name": "look", "arguments": {"at": "gate"}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [LOOK]}
BARE = "{% for m in messages %}<turn>{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"


def real(name):
    return (SHARED / "chat_templates" / f"{name}.jinja").read_text()


@pytest.fixture
def under(tmp_path):
    """Tokens for a template, over a small vocabulary in which the chat markers are single tokens."""

    def tokens(source, **settings):
        words = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tiny.tokenizer().backend_tokenizer, bos_token="<bos>", eos_token="<eos>"
        )
        words.add_tokens(MARKERS + STOPS)
        words.chat_template = source
        stops = words.convert_tokens_to_ids(["<eos>", "<|im_end|>", "<|eot_id|>"])
        folder = tiny.save(tmp_path / "m", "llama", 1, words=words, vocab_size=len(words), eos_token_id=stops)
        return Tokens(Checkpoint(folder), Base(model="m", **settings))

    return tokens


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Sixty tiny layers under Gemma 4's own vocabulary and template."""
    folder = tmp_path_factory.mktemp("gemma")
    packed = (SHARED / "chat_templates/gemma-4-tokenizer.json.xz").read_bytes()
    (folder / "words.json").write_bytes(lzma.decompress(packed))
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "words.json"), bos_token="<bos>", eos_token="<eos>", chat_template=real(GEMMA)
    )
    every_sixth = [("sliding_attention", "full_attention")[layer % 6 == 5] for layer in range(60)]
    shape = {"vocab_size": 262_144, "layer_types": every_sixth, "sliding_window": 16}
    base = tiny.save(folder / "base", "gemma4", 60, words=words, **shape)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106, 50]}))
    return base


@pytest.fixture(scope="module")
def gemma_thinking(gemma):
    return Tokens(Checkpoint(gemma), Base(model="gemma", template=THINKING))


def written(tokens, *messages, **more):
    """The prompt and the reply of a conversation's last turn."""
    call = tokens.calls(Transcript(messages=messages, **more))[-1]
    return tokens.decode(call.tokens[: call.start]), tokens.decode(call.tokens[call.start :])


def kinds(tokens, protocol, calls):
    """For each kind, the token at each of its positions and the token that follows."""
    found = defaultdict(list)
    for point in Reader(read_toml(ROOT / "materials" / protocol, Protocol), tokens).points(calls):
        found[point.kind].append((point.token, point.call.tokens[point.position + 1]))
    return found


def test_a_template_prints_the_entry_s_date_and_not_today_s(under):
    dated = "{{ strftime_now('%d %B %Y') }}" + BARE
    tokens = under(dated, date=datetime.date(1999, 3, 4))
    assert tokens.prints_date and not under(BARE).prints_date
    assert tokens.decode(tokens.prompts([Task(prompt="rain")])[0]) == "04 March 1999<turn>rain<eos><turn>"
    assert under(dated).chat([ASK]).startswith(f"{datetime.date.today():%d %B %Y}")


def test_an_option_that_the_template_never_reads_is_refused(under):
    template = "{{ house_style }}" + BARE
    assert under(template, template={"house_style": "terse"}).chat([ASK]).startswith("terse<turn>")
    with pytest.raises(BadInput, match=r"no option 'house_stile'.*Did you mean 'house_style'"):
        under(template, template={"house_stile": "terse"})
    with pytest.raises(BadInput, match="no option 'messages'"):
        under(template, template={"messages": []})


@pytest.mark.parametrize(
    ("messages", "lost"),
    [
        ([ASK, CALL], "tool calls"),
        ([ASK, CALL | {"content": "I will look."}], "tool calls"),
        ([ASK, CALL, {"role": "tool", "content": "shut"}, SAY], "tool calls"),
        ([ASK, SAY | THOUGHT], "reasoning"),
        ([ASK, SAY | {"reasoning": "It is shut."}], "reasoning"),
    ],
)
def test_a_template_that_drops_part_of_a_turn_is_refused_by_name(under, messages, lost):
    with pytest.raises(BadInput, match=f"log, line 3: The chat template of m drops {lost}"):
        written(under(BARE), *messages, last_only=True, where="log, line 3")


@public
def test_llama_3(under):
    tokens = under(real(LLAMA), date=datetime.date(2024, 12, 25))
    prompt, reply = written(tokens, ASK, SAY)
    stock = tokens.tokenizer.apply_chat_template(
        [ASK], add_generation_prompt=True, tokenize=False, date_string="25 Dec 2024"
    )
    assert prompt == stock
    assert "Today Date: 25 Dec 2024" in prompt and reply == "It is shut.<|eot_id|>"
    assert written(tokens, ASK, CALL)[1] == '{"name": "look", "parameters": {"at": "gate"}}<|eot_id|>'
    with pytest.raises(BadInput, match="drops the text beside a tool call"):
        written(tokens, ASK, CALL | {"content": "I will look."})
    with pytest.raises(BadInput, match="drops reasoning"):
        written(tokens, ASK, SAY | THOUGHT)


@public
def test_the_llama_3_protocol_finds_the_end_of_a_reply(under):
    tokens = under(real(LLAMA))
    calls = tokens.calls(Transcript(messages=(ASK, SAY | {"content": "Yes, it is. I saw."})))
    found = {
        kind: list(map(tokens.decode, pairs)) for kind, pairs in kinds(tokens, "llama3-protocol.toml", calls).items()
    }
    assert found["close"] == [".<|eot_id|>"] and len(found["cont"]) == len(found["comma"]) == 1


@public
@pytest.mark.parametrize("name", [QWEN, QWEN_NEXT])
def test_qwen_thinks_unless_the_entry_says_otherwise(under, name):
    tokens = under(real(name))
    prompt, reply = written(tokens, ASK, SAY | THOUGHT)
    assert prompt == tokens.chat([ASK])
    assert (prompt + reply).endswith("assistant\n<think>\nI saw a latch.\n</think>\n\nIt is shut.<|im_end|>")
    thought = dict.fromkeys(THOUGHT, "Shut?\nI saw it.\n\nSo yes!\n\nIt is shut now.")
    found = kinds(tokens, "qwen3-protocol.toml", tokens.calls(Transcript(messages=(ASK, SAY | thought))))
    following = {kind: [tokens.decode([token]) for _, token in found[kind]] for kind in ("cont", "close", "shut")}
    assert following == {"cont": [".\n\n"], "close": [".\n"], "shut": ["</think>"]}

    silent = under(real(name), template={"enable_thinking": False})
    prompt, reply = written(silent, ASK, SAY)
    assert prompt.endswith("<think>\n\n</think>\n\n") and reply == "It is shut.<|im_end|>"
    with pytest.raises(BadInput, match="enable_thinking = true"):
        written(silent, ASK, SAY | THOUGHT)


@public
def test_gemma_4_keeps_a_thought_that_leads_to_no_call(gemma_thinking):
    thought = "<|channel>thought\nI saw a latch.\n<channel|>"
    assert written(gemma_thinking, ASK, SAY | THOUGHT) == (gemma_thinking.chat([ASK]), f"{thought}It is shut.<turn|>")
    earlier = [ASK, CALL | THOUGHT, {"role": "tool", "content": "shut"}]
    assert written(gemma_thinking, *earlier, SAY | THOUGHT) == (
        gemma_thinking.chat(earlier),
        f"{thought}It is shut.<turn|>",
    )


@public
def test_a_logged_request_s_template_options_win(gemma_thinking, tmp_path):
    def logged(answer):
        request = {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}}
        row = {"request": request, "response": {"choices": [{"message": answer}]}}
        [call] = gemma_thinking.calls(*read_transcripts(write_lines(tmp_path / "log.jsonl", [row])))
        return gemma_thinking.decode(call.tokens[: call.start]), gemma_thinking.decode(call.tokens[call.start :])

    asked = "<bos><|turn>user\nIs the gate shut?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    assert logged(SAY) == (asked, "It is shut.<turn|>")
    with pytest.raises(BadInput, match="enable_thinking = true"):
        logged(CALL | THOUGHT)


@public
def test_every_public_transcript_gives_each_of_its_turns_under_gemma_4(gemma_thinking):
    for path in (SHARED / "transcripts").iterdir():
        for transcript in read_transcripts(path):
            turns = [message for message in transcript.messages if message["role"] == "assistant"]
            for turn, call in zip(turns, gemma_thinking.calls(transcript), strict=True):
                reply = gemma_thinking.decode(call.tokens[call.start :])
                assert turn["content"].strip() in reply
                assert reply.count("<|tool_call>call:") == len(turn.get("tool_calls", ()))


@public
def test_each_gemma_4_position_kind_stands_at_its_token(gemma_thinking):
    tokens = gemma_thinking
    calls = [call for row in read_transcripts(ROOT / "materials/agent-calls.jsonl") for call in tokens.calls(row)]
    found = kinds(tokens, "gemma4-protocol.toml", calls)
    expected = {"close": (107, 101), "turn": (107, 100), "ch_open": (100, 45518), "think": (101, 48)}
    for kind, pair in (expected | {"call_tok": (6639, 236787)}).items():
        assert found[kind] == [pair] * len(calls)
    assert {tokens.decode(pair) for pair in found["tool"]} == {":read", ":run", ":edit"}
    assert (236787, 8982) in found["tool"] and tokens.encode([" edit"]) == [[12287]]

    reader = Reader(read_toml(ROOT / "materials/gemma4-protocol.toml", Protocol), tokens)
    for point in reader.points(calls):
        so_far = tokens.decode(point.call.tokens[point.call.start : point.position + 1])
        if point.kind == "cont":
            assert so_far.endswith(".\n") and "<channel|>" not in so_far
        if point.kind == "arg":
            assert "{" in so_far.partition("<|tool_call>")[2] and "<tool_call|>" not in so_far
    assert len(found["arg"]) == 2 * len(calls) <= 2 * len(found["cont"])
    assert {reader.counts(c.tokens[: c.start], c.tokens[c.start :])["malformed"] for c in calls} == {0}


@public
def test_the_gemma_4_template_goes_from_fit_to_verdict_with_the_real_template_and_vocabulary(gemma, tmp_path):
    lab = Lab(tmp_path, gemma)
    lab.new("x", template="gemma4-31b", model=lab.model)
    tasks = (lab.root / "materials/questions-screen.jsonl").read_text().splitlines()[:2]
    lab.write("questions-screen.jsonl", [json.loads(task) | {"max_tokens": 3} for task in tasks])
    lab.freeze("x")
    [view] = lab.run("x")
    assert view.fit["diagnostics"]["guard_directions"] == 12
    observed = {cell["kind"] for cell in view.pretest["details"]["cells"] if cell["points"]}
    assert observed >= {"close", "cont", "turn", "ch_open", "think", "call_tok", "tool", "arg"}
    assert view.measures["screen.tasks"].value == 2
