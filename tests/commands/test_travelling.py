"""A result leaves the ledger as a whole model, with a card, or as a table."""

import json

import pandas
import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig

import editledger
import tiny
from editledger import BadInput
from editledger.adapters import merged
from lab import SCREEN, Lab

TOKENS = [2, *range(20, 60)]


def stock(folder):
    return tiny.auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, attn_implementation="eager")


def distance(one, other):
    return float((tiny.plain_log_probs(one, TOKENS) - tiny.plain_log_probs(other, TOKENS)).abs().max())


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3", "gemma4_text"])
def test_a_merged_model_gives_the_adapters_log_probabilities(tmp_path, base, family, monkeypatch):
    monkeypatch.setattr(merged, "_BAND_BYTES", 5000)
    monkeypatch.setattr(merged, "_SHARD_BYTES", 200_000)
    lab = Lab(tmp_path / "lab", base(family))
    lab.freeze(lab.edit("x", "contrast"))
    lab.export("x", tmp_path / "adapter")
    done = lab.export("x", tmp_path / "whole", merged=True)
    whole = stock(tmp_path / "whole")
    assert distance(whole, PeftModel.from_pretrained(tiny.plain(base(family)), tmp_path / "adapter")) < 1e-4
    assert distance(whole, tiny.plain(base(family))) > 1e-3 and done.merged.survives > 0.9999


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_four_bit_base_is_merged_as_it_was_measured(tmp_path, base, family):
    lab = Lab(tmp_path / "lab", base(family))
    lab.write("texts.jsonl", [{"id": "t", "continuation": "The train was late"}])
    stage = {"name": "screen", "tasks": "materials/texts.jsonl", "references": 1, "controls": 0}
    lab.freeze(lab.edit("x", "contrast", base={"quantize": "nf4"}, stage=[stage]))
    lab.run("x")
    lab.export("x", tmp_path / "whole", merged=True)
    tokens = [2, *tiny.tokenizer().encode("The train was late")]
    found = tiny.plain_log_probs(stock(tmp_path / "whole"), tokens)[range(len(tokens) - 1), tokens[1:]].sum()
    [measured] = [row["logp"] for row in editledger.outcomes("x", workspace=lab.root) if row["arm"] == "edit"]
    assert float(found) == pytest.approx(measured, abs=1e-4)


@pytest.mark.parametrize(("size", "dtype"), [(0.0005, "float32"), (0.2, "bfloat16")])
def test_an_edit_that_rounding_would_lose_is_written_wider(tmp_path, base, size, dtype):
    folder = base("llama", dtype=torch.bfloat16)
    lab = Lab(tmp_path / "lab", folder)
    lab.freeze(lab.edit("x", "contrast", base={"dtype": "bfloat16"}, edit={"size": size}))
    lab.export("x", tmp_path / "adapter")
    done = lab.export("x", tmp_path / "whole", merged=True).merged
    whole, before = stock(tmp_path / "whole"), tiny.plain(folder).state_dict()
    assert done.dtype == dtype == str(whole.dtype).removeprefix("torch.") and done.survives > 0.99

    exact = PeftModel.from_pretrained(tiny.plain(folder), tmp_path / "adapter").merge_and_unload().state_dict()
    update = sum(float((exact[name] - before[name]).square().sum()) for name in before)
    error = sum(float((exact[name].bfloat16() - exact[name]).square().sum()) for name in before)
    assert done.survives_in_bfloat16 == pytest.approx(max(0, 1 - error / update), abs=1e-3)


def test_an_update_to_a_tied_head_leaves_the_embeddings_as_they_were(tmp_path, base):
    lab = Lab(tmp_path / "lab", base("gpt2"))
    (lab.root / "materials/lora").mkdir()
    vocabulary = tiny.plain(base("gpt2")).lm_head.weight.shape[0]
    factors = {"lora_A": torch.ones(1, 64) / 8, "lora_B": torch.arange(vocabulary)[:, None].cos() / 8}
    save_file(
        {f"base_model.model.lm_head.{k}.weight": v for k, v in factors.items()},
        lab.root / "materials/lora/adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["lm_head"]}
    (lab.root / "materials/lora/adapter_config.json").write_text(json.dumps(config))
    lab.freeze(lab.edit("x", "adapter", edit={"adapter": "materials/lora", "size": None}))
    lab.export("x", tmp_path / "whole", merged=True)
    assert (
        distance(
            stock(tmp_path / "whole"), PeftModel.from_pretrained(tiny.plain(base("gpt2")), lab.root / "materials/lora")
        )
        < 1e-4
    )


def test_every_export_has_a_card_that_the_hub_can_read(lab, tmp_path):
    view = lab.confirmed("x", title="A <b>bold</b> edit")
    for out, options in (("peft", {}), ("whole", {"merged": True}), ("x.gguf", {"format": "gguf"})):
        done = lab.export("x", tmp_path / out, **options)
        card = ModelCard.load(done.card)
        assert "editledger" in card.data.tags and card.data.base_model is None  # it is a local folder
        assert all(said in card.text for said in ("confirmed", "95% interval", "perplexity", "editledger build x"))
        assert view.freeze["base"]["sha256"] in card.text and "<b>" not in card.text and lab.model not in card.text
    assert lab.export("x", tmp_path / "again").sha256 == view.build["arms"]["edit"]["sha256"]
    assert "It is not the edit" in ModelCard.load(lab.export("x", tmp_path / "control", arm="control1").card).text
    with pytest.raises(BadInput, match="exists already"):
        lab.export("x", tmp_path / "whole", merged=True)


def test_the_table_of_outcomes_gives_the_runs_own_measures_through_data_frames(lab):
    lab.freeze(lab.edit("x", edit={"size": 0.1}, stage=[SCREEN | {"temperature": 1.0, "samples": 2}]))
    [view] = lab.run("x")
    frame = pandas.DataFrame(editledger.outcomes("x", workspace=lab.root))
    assert len(frame) == 12 * 6 * 2 and not frame.duplicated(["task", "arm", "sample"]).any()
    arms = dict(list(frame.groupby("arm")))
    assert arms["edit"]["tokens"].mean() == pytest.approx(view.measures["screen.edit.tokens"].value)

    for convert in (lambda own: own, lambda own: own.to_dict("records")):
        references = [convert(arms["reference"]), convert(arms["reference2"])]
        compared = editledger.compare(references=references, edit=convert(arms["edit"]))
        assert compared.measures["gain"] == view.measures["screen.gain"]
    assert len(editledger.outcomes("x", guardrail="text", workspace=lab.root)) == 80
    with pytest.raises(BadInput, match=r"^edit\.json.*solved"):
        editledger.compare(references=[arms["reference"]], edit=arms["edit"].drop(columns="solved"))
