"""Adapters against numpy on the loaded weights, against stock PEFT, and against themselves on other settings."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tiny
from editledger import BadInput, CheckFailed
from editledger.adapters.build import build
from editledger.adapters.checker import check
from editledger.adapters.directions import Direction
from editledger.adapters.factors import Factors, scaled, stack
from editledger.adapters.lora import lora_files, read_lora
from editledger.adapters.update import cosine
from editledger.engine.score import log_probs
from editledger.engine.start import start_engine
from editledger.engine.updates import Updates
from editledger.models import exact, matrices
from editledger.models.checkpoint import Checkpoint
from editledger.models.nf4 import converted
from editledger.models.stored import Stored, to_bfloat16
from editledger.record.files import sha256
from editledger.schema.dose import Dose
from lab import RECIPES, Lab
from references import dense

TOKENS = [2, 40, 41, 300, 17, 99, 250, 8, 120, 33]
OTHER_MACHINES = [
    {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "1"},
    {"OMP_NUM_THREADS": "2", "PYTHONHASHSEED": "2"},
    {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OPENBLAS_CORETYPE": "Nehalem"}
    | {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR"},
]


def loaded_weights(folder):
    """Every linear matrix of the text blocks as [out, in], as transformers and bitsandbytes read it."""
    weights = {}
    for path, module in tiny.plain(folder).named_modules():
        if "vision" in path or not (".layers." in path or ".h." in path):
            continue
        if (state := getattr(getattr(module, "weight", None), "quant_state", None)) is not None:
            state.dtype = torch.float32
            weights[path] = dequantize_4bit(module.weight.data, state).double().numpy()
        elif type(module).__name__ in ("Linear", "Conv1D"):
            weights[path] = (
                module.weight.double().numpy().T if hasattr(module, "nf") else module.weight.double().numpy()
            )
    return weights


def stored_as(form, base, folder):
    if form in ("nf4", "nested-nf4"):
        four_bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=form != "nf4"
        )
        AutoModelForCausalLM.from_pretrained(
            base("llama"), quantization_config=four_bits, device_map="cpu"
        ).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder
    if form.endswith("-on-request"):
        return converted(Checkpoint(base(form.removesuffix("-on-request")))).folder
    options = {"bfloat16": {"dtype": torch.bfloat16, "shard": "100KB"}, "float16": {"dtype": torch.float16}}
    return base("llama", **options[form]) if form in options else base(form)


def save_lora(model_folder, folder, **options):
    torch.manual_seed(1)
    model = get_peft_model(tiny.plain(model_folder), LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(folder)
    return model


FORMS = [*tiny.FAMILIES, "bfloat16", "float16", "nf4", "nested-nf4", "gpt2-on-request", "gemma4-on-request"]


@pytest.mark.parametrize("form", FORMS)
def test_every_recipe_builds_alike_everywhere_loads_in_peft_and_has_matched_controls(form, base, tmp_path):
    folder = stored_as(form, base, tmp_path / "base")
    lab, checkpoint = Lab(tmp_path / "lab", folder), Checkpoint(folder)
    save_lora(
        folder, lab.root / "materials/lora", r=3, lora_alpha=5, target_modules=list(checkpoint.block_weights)[-3:]
    )
    names = [lab.edit(recipe, recipe, edit={"controls": 2}) for recipe in RECIPES]
    names.append(lab.edit("adapter", "adapter", edit={"adapter": "materials/lora", "controls": 2}))
    views = lab.freeze(names)

    weights, engine = loaded_weights(folder), start_engine(checkpoint, "float32", "cpu")
    network = np.sqrt(sum((w**2).sum() for w in weights.values()))
    for name, view in zip(names, views, strict=True):
        folders = [lab.root / path for path in (f"edits/{name}", f"controls/{name}/1", f"controls/{name}/2")]
        edit, *controls = (read_lora(path, checkpoint) for path in folders)
        stored = {values.dtype for values in load_file(folders[0] / "adapter_model.safetensors").values()}
        assert stored == {torch.float32 if name == "adapter" else torch.bfloat16}
        size = np.sqrt(sum((dense(f) ** 2).sum() for f in edit.values())) / network
        assert size == pytest.approx(0.02, rel=1e-4) == view.build["arms"]["edit"]["size"]
        for control in controls:
            for path, factors in edit.items():
                assert np.linalg.norm(dense(control[path])) == pytest.approx(np.linalg.norm(dense(factors)), rel=1e-4)
        for path, adapter in zip(folders[:2], (edit, controls[0]), strict=True):
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "(?i).*(missing|unexpected|fan_in_fan_out).*")
                stock = PeftModel.from_pretrained(tiny.plain(folder), path)
            assert {
                p.removeprefix("base_model.model.") for p, m in stock.named_modules() if hasattr(m, "lora_A")
            } == set(edit)
            [ours] = engine.within_memory(lambda a=adapter: log_probs(engine, Updates(engine, [a]), [(TOKENS, 1)]))
            np.testing.assert_allclose(ours[0], tiny.plain_log_probs(stock, TOKENS)[range(9), TOKENS[1:]], atol=1e-4)

    for number, machine in enumerate(OTHER_MACHINES):
        cold = {"EDITLEDGER_CACHE": str(tmp_path / f"cache{number}")}
        done = lab.command("build", "--json", "--out", tmp_path / str(number), env=machine | cold)
        assert done.returncode == 0, done.stderr
        rebuilt = list((tmp_path / str(number)).rglob("adapter_*"))
        assert len(rebuilt) == 30
        assert all(
            file.read_bytes() == (lab.root / file.relative_to(tmp_path / str(number))).read_bytes() for file in rebuilt
        )


def directions_for(checkpoint, layers=(1, 2), rank=2, guard=3, keyed=False, seed=0):
    """Made with the build's own machine-independent draws, so that golden hashes can rest on them."""
    made = {}
    for layer in layers:
        for kind in ("attn", "mlp"):
            path = checkpoint.architecture.writer(layer, kind)
            out, width = checkpoint.matrix(path).shape
            rows = exact.extend_basis(np.empty((0, out)), exact.draw_normal(f"{seed} {path}", rank + guard, out))
            keys = exact.draw_normal(path, rank, width) / 256 if keyed else None
            made[path] = Direction(
                rows[:rank], 1 / np.arange(1.0, rank + 1), keys, rows[rank:], None if keyed else 1 / layer
            )
    return made


@pytest.mark.parametrize("form", ["gpt2", "gemma4", "nested-nf4"])
def test_an_update_is_the_formula_on_w_as_out_by_in(form, base, tmp_path):
    checkpoint = Checkpoint(stored_as(form, base, tmp_path))
    directions, weights = directions_for(checkpoint), loaded_weights(checkpoint.folder)
    arms = build(directions, Dose(largest=0.05, gain=-3, controls=1), checkpoint)
    for path, d in directions.items():
        formula = d.basis.T @ np.diag(d.weights) @ d.basis @ weights[path]
        expected = -formula / np.linalg.norm(formula) * 0.05 * d.share * np.linalg.norm(weights[path])
        assert np.linalg.norm(dense(arms["edit"][path]) - expected) < 0.01 * np.linalg.norm(expected)
        control = dense(arms["control1"][path])
        assert np.linalg.norm(d.avoided @ control) < 0.005 * np.linalg.norm(control)


def test_a_gain_of_minus_one_ablates(base):
    checkpoint = Checkpoint(base("llama"))
    [(path, d), *_] = directions_for(checkpoint, rank=1).items()
    w = loaded_weights(checkpoint.folder)[path]
    edit = build({path: Direction(d.basis, d.weights)}, Dose(gain=-1, controls=0), checkpoint)["edit"]
    assert np.linalg.norm(d.basis @ (w + dense(edit[path]))) < 0.01 * np.linalg.norm(d.basis @ w)


def golden_base(folder, dtype):
    """Wide enough for several tiles and bands, with weights that no random generator's release can change."""
    shapes = {"self_attn.o_proj": (192, 192), "mlp.up_proj": (1600, 192), "mlp.down_proj": (192, 1600)}
    tensors = {
        f"model.layers.{layer}.{part}.weight": torch.from_numpy(exact.draw_normal(f"{layer} {part}", *shape) / 4096).to(
            dtype
        )
        for layer in range(3)
        for part, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}))
    return Checkpoint(folder)


GOLDEN = json.loads((tiny.DATA / "golden-hashes.json").read_text())


def golden_hashes(form, folder):
    checkpoint = golden_base(folder, torch.float32 if form == "float32" else torch.bfloat16)
    checkpoint = converted(checkpoint) if form == "nf4" else checkpoint
    return {
        f"{'keyed' if keyed else 'rescaled'} {arm}": sha256(
            lora_files(adapter, "golden", checkpoint)["adapter_model.safetensors"]
        )
        for keyed in (False, True)
        for arm, adapter in build(
            directions_for(checkpoint, keyed=keyed), Dose(size=0.0048, controls=1), checkpoint
        ).items()
    }


@pytest.mark.parametrize("form", ["float32", "bfloat16", "nf4"])
def test_golden_hashes(form, tmp_path):
    assert golden_hashes(form, tmp_path / "base") == GOLDEN[form]


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(0, 20), st.floats(1e-4, 0.25), st.booleans(), st.integers(0, 99))
def test_controls_match_their_edit_or_the_rank_is_refused(base, rank, guard, size, keyed, seed):
    checkpoint = Checkpoint(base("llama"))
    directions, dose = (
        directions_for(checkpoint, (1,), rank, guard, keyed, seed),
        Dose(size=size, controls=2, control_seed=seed),
    )
    if 2 * rank + guard > 64:
        with pytest.raises(BadInput, match="no room is left"):
            build(directions, dose, checkpoint)
        return
    arms = build(directions, dose, checkpoint)
    for path, d in directions.items():
        edit, first, second = (dense(adapter[path]) for adapter in arms.values())
        assert np.linalg.norm(first) == pytest.approx(np.linalg.norm(edit), rel=1e-4)
        assert np.linalg.norm(d.avoided @ first) < 0.01 * np.linalg.norm(first)
        assert (first != second).any()


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_rounding_to_bfloat16_is_torchs(values):
    values = np.array([*values, 1 + 2**-8, 1 + 3 * 2**-8], np.float32)
    assert to_bfloat16(values).tobytes() == torch.from_numpy(values).bfloat16().float().numpy().tobytes()


@given(st.integers(1, 30000), st.integers(0, 99))
def test_an_exact_product_does_not_depend_on_the_order_of_its_terms(terms, seed):
    chance = np.random.default_rng(seed)
    a, b, order = chance.normal(size=(2, terms)), chance.normal(size=(3, terms)) * 1e-3, chance.permutation(terms)
    assert exact.inner(a, b).tobytes() == exact.inner(a[:, order], b[:, order]).tobytes()
    np.testing.assert_allclose(exact.inner(a, b), a @ b.T, atol=1e-7 * terms**0.5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda control, edit: Factors(control.a, control.b.astype(np.float32) * 1.001), "misses the edit's norm"),
        (lambda control, edit: edit, "overlaps the edit"),
        (lambda control, edit: Factors(control.a * np.nan, control.b), "not finite"),
    ],
)
def test_the_checker_catches_a_bad_control(base, spoil, message):
    checkpoint, dose = Checkpoint(base("llama")), Dose(size=0.01, controls=1)
    arms = build(directions := directions_for(checkpoint), dose, checkpoint)
    path = next(iter(directions))
    arms["control1"][path] = spoil(arms["control1"][path], arms["edit"][path])
    with pytest.raises(CheckFailed, match=f"{message}.* in {path}"):
        check(arms, directions, dose, checkpoint)


def test_stacking_adds_exactly_and_the_cosine_is_the_dense_one(base):
    checkpoint, dose = Checkpoint(base("llama")), Dose(size=0.01, controls=0)
    a = build(directions_for(checkpoint, (1, 2)), dose, checkpoint)["edit"]
    b = build(directions_for(checkpoint, (2, 3), rank=3), dose, checkpoint)["edit"]

    def flat(adapter):
        return np.concatenate(
            [dense(adapter[p]).ravel() if p in adapter else 0 * dense((a | b)[p]).ravel() for p in a | b]
        )

    np.testing.assert_allclose(flat(stack([a, b])), flat(a) + flat(b), atol=1e-15)
    np.testing.assert_allclose(flat(stack([a, scaled(a, -1)])), 0, atol=1e-15)
    assert cosine(a, b) == pytest.approx(
        flat(a) @ flat(b) / np.linalg.norm(flat(a)) / np.linalg.norm(flat(b)), abs=1e-6
    )


def test_a_small_edit_over_nf4_acts_and_leaves_the_packed_bytes_alone(base):
    """The base is stored in bfloat16, and must still run in the float32 that the entry states."""
    checkpoint = converted(Checkpoint(stored := base("llama", dtype=torch.bfloat16)))
    engine = start_engine(checkpoint, "float32", "cpu")
    edit = build(directions_for(checkpoint), Dose(size=0.005, controls=0), checkpoint)["edit"]
    [scores] = engine.within_memory(lambda: log_probs(engine, Updates(engine, [{}, edit]), [(TOKENS, 1)]))
    merged = tiny.plain(stored)
    for path, w in loaded_weights(checkpoint.folder).items():
        merged.get_submodule(path).weight.copy_(torch.from_numpy(w + (dense(edit[path]) if path in edit else 0)))
    np.testing.assert_allclose(scores[1], tiny.plain_log_probs(merged, TOKENS)[range(9), TOKENS[1:]], atol=1e-4)
    assert np.abs(scores[1] - scores[0]).max() > 1e-3
    for path in edit:
        assert engine.modules[path].weight.data.numpy().tobytes() == checkpoint.matrix(path).weight.read().tobytes()


def test_a_base_that_differs_from_the_frozen_one_is_refused_with_the_tensor_named(base, tmp_path):
    lab = Lab(tmp_path / "lab", shutil.copytree(base("llama"), tmp_path / "base"))
    lab.freeze(lab.edit("x"))
    tensors = load_file(file := tmp_path / "base/model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] += 1e-3
    save_file({name: values.clone() for name, values in tensors.items()}, file, {"format": "pt"})
    for command in (lab.build, lab.run):
        with pytest.raises(CheckFailed, match=r"differs in model.layers.0.mlp.up_proj.weight\.$"):
            command("x")


def test_a_rebuild_that_differs_names_the_matrix_and_writes_nothing(lab, monkeypatch, tmp_path):
    lab.freeze(lab.edit("x"))
    real = matrices.Matrix.project
    monkeypatch.setattr(matrices.Matrix, "project", lambda m, basis: real(m, basis) + 0.01 * (m.shape == (64, 128)))
    with pytest.raises(CheckFailed, match=r"edits/x came out differently .* in model.layers.1.mlp.down_proj"):
        lab.build(out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_second_build_on_a_base_reads_only_its_writers(lab, monkeypatch):
    lab.freeze(lab.edit("x", edit={"layers": 2, "writers": ["mlp"]}))
    read, real = set(), Stored.read
    monkeypatch.setattr(
        Stored,
        "read",
        lambda s, *args: read.add(s.shape if s.file.name == "model.safetensors" else None) or real(s, *args),
    )
    monkeypatch.setattr(Stored, "sha256", None)
    lab.build("x")
    assert read == {None, (64, 128)}


@pytest.mark.parametrize(
    ("quantisation", "name"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"load_in_4bit": True}, "bitsandbytes fp4"),
        ({"load_in_8bit": True}, "int8"),
    ],
)
def test_other_quantisations_are_refused_by_name(base, tmp_path, quantisation, name):
    config = shutil.copytree(base("llama"), tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantisation}))
    with pytest.raises(BadInput, match=name):
        Checkpoint(config.parent)
