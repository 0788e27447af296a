"""Entries on bases of other architectures, from the freeze to a verdict."""

import pytest
import torch
from peft import PeftModel

import every_family
import tiny
from editledger import BadInput
from lab import SCREEN, Lab, questions
from recorded import events, outcomes
from references import chat, greedy

SMALL = SCREEN | {"controls": 1, "max_tokens": 3}


@pytest.mark.parametrize(
    ("family", "writers", "recipe"),
    [
        ("qwen3_moe", ["attn", "mlp"], "contrast"),
        ("qwen3_moe", ["experts"], "keyed-write"),
        ("qwen3_next", ["attn", "mlp", "experts"], "writer-subspace"),
    ],
)
def test_a_mixture_of_experts_runs_to_a_verdict_with_an_adapter_that_peft_loads(tmp_path, family, writers, recipe):
    folder = every_family.save(tmp_path / "base", family)
    lab = Lab(tmp_path / "lab", folder)
    lab.freeze(lab.edit("x", recipe, edit={"writers": writers, "size": 0.1}, stage=[SMALL]))
    remarks = " ".join(events(lab, "x", "freeze")[0]["data"].get("remarks", []))
    assert ("The experts of layers 1-3 are left out" in remarks) == ("experts" not in writers)
    [view] = lab.run("x")
    assert view.verdict and lab.verify().ok

    model = PeftModel.from_pretrained(tiny.plain(folder), lab.root / "edits/x")
    prompts = {task["id"]: chat(task["prompt"]) for task in questions("s", 12)}
    for row in outcomes(lab, "x"):
        if row["arm"] == "edit":
            assert row["reply"] == tiny.tokenizer().decode(
                [t for t in greedy(model, prompts[row["task"]], 3) if t != 1]
            )
    tokens = prompts["s0"]
    assert not torch.allclose(*(tiny.plain_log_probs(own, tokens) for own in (model, tiny.plain(folder))), atol=1e-3)


def test_a_base_that_cannot_run_is_refused_at_the_freeze(tmp_path):
    lab = Lab(tmp_path / "lab", every_family.save(tmp_path / "base", "gemma3n_text"))
    for name in lab.edit("x"), lab.assay("y"):
        with pytest.raises(BadInput, match="'gemma3n_text' are not supported"):
            lab.freeze(name)
