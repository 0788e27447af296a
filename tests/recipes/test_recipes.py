"""Recipes against their construction written out in numpy, on activations from forward hooks."""

import hashlib
import json

import numpy as np
import pytest

import tiny
from editledger import BadInput, CheckFailed
from editledger.adapters.directions import read_directions
from editledger.formats.transcripts import Transcript
from editledger.models.checkpoint import Checkpoint
from editledger.models.positions import Reader
from editledger.models.tokens import Call, Tokens
from editledger.schema.protocol import Protocol
from lab import FITTED, questions
from references import ids

PATH = "model.layers.2.mlp.down_proj"


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def hooked(model, tokens, path=PATH):
    seen = []
    with model.get_submodule(path).register_forward_hook(lambda _, x, y: seen.extend([x[0][0], y[0]])):
        tiny.plain_log_probs(model, tokens)
    return [values.double().numpy() for values in seen]


def calls_of(lab, folder, split):
    """For each call: its task, the writer's inputs and outputs, and the positions of each kind."""
    model = tiny.plain(folder)
    for row in map(json.loads, (lab.root / FITTED["transcripts"]).open()):
        if (int(hashlib.sha256(row["task"].encode()).hexdigest()[:8], 16) % 4 == 0) == (split == "check"):
            prompt = [2, *ids(row["prompt"])]
            tokens = prompt + ids(row["reply"])
            stops = [i for i, token in enumerate(tokens) if [token] == ids(".")]
            kinds = {"close": stops[-1], "cont": stops[0], "turn": len(prompt) - 1, "comma": tokens.index(ids(",")[0])}
            yield row["task"], *hooked(model, tokens), kinds


def by_task(calls, value):
    tasks = dict.fromkeys(task for task, *_ in calls)
    return np.array([np.mean([value(y, at) for own, _, y, at in calls if own == task], axis=0) for task in tasks])


def directions(lab, name):
    return read_directions(lab.root / "ledger" / name / "directions.safetensors")


def test_the_writer_subspace_follows_its_construction(lab, base):
    table = {"layers": 2, "writers": ["mlp"], "rank": 3, "floor": 0.75, "envelope": [[0, 0.2], [4, 1.0]]}
    fitted = lab.fit(lab.edit("x", edit=table))
    calls, held = (list(calls_of(lab, base("llama"), split)) for split in ("fit", "check"))

    def contrast(calls, sign=-1):
        return by_task(calls, lambda y, at: unit(y[at["close"]]) + sign * unit(y[at["cont"]]))

    turns, commas = (unit(np.array([y[at[kind]] for _, _, y, at in calls])) for kind in ("turn", "comma"))
    guard = np.linalg.qr(np.vstack([contrast(calls, 1).mean(0), np.linalg.svd(turns)[2][:2], commas.mean(0)]).T).Q.T
    _, values, right = np.linalg.svd(contrast(calls) @ (np.eye(64) - guard.T @ guard))
    basis, weights = right[:3], np.clip(values[:3] ** 2 / values[0] ** 2, 0.75, 1)

    [ours] = directions(lab, "x").values()
    np.testing.assert_allclose(np.abs(ours.basis @ basis.T), np.eye(3), atol=1e-3)
    np.testing.assert_allclose(ours.weights, weights, atol=1e-4)
    np.testing.assert_allclose(ours.guard.T @ ours.guard, guard.T @ guard, atol=1e-4)
    assert weights[-1] == 0.75
    assert ours.share == pytest.approx(0.6)
    preserved = unit(np.array([y[at[kind]] for _, _, y, at in held for kind in ("turn", "comma")]))
    for name, subspace in (("leak", basis), ("leak_unguarded", np.linalg.svd(contrast(calls))[2][:3])):
        assert fitted.diagnostics[f"mlp.{name}"] == pytest.approx(
            np.sqrt(((preserved @ subspace.T) ** 2).sum(1).mean()), abs=1e-4
        )
    scores = contrast(held) @ basis.T @ (weights * (basis @ contrast(calls).mean(0)))
    assert fitted.diagnostics["mlp.sign_auc"] == pytest.approx((scores > 0).mean())


@pytest.mark.parametrize("batch", [40, 100_000])
def test_the_keyed_write_is_a_ridge_key_times_the_mean_contrast(lab, base, monkeypatch, batch):
    monkeypatch.setattr("editledger.fitting.study._BATCH_POINTS", batch)
    fitted = lab.fit(lab.edit("x", "keyed-write", edit={"layers": 2, "writers": ["mlp"], "ridge": 0.5}))
    calls = list(calls_of(lab, base("llama"), "fit"))
    rows = [
        (x[i], i in (at["close"], at["cont"]))
        for _, x, _, at in calls
        for i in [at["close"], at["cont"], *range(len(x) - 1)]
    ]
    x, y = (np.array(column) for column in zip(*rows, strict=True))
    key = np.linalg.solve(x.T @ x + 0.5 * np.median((x**2).sum(1)) * np.eye(128), x.T @ y)
    expected = np.outer(by_task(calls, lambda y, at: y[at["close"]] - y[at["cont"]]).mean(0), key)
    ours = directions(lab, "x")[PATH]
    assert np.linalg.norm(ours.basis.T * ours.weights @ ours.keys - expected) < 1e-3 * np.linalg.norm(expected)
    held = list(calls_of(lab, base("llama"), "check"))
    on_target = [x[at[kind]] @ key for _, x, _, at in held for kind in ("close", "cont")]
    assert fitted.diagnostics["mlp.key_on_target"] == pytest.approx(np.mean(on_target), abs=1e-4)


def test_a_contrast_takes_an_assays_development_pairs_and_its_block(lab, base):
    lab.freeze(lab.assay("a"))
    lab.edit("x", "contrast", edit={"pairs": None, "assay": "a", "layers": None, "rank": 1})
    with pytest.raises(BadInput, match="not a finished assay"):
        lab.fit("x")
    block = int(lab.run("a")[0].measures["selected_block"].value)
    [view] = lab.freeze("x")
    path, model, differences = f"model.layers.{block}.mlp.down_proj", tiny.plain(base("llama")), []
    for line in (lab.root / "materials/families.csv").read_text().splitlines():
        if (cells := line.split(","))[1] == "dev":
            comma, none = (
                hooked(model, [2, *ids(f"While the {cells[2]} {cells[4]}{mark} {cells[6]}")], path)[1][-1]
                for mark in (",", "")
            )
            differences.append(comma - none)
    assert set(directions(lab, "x")) == {path, f"model.layers.{block}.self_attn.o_proj"}
    np.testing.assert_allclose(directions(lab, "x")[path].basis[0], unit(np.mean(differences, axis=0)), atol=1e-4)
    assert view.freeze["parents"] == ["a"]


def test_the_check_split_never_moves_the_directions(lab):
    first = lab.fit(lab.edit("x"))
    rows = [json.loads(line) for line in (lab.root / FITTED["transcripts"]).open()]
    check = [row for row in rows if int(hashlib.sha256(row["task"].encode()).hexdigest()[:8], 16) % 4 == 0]
    before = directions(lab, "x")
    lab.write("transcripts.jsonl", [row | {"prompt": "Other?"} if row in check else row for row in rows])
    assert lab.fit("x").diagnostics != first.diagnostics
    for path, direction in directions(lab, "x").items():
        np.testing.assert_allclose(np.abs(direction.basis), np.abs(before[path].basis), atol=1e-4)


def test_the_base_writes_transcripts_from_tasks_once(lab):
    lab.write("fit.jsonl", questions("f", 16))
    source = {"transcripts": None, "tasks": "materials/fit.jsonl", "max_tokens": 5}
    lab.edit("x", "custom", edit=source | {"protocol": None, "options": {"kind": "reply", "against": "reply"}})
    (lab.root / "ledger/x/recipe.py").write_text(
        "from editledger.recipes import *\n"
        "def fit(study):\n"
        "    outputs = study.outputs(study.points('reply'))\n"
        "    return Fit({w.path: rescale(unit(outputs[w.path].mean(0))) for w in study.writers})\n"
    )
    lab.pretest("x")
    [file] = (lab.root / "ledger/x/observations").glob("transcripts-*")
    row = json.loads(file.read_text().splitlines()[0])
    assert tiny.tokenizer().decode(row["prompt_ids"]).endswith("f0?<eos><turn>assistant\n")
    assert 1 <= len(row["reply_ids"]) <= 5


def test_an_authors_function_runs_in_the_fit_alone_and_is_frozen(lab):
    recipe, mark = lab.root / "ledger" / lab.edit("x", "custom") / "recipe.py", lab.root / "ran"
    recipe.write_text(recipe.read_text() + f"\nopen({str(mark)!r}, 'w').close()\n")
    with pytest.raises(BadInput, match="never runs an entry's code"):
        lab.build("x")
    assert not mark.exists()
    lab.freeze("x")
    mark.unlink()
    lab.build(), lab.verify(), lab.show("x"), lab.list_entries(), lab.run("x")
    assert not mark.exists()
    recipe.write_text(recipe.read_text() + "#")
    with pytest.raises(CheckFailed, match=r"ledger/x/recipe.py has changed"):
        lab.run("x", replicate=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "recipe.py, line 4: ZeroDivisionError"),
        ("return {}", "A recipe returns Fit"),
        ("return Fit({study.writers[0].path: rescale(torch.ones(64))})", "orthonormal rows"),
        (
            "return Fit({study.writers[0].path: write(torch.ones(64), torch.ones(3))})",
            r"keys for .* has shape \(1, 3\)",
        ),
    ],
)
def test_a_faulty_function_is_explained(lab, body, message):
    recipe = lab.root / "ledger" / lab.edit("x", "custom") / "recipe.py"
    recipe.write_text(f"import torch\nfrom editledger.recipes import *\ndef fit(study):\n    {body}\n")
    with pytest.raises(BadInput, match=message):
        lab.fit("x")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"layers": "2-4"}, "Layer 4 is out of range: this model has layers 0-3"),
        ({"guard": {"trun": 1}}, "no kind 'trun'. Did you mean 'turn'"),
        ({"rank": 30}, "30 directions were asked of the tasks' contrasts, which span only 16"),
        ({"size": 0.48}, 'Write "0.48%" or "48%"'),
        ({"protocol": "../protocol.toml"}, "inside the workspace"),
    ],
)
def test_a_recipe_that_cannot_work_says_why(lab, table, message):
    with pytest.raises(BadInput, match=message):
        lab.fit(lab.edit("x", edit=table))


def test_a_slip_that_makes_the_target_its_own_foil_is_refused(lab):
    protocol = lab.root / FITTED["protocol"]
    protocol.write_text(protocol.read_text().replace('not_next = ["<eos>"]', 'not_next = ["<EOS>"]'))
    with pytest.raises(BadInput, match="both the protocol's target and its foil"):
        lab.fit(lab.edit("x"))


@pytest.fixture
def tokens(base):
    return Tokens(Checkpoint(base("llama")))


def test_a_protocol_finds_kinds_depths_and_counts(tokens):
    kinds = {
        "close": {"inside": "thought", "next": [12]},
        "cont": {"inside": "thought", "same_token_as": "close", "not_next": [12]},
        "turn": {"start": True},
        "after": {"at": [12, [20, 21]]},
        "some": {"inside": "thought", "limit": 2},
    }
    spans, counts = {"thought": {"open": [10, 11], "close": [12]}}, {"deep": {"span": "thought", "beyond": 2}}
    reader = Reader(
        Protocol.model_validate({"depth": "thought", "span": spans, "kind": kinds, "count": counts}), tokens
    )
    prompt, reply = [2, 10, 11, 7, 12, 30, 31, 32, 33, 34], [10, 11, 7, 8, 7, 9, 7, 12, 21, 7, 1]
    found = [(point.kind, point.position - 10, point.depth) for point in reader.points([Call("t", prompt + reply, 10)])]
    assert found == [
        ("close", 6, 5),
        ("cont", 2, 1),
        ("cont", 4, 3),
        ("turn", -1, 0),
        ("after", 8, 0),
        ("some", 2, 1),
        ("some", 5, 4),
    ]
    assert reader.counts(prompt, reply) == {"deep": 3}


def test_each_assistant_turn_is_a_call_with_its_reasoning_and_tool_call(tokens):
    calling = {
        "role": "assistant",
        "content": "",
        "reasoning": "Look.",
        "tool_calls": [{"function": {"name": "ls", "arguments": {"a": 1}}}],
    }
    messages = (
        {"role": "user", "content": "Hi"},
        calling,
        {"role": "tool", "content": "x"},
        {"role": "assistant", "content": "Done."},
    )
    first, second = tokens.calls(Transcript(task="t", messages=messages))
    assert tokens.decode(first.tokens[first.start :]) == '(Look.) call:ls{"a": 1}<eos>'
    assert tokens.decode(second.tokens[second.start :]) == "Done.<eos>"
    assert "Look" not in tokens.decode(second.tokens)
    assert tokens.calls(Transcript(task="t", messages=messages, last_only=True)) == [second]
