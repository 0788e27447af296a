"""The templates, and the Gemma 4 one from fit to verdict on a tiny random model."""

import json
import re

import numpy as np
import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import editledger
import tiny
from editledger.adapters.directions import read_directions
from editledger.adapters.lora import read_lora
from editledger.commands.authoring import TEMPLATES, templates
from editledger.experiments.registry import draft_kind
from editledger.formats.toml import read_toml
from editledger.models import exact
from editledger.models.locate import locate
from editledger.schema.base import Base
from lab import ROOT, Lab

GEMMA_IDS = {"<pad>": 0, "<eos>": 1, "<bos>": 2, "<unk>": 3, "<|tool_call>": 48, "<|channel>": 100, "<channel|>": 101}
GEMMA_IDS |= {"\n": 107, "call": 6639, "edit": 8982, " edit": 12287, "thought": 45518, ":": 236787}
GEMMA_TEMPLATE = (
    "<bos>{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "<tool_call|>{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
)


@pytest.mark.parametrize("template", templates())
def test_a_template_is_a_valid_entry_and_brings_its_materials(tmp_path, template):
    editledger.new("x", template=template, workspace=editledger.init(tmp_path))
    entry = read_toml(path := tmp_path / "ledger/x/entry.toml", draft_kind(path).entry_type)
    assert entry.material_paths and entry.prediction
    assert all((tmp_path / path).is_file() for path in entry.material_paths)


def test_packaged_materials_are_the_workspaces():
    files = [path for path in (TEMPLATES / "materials").rglob("*") if path.is_file()]
    assert len(files) > 8
    assert all(path.read_bytes() == (ROOT / path.relative_to(TEMPLATES)).read_bytes() for path in files)


def test_the_gemma_3_assay_runs_on_the_real_classes(base, tmp_path):
    lab = Lab(tmp_path, base("gemma3"))
    lab.new("x", template="npz-gemma3", model=lab.model)
    lab.freeze("x")
    [view] = lab.run("x")
    assert view.runs[0].environment["dtype"] == "bfloat16"
    assert view.measures["test.identity_error"].value <= 1e-4


def gemma_like_tokenizer():
    """Whole words, with the ids that the protocol file names in their real places."""
    pieces = r"<[|a-z_]+>| ?[A-Za-z]+|[\s\S]"
    text = (ROOT / "materials/agent-calls.jsonl").read_text() + "<tool_call|><|turn>user assistant write get submit"
    words = {*re.findall(pieces, text), *re.findall("[A-Za-z]+", text)} - set(GEMMA_IDS)
    core = Tokenizer(models.WordLevel(GEMMA_IDS | {word: 200 + i for i, word in enumerate(sorted(words))}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(pieces), "isolated"), decoders.Fuse()
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=GEMMA_TEMPLATE, **names)


def test_the_gemma_4_recipe_runs_from_fit_to_verdict_on_sixty_tiny_layers_in_nf4(tmp_path):
    every_sixth = [("sliding_attention", "full_attention")[layer % 6 == 5] for layer in range(60)]
    shape = {"vocab_size": 262_144, "layer_types": every_sixth, "sliding_window": 16}
    lab = Lab(tmp_path / "lab", tiny.save(tmp_path / "base", "gemma4", 60, words=gemma_like_tokenizer(), **shape))
    lab.new("x", template="gemma4-31b", model=lab.model)
    tasks = (lab.root / "materials/questions-screen.jsonl").read_text().splitlines()[:4]
    lab.write("questions-screen.jsonl", [json.loads(task) | {"max_tokens": 3} for task in tasks])
    lab.freeze("x")
    [view] = lab.run("x")

    edit = view.build["arms"]["edit"]
    assert (edit["changed"], edit["rank"], edit["size"]) == (100, 4, pytest.approx(0.0048, rel=1e-4))
    assert view.fit["diagnostics"]["guard_directions"] == 12
    envelope = [*np.linspace(0.25, 0.745, 10), *[1] * 36, *np.linspace(0.92, 0.74, 4)]
    np.testing.assert_allclose(np.array(edit["change"]) / edit["largest"], np.repeat(envelope, 2), rtol=1e-3)
    assert view.runs[0].arms == ["reference", "reference2", "edit"]
    assert (view.verdict, view.runs[0].environment["engine"]) == ("no-gain", "token tree")
    assert {cell["kind"] for cell in view.pretest["details"]["cells"] if cell["points"]} >= {
        "close",
        "cont",
        "call_tok",
        "arg",
    }
    assert view.measures["screen.edit.malformed"].value == 4

    path, checkpoint = (
        "model.language_model.layers.41.mlp.down_proj",
        locate(Base(model=lab.model, quantize="nf4"), lab.root),
    )
    avoided = read_directions(lab.root / "ledger/x/directions.safetensors")[path].avoided
    drawn = exact.draw_normal(710_000 + 100 * 41 + 1, 4, 64)[0]
    drawn -= avoided.T @ avoided @ drawn
    first = read_lora(lab.root / "controls/x/1", checkpoint)[path].b[:, 0].astype(float)
    assert drawn @ first / np.linalg.norm(drawn) / np.linalg.norm(first) > 0.9999
    assert lab.verify().ok
