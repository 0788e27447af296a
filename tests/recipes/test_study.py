"""What a recipe can reach through its Study, against plain transformers with hooks."""

import pytest
import torch
from peft import PeftModel

import tiny
from editledger import BadInput
from editledger.experiments.edit.fit import study_of
from editledger.experiments.experiment import Experiment
from editledger.experiments.runtime import Runtime
from lab import CONFIRM, SCREEN, questions
from references import ids

TEXTS = ["The rain fell on the garden.", "The train was late"]
UP = "model.layers.2.mlp.up_proj"


@pytest.fixture
def on_champion(lab, base):
    """A study on a champion, and the same model in stock PEFT."""
    lab.confirmed("first", edit={"size": 0.1})
    lab.promote("first")
    experiment = Experiment(Runtime(lab.root), lab.edit("x", "contrast", base={"generation": 1}))
    study, _ = study_of(experiment, experiment.entry.edit)
    model = PeftModel.from_pretrained(tiny.plain(base("llama")), lab.root / "edits/first").base_model.model
    return study, model


def hooked(model, path, text, hook):
    with model.get_submodule(path).register_forward_hook(lambda _, inputs, output: hook(inputs[0], output)):
        return model(input_ids=torch.tensor([[2, *ids(text)]])).logits[0].log_softmax(-1)


def seen(model, path, side):
    found = []
    for text in TEXTS:
        hooked(model, path, text, lambda x, y: found.append((x if side == "input" else y)[0]))
    return found


def test_it_reaches_any_matrix_the_residual_stream_and_second_moments(on_champion):
    study, model = on_champion
    assert study.tokenizer.encode("rain") == ids("rain")
    assert UP in study.matrices
    assert torch.equal(study.weight(UP), model.get_submodule(UP).weight)
    points = [point for text in study.positions(TEXTS) for point in text]
    inputs = torch.cat(seen(model, UP, "input"))
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(study.activations(points, [UP], "input")[UP], inputs, **close)
    torch.testing.assert_close(
        study.residual(points, [1])[1], torch.cat(seen(model, "model.layers.1", "output")), **close
    )
    torch.testing.assert_close(study.second_moments(TEXTS, [UP])[UP], inputs.T @ inputs / len(inputs), **close)
    with pytest.raises(BadInput, match=r"no module model.layers.2.mlp.up. Did you mean"):
        study.activations(points, ["model.layers.2.mlp.up"])


def test_gradients_follow_the_points_in_the_order_given(on_champion):
    study, model = on_champion
    first, second = study.positions(TEXTS)
    vectors = torch.randn(2, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    log_probs = study.with_added(study.block(1), added=[second[1], first[2]], read=[first[-1], second[-1]])(vectors)
    [ours] = torch.autograd.grad(log_probs[0, 7] + 3 * log_probs[1, 9], vectors)

    def plain(text, at, vector):
        def add(_, output):
            return output + torch.nn.functional.one_hot(torch.tensor(at), output.shape[1])[:, None] * vector

        return hooked(model, "model.layers.1", text, add)[-1]

    [theirs] = torch.autograd.grad(plain(TEXTS[0], 2, vectors[1])[7] + 3 * plain(TEXTS[1], 1, vectors[0])[9], vectors)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_every_text_that_a_recipe_runs_is_no_longer_fresh_for_it(lab):
    prompts = [task["prompt"] for task in questions("c", 4)]
    lab.edit("x", "custom", stage=[SCREEN, CONFIRM])
    (lab.root / "ledger/x/recipe.py").write_text(
        "from editledger.models.positions import Point\n"
        "from editledger.models.tokens import Call\n"
        "from editledger.recipes import *\n"
        "def fit(study):\n"
        f"    a, b, c, d = {prompts!r}\n"
        f"    study.second_moments([a], [{UP!r}])\n"
        "    study.residual(study.ends([b], chat=True), [0])\n"
        "    study.outputs([Point(Call('', study.tokenizer.encode(c), 1), 1)])\n"
        "    writes = study.outputs(study.positions([d])[0][:1])\n"
        "    return Fit({w.path: rescale(unit(writes[w.path])) for w in study.writers})\n"
    )
    lab.freeze("x")
    lab.outcomes("x", "screen", lambda arm, i: arm == "edit")
    assert {f"c{i}" for i in range(200)} - set(lab.dry_run("x")[0].tasks) == {"c0", "c1", "c2", "c3"}


@pytest.mark.parametrize(("path", "width"), [("lm_head", tiny.VOCABULARY), (UP, 128)])
def test_a_direction_is_built_on_any_matrix_of_the_blocks_and_refused_elsewhere(lab, path, width):
    lab.edit("x", "custom")
    body = f"return Fit({{{path!r}: rescale(unit(torch.ones({width})))}})"
    (lab.root / "ledger/x/recipe.py").write_text(
        f"import torch\nfrom editledger.recipes import *\ndef fit(study): {body}"
    )
    if path == UP:
        assert lab.freeze("x")[0].build["paths"] == [UP]
    else:
        with pytest.raises(BadInput, match="lm_head, which is no linear matrix of this base's blocks"):
            lab.fit("x")
