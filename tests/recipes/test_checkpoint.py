"""A whole model is judged as it is, beside shuffles of its difference from the base."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import tiny
from editledger import BadInput, CheckFailed
from editledger.record.events import Placebos
from editledger.record.log import Record
from editledger.record.runs import rows_of, starts
from editledger.record.workspace import Workspace
from lab import CONFIRM, SCREEN, WORDS, Lab
from references import chat, greedy, ids

TEXTS = [{"id": word, "continuation": f"The {word} lay by the road, and the river rose."} for word in WORDS[:4]]
ON_TEXT = {"name": "screen", "tasks": "materials/texts.jsonl", "controls": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def tune(folder, out, spread=0.02, seed=0, only=""):
    """Every weight moves: embeddings, norms and biases too."""
    model = tiny.plain(Path(folder))
    torch.manual_seed(seed)
    for name, values in model.named_parameters():
        if only in name:
            values.add_(spread * torch.randn_like(values))
    model.save_pretrained(out)
    tiny.tokenizer().save_pretrained(out)
    return out


def draft(lab, checkpoint, name="x", stage=(ON_TEXT,), **keys):
    lab.write("texts.jsonl", TEXTS)
    return lab.edit(name, "checkpoint", edit={"checkpoint": str(checkpoint), "size": None} | keys, stage=stage)


def measured(lab, arm, column="logp"):
    record = Record(Workspace(lab.root), "x")
    rows = [row for row in rows_of(record, starts(record, "screen")[0]) if row["arm"] == arm]
    return [row.get(column) or row["behaviours"].get(column, "") for row in rows]


def alone(model):
    sums = []
    for text in TEXTS:
        tokens = [2, *ids(text["continuation"])]
        sums.append(float(tiny.plain_log_probs(model, tokens)[range(len(tokens) - 1), tokens[1:]].sum()))
    return sums


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("llama", {}), ("gemma3", {}), ("gemma4_text", {}), ("qwen3_moe", EXPERTS)]
)
def test_each_arm_equals_its_model_loaded_alone(base, tmp_path, family, options):
    lab = Lab(tmp_path / "lab", base(family, **options))
    tuned = tune(lab.model, tmp_path / "tuned")
    lab.freeze(draft(lab, tuned))
    lab.run("x")
    lab.export("x", tmp_path / "control", arm="control1")
    models = {"reference": Path(lab.model), "edit": tuned, "control1": tmp_path / "control"}
    expected = {arm: alone(tiny.plain(folder)) for arm, folder in models.items()}
    for arm, sums in expected.items():
        np.testing.assert_allclose(measured(lab, arm), sums, atol=1e-4, rtol=0)
    assert np.abs(np.subtract(expected["edit"], expected["reference"])).max() > 0.05
    assert np.abs(np.subtract(expected["edit"], expected["control1"])).max() > 0.05

    before, after, control = (tiny.plain(folder).state_dict() for folder in models.values())
    for name, weights in before.items():
        real, shuffled = after[name] - weights, control[name] - weights
        assert float(shuffled.norm()) == pytest.approx(float(real.norm()), rel=1e-3, abs=1e-6), name
        if real.ndim == 2 and real.any():
            assert abs(torch.cosine_similarity(real.flatten(), shuffled.flatten(), 0)) < 0.8, name
    assert sum(file.stat().st_size for file in (lab.root / "controls/x").rglob("*.*")) < 4000
    assert str(tmp_path) not in "".join(file.read_text() for file in (lab.root / "ledger/x/record").iterdir())


def test_a_gain_scales_the_task_vector_and_replies_are_the_merged_models(lab, tmp_path):
    tuned = tune(lab.model, tmp_path / "tuned", 0.05)
    lab.freeze(draft(lab, tuned, stage=[SCREEN | {"controls": 0, "shard_size": 6}], gain=-0.5))
    lab.run("x")
    model, other = tiny.plain(Path(lab.model)), tiny.plain(tuned)
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.lerp_(theirs, -0.5)
    prompts = [json.loads(line)["prompt"] for line in (lab.root / "materials/screen.jsonl").read_text().splitlines()]
    replies = [[token for token in greedy(model, chat(prompt), 6) if token != 1] for prompt in prompts]
    assert measured(lab, "edit", "reply") == [tiny.tokenizer().decode(reply) for reply in replies]
    assert measured(lab, "edit", "reply") != measured(lab, "reference", "reply")


def test_a_size_is_that_of_the_blocks_matrices(lab, tmp_path):
    lab.freeze(draft(lab, tune(lab.model, tmp_path / "tuned"), size="3%"))
    lab.export("x", tmp_path / "out")
    before, after = (load_file(Path(folder) / "model.safetensors") for folder in (lab.model, tmp_path / "out"))
    linear = [name for name in before if name.endswith("proj.weight")]
    moved = sum((after[name] - before[name]).square().sum() for name in linear)
    assert float(moved / sum(before[name].square().sum() for name in linear)) ** 0.5 == pytest.approx(0.03, rel=1e-3)


def test_a_base_as_older_programs_saved_it_pairs_with_a_new_checkpoint(base, tmp_path):
    """GPT-2's own file has no wrapper in its names, and holds each block's causal mask."""
    old = shutil.copytree(base("gpt2"), tmp_path / "old")
    tensors = {name.removeprefix("transformer."): own for name, own in load_file(old / "model.safetensors").items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}, old / "model.safetensors", {"format": "pt"})
    lab = Lab(tmp_path / "lab", old)
    tuned = tune(base("gpt2"), tmp_path / "tuned", only="ln_")
    lab.freeze(draft(lab, tuned))
    [view] = lab.run("x")
    np.testing.assert_allclose(measured(lab, "edit"), alone(tiny.plain(tuned)), atol=1e-4, rtol=0)
    edit = view.build["arms"]["edit"]
    assert edit["changed"] == 0 and [kind for kind, share in edit["others"].items() if share] == ["norms"]
    lab.site()
    assert "It also changes the norms by" in (lab.root / "site/entries/x/index.html").read_text()
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (lab.root / "site").rglob("*.*"))


def test_a_dora_is_refused_with_the_way_in_and_comes_in_once_merged(lab, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["v_proj"], use_dora=True, init_lora_weights=False)
    dora = get_peft_model(tiny.plain(Path(lab.model)), settings)
    dora.save_pretrained(lab.root / "materials/dora")
    with pytest.raises(BadInput, match=r'DoRA.*Merge it.*recipe = "checkpoint"'):
        lab.freeze(lab.edit("y", "adapter", edit={"adapter": "materials/dora"}))
    expected = alone(dora.eval())
    dora.merge_and_unload().save_pretrained(lab.root / "materials/merged")  # with no tokenizer
    lab.freeze(draft(lab, "materials/merged"))
    lab.run("x")
    np.testing.assert_allclose(measured(lab, "edit"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3", {}, "it is a qwen3 model, and the base a llama"),
        ("llama", {"layers": 3}, "it has 3 layers, and the base 4"),
        ("llama", {"intermediate_size": 96}, r"down_proj.weight is \[64, 96\], and the base's \[64, 128\]"),
        ("llama", {"vocab_size": 408}, r"is \[408, 64\], and the base's \[400, 64\]"),
        ("llama", {"attention_bias": True}, "it has the further model.layers.0.self_attn.k_proj.bias"),
        ("llama", {"tie_word_embeddings": True}, "it lacks lm_head.weight"),
    ],
)
def test_another_shape_is_refused_by_name(lab, base, family, options, cause):
    with pytest.raises(BadInput, match=f"not of the base's shape: .*{cause}"):
        lab.freeze(draft(lab, base(family, **options)))


def test_another_tokenizer_is_refused_and_another_template_is_said(lab, tmp_path):
    tuned = tune(lab.model, tmp_path / "tuned")
    (tuned / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert any("its own chat template" in remark for remark in lab.freeze(draft(lab, tuned))[0].freeze["remarks"])
    words = json.loads((tuned / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tuned / "tokenizer.json").write_text(json.dumps(words))
    with pytest.raises(BadInput, match="another tokenizer than the base: it lacks or numbers otherwise 'a'"):
        lab.freeze(draft(lab, tuned, "y"))


def test_a_few_tuned_tokens_with_a_new_pad_token_run_and_other_settings_are_said(lab, tmp_path):
    tuned = shutil.copytree(lab.model, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.embed_tokens.weight"][3:5] += 1
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    words = transformers.AutoTokenizer.from_pretrained(tuned)
    words.add_special_tokens({"pad_token": "[PAD]"})
    words.save_pretrained(tuned)
    [frozen] = lab.freeze(draft(lab, tuned))
    assert frozen.freeze["remarks"][0].startswith("tuned has its own special tokens")
    assert lab.run("x")[0].verdict == "no-gain"

    config = json.loads((tuned / "config.json").read_text()) | {"rms_norm_eps": 0.05, "use_cache": False}
    (tuned / "config.json").write_text(json.dumps(config))
    [frozen] = lab.freeze(draft(lab, tuned, "y"))
    assert any("differs from the base's in rms_norm_eps." in remark for remark in frozen.freeze["remarks"])


def test_the_freeze_says_how_much_of_a_scaled_edit_bfloat16_keeps(base, tmp_path):
    lab = Lab(tmp_path / "lab", base("llama", dtype=torch.bfloat16))
    edit = {"checkpoint": str(tune(lab.model, tmp_path / "tuned", 0.002)), "gain": 0.3, "size": None}
    [frozen] = lab.freeze(lab.edit("x", "checkpoint", edit=edit, base={"dtype": "bfloat16"}))
    card = Path(lab.export("x", tmp_path / "out").card).read_text()
    assert frozen.build["checkpoint"]["sha256"] in card
    before, after, kept = (
        torch.nn.utils.parameters_to_vector(tiny.plain(Path(folder)).parameters())
        for folder in (lab.model, tmp_path / "tuned", tmp_path / "out")
    )
    share = 1 - (kept - before.lerp(after, 0.3)).square().sum() / (0.3 * (after - before)).square().sum()
    assert any(remark.startswith(f"Only {share:.0%} of the edit survives") for remark in frozen.freeze["remarks"])


def test_a_checkpoint_that_changed_since_the_freeze_never_runs(lab, tmp_path):
    lab.freeze(draft(lab, tune(lab.model, tmp_path / "tuned")))
    tune(lab.model, tmp_path / "tuned", seed=1)
    for command in (lab.run, lab.build):
        with pytest.raises(CheckFailed, match=r"The checkpoint tuned .* Restore it"):
            command("x")
    tune(lab.model, tmp_path / "tuned")
    assert lab.run("x")[0].verdict and lab.verify().ok


def test_it_faces_placebos_of_its_dose_and_is_a_base_and_no_champion(lab, tmp_path):
    tuned = tune(lab.model, tmp_path / "tuned")
    [frozen] = lab.freeze(draft(lab, tuned, stage=[SCREEN, CONFIRM | {"limit": 100}]))
    assert any("whole model" in remark for remark in frozen.freeze["remarks"])
    lab.outcomes("x", "screen", lambda arm, i: arm == "edit")
    view = lab.outcomes("x", "confirm", lambda arm, i: arm == "edit")
    assert (view.verdict, view.next) == ("confirmed", None)
    with pytest.raises(BadInput, match="name it as an entry's base"):
        lab.promote("x")
    doses = Record(Workspace(lab.root), "x").last(Placebos).doses
    assert all(1 / 1.5 < doses[f"placebo{k}"] / doses["edit"] < 1.5 for k in range(1, 20))
    shutil.rmtree(lab.root / "controls/x")
    assert len(lab.build("x")[0].arms) == 27 and lab.verify().ok

    [again] = lab.freeze(draft(lab, tuned, "y", gain=0.9))
    [twin] = again.freeze["near_duplicates"]
    assert (twin["entry"], twin["cosine"]) == ("x", pytest.approx(1, abs=1e-4))


def test_a_merged_adapter_is_known_for_the_same_edit(base, tmp_path):
    lab = Lab(tmp_path / "lab", base("gpt2"))
    lab.freeze(lab.edit("lora", "contrast"))
    lab.export("lora", tmp_path / "merged", merged=True)
    [twin] = lab.freeze(draft(lab, tmp_path / "merged"))[0].freeze["near_duplicates"]
    assert (twin["entry"], twin["cosine"]) == ("lora", pytest.approx(1, abs=1e-3))


def test_it_can_be_pretested_and_searched_but_not_served(lab, tmp_path):
    tuned = tune(lab.model, tmp_path / "tuned")
    (lab.root / "materials/prose.txt").write_text("The rain fell on the garden all morning.")
    search = {"tasks": "materials/pool.jsonl", "vary": {"gain": [0.5, 1.0]}}
    edit = {"checkpoint": str(tuned), "size": None}
    lab.edit("x", "checkpoint", edit=edit, pretest={"text": "materials/prose.txt", "controls": 1}, search=search)
    assert lab.pretest("x").measures["pretest.worst_kl"].value > 0
    doses = {trial["settings"]["gain"]: trial["dose"] for trial in lab.search("x", trials=2).trials}
    assert 2.5 < doses[1.0] / doses[0.5] < 5
    with pytest.raises(BadInput, match="a checkpoint is a whole model"):
        lab.freeze(draft(lab, tuned, "y", stage=[SCREEN | {"server": {"kind": "vllm"}}]))
