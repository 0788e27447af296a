"""Every path of the engine on pretended cards, which fails on a tensor that lies on the wrong one."""

from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import hooks

import agreement
import every_family
from devices import CARDS, WrongDevice, two_cards
from editledger.engine import prefix_cache, tiles
from editledger.engine.gradients import AddedVectors
from editledger.engine.moments import second_moments
from editledger.engine.score import activations
from editledger.engine.start import describe, start_engine
from editledger.engine.updates import Updates
from editledger.errors import BadInput
from editledger.execution.fingerprint import _take
from editledger.execution.local import Local
from editledger.experiments.npz.patches import Npz
from editledger.experiments.npz.schema import Assay
from editledger.formats.families import read_families
from editledger.models import loading
from editledger.models.checkpoint import Checkpoint
from editledger.models.devices import choose_devices
from editledger.models.tokens import Request
from lab import ROOT, Lab
from recorded import events, outcomes


@pytest.fixture
def spread(monkeypatch):
    """transformers reads the weights for the CPU, and accelerate's own hooks then place them as on real cards."""
    from_pretrained = loading._from_pretrained

    def placed(checkpoint, dtype, devices, rewritten):
        model, report = from_pretrained(checkpoint, dtype, [torch.device("cpu")], rewritten)
        model.set_experts_implementation("eager")  # the grouped one calls kernels that the CPU lacks
        model.to(devices[0])
        if len(devices) > 1:
            blocks = model.get_submodule(checkpoint.architecture.blocks)
            decoder = model.get_submodule(checkpoint.architecture.blocks.rpartition(".")[0])
            for module in (*blocks[:2], model.lm_head):
                hooks.add_hook_to_module(module, hooks.AlignDevicesHook(devices[0]))
            for module in (*blocks[2:], getattr(decoder, "norm", None) or decoder.embedding_norm):
                hooks.add_hook_to_module(module.to(devices[1]), hooks.AlignDevicesHook(devices[1]))
        return model, report

    monkeypatch.setattr(loading, "_from_pretrained", placed)
    monkeypatch.setattr(prefix_cache, "_SHORTEST", 2)
    monkeypatch.setattr(tiles, "_TILE", 5)
    monkeypatch.setattr(tiles, "_WHOLE_MASK", 4)


def everything(engine):
    """Figures from scoring, decoding, sampling, captures, moments, gradients, the assay and the fingerprint."""
    texts, arms = agreement.branching_texts(), {"reference": {}, "edit": agreement.random_edit(engine.checkpoint)}
    local, updates = Local(engine, {}, arms), Updates(engine, [arms["edit"]])
    requests = [Request(tokens, 2 + i, [1, 2]) for i, tokens in enumerate(texts)]
    figures = local.score(list(arms), [(tokens, 1) for tokens in texts])
    figures += [reply for heat in (0, 0.7) for by_arm in local.generate(list(arms), requests, heat) for reply in by_arm]
    modules = {path: 3 for path in arms["edit"] if ".3." in path} | {"lm_head": 4}
    seen = engine.within_memory(lambda: activations(engine, updates, texts, [[1, 3]] * 3, modules, ["input", "output"]))
    figures += [*seen["input"].values(), *seen["output"].values()]
    figures += engine.within_memory(lambda: second_moments(engine, updates, texts, modules)).values()
    vectors = torch.full((3, 64), 0.1, requires_grad=True)
    added = AddedVectors(engine, updates, texts, engine.architecture.writer(2, "attn"), [[1]] * 3, [[3]] * 3)
    figures += torch.autograd.grad(added.log_probs(vectors)[:, 7].sum(), vectors)
    rows = Npz(engine, Assay(kind="npz", materials="-")).evaluate(
        read_families(ROOT / "materials/npz-families.csv")[:1], 2
    )
    return [*figures, [row["main_logp"] for row in rows], engine.within_memory(lambda: _take(engine)).log_probs]


@pytest.mark.parametrize("cards", ["cuda:1", "cuda:0,cuda:1"])
@pytest.mark.parametrize("family", ["gemma4_text", "mixtral", "lfm2"])
def test_every_path_gives_on_cards_what_it_gives_on_the_cpu(base, tmp_path, spread, family, cards):
    folder = base(family) if family == "gemma4_text" else every_family.save(tmp_path, family)
    expected = everything(start_engine(Checkpoint(folder), "float32", "cpu"))
    with two_cards():
        engine = start_engine(Checkpoint(folder), "float32", cards)
        assert describe(engine)["device"] == " + ".join(["Pretended"] * len(cards.split(",")))
        assert bool(engine.plain) == (family == "lfm2") and (engine.pads or not engine.plain)
        for ours, theirs in zip(everything(engine), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["writer-subspace", "keyed-write", "contrast"])
def test_an_entry_is_fitted_pretested_and_run_on_two_cards(lab, spread, tmp_path, recipe):
    on_cpu = Lab(tmp_path / "cpu", lab.model)
    on_cpu.freeze(on_cpu.edit("x", recipe))
    on_cpu.run("x")
    with two_cards():
        lab.freeze(lab.edit("x", recipe, **{} if recipe == "contrast" else {"pretest": {}}), device="cuda:0,cuda:1")
        lab.run("x", device="cuda:0,cuda:1")
    assert events(lab, "x", "shard")[0]["data"]["environment"]["device"] == "Pretended + Pretended"
    references = [[row for row in outcomes(own, "x") if row["arm"] == "reference"] for own in (lab, on_cpu)]
    assert references[0] == references[1]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_decoding_step_on_a_card_waits_for_it_once_and_seldom_changes_its_shapes(base, spread, temperature):
    with two_cards() as cards:
        engine = start_engine(Checkpoint(base("llama")), "float32", "cuda:0")
        engine.tokens.stops = frozenset()
        steps, attend = [], torch.nn.functional.scaled_dot_product_attention

        def note(queries, keys, *others, **options):
            steps.append((cards.transfers, keys.shape))
            return attend(queries, keys, *others, **options)

        requests = [Request([5 + i, 7, 8], 70 - 4 * i, [1, 2]) for i in range(16)]
        local = Local(engine, {}, {"reference": {}, "edit": agreement.random_edit(engine.checkpoint)})
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", note):
            local.generate(["reference", "edit"], requests, temperature)
    transfers, shapes = zip(*steps[-4 * 69 :: 4], strict=True)
    assert set(np.diff(transfers)) == {1}
    assert len(set(shapes)) <= 6  # rows halve four times, and the width doubles once


def test_the_pretended_cards_refuse_what_real_ones_do():
    with two_cards():
        first, second = (torch.ones(2, device=card) for card in CARDS)
        assert (first * 2)[torch.tensor([0])].device == CARDS[0]
        for wrong in (lambda: first + second, lambda: first + torch.ones(2), lambda: first[second.long()], first.numpy):
            with pytest.raises(WrongDevice):
                wrong()


def test_a_base_spreads_over_all_cards_only_when_one_does_not_hold_it():
    with two_cards(free=1000):
        assert (choose_devices(None, 500), choose_devices(None, 1500)) == (CARDS[:1], CARDS)
        with pytest.raises(BadInput, match="CUDA cards only"):
            choose_devices("cuda:0,cpu")


def test_a_device_that_is_not_here_is_refused_by_name():
    with pytest.raises(BadInput, match=r"no device 'cuda:99' here\. This machine has cpu"):
        choose_devices("cuda:99")
