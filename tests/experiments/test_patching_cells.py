"""Every patched score against one sequence at a time with forward hooks."""

import pytest
import torch
from safetensors.torch import save_file

import every_family
import tiny
from editledger.engine.start import start_engine
from editledger.engine.walk import Walk
from editledger.experiments.patching.alignment import align, sites_of
from editledger.experiments.patching.patches import Patcher
from editledger.experiments.patching.schema import Patching
from editledger.experiments.patching.sites import Site
from editledger.experiments.patching.subspace import read_basis
from editledger.formats.patching_items import read_items
from editledger.models.checkpoint import Checkpoint
from editledger.models.nf4 import converted
from lab import write_lines
from patching_reference import Reference
from references import DYNAMIC_ROPE, ids

PARTS = ["block", "attn", "mlp", "head"]
EVEN = [
    {"clean": "the 3 the 5 the", "corrupt": "the 7 the 5 the", "answer": " river", "foil": " stone wall"},
    {"clean": "the 4 the 6 the", "corrupt": "the 4 the 8 the", "answer": "1", "foil": "2", "joiner": "none"},
]
UNEVEN = [
    {"clean": "the [[who:train]] was in", "corrupt": "so the [[who:old market]] was in", "answer": " a", "foil": " to"},
    {"clean": "[[who:rain]] on the", "corrupt": "[[who:bread]] on the", "answer": " stone", "foil": " stone wall"},
]


class Case:
    """Our patcher, and the reference's idea of the same patches, worked out from the text."""

    def __init__(self, folder, tmp_path, rows, basis=None, dtype="float32", checkpoint=None, **settings):
        self.assay = Patching(kind="patching", materials="-", **{"sites": PARTS} | settings)
        named = [row | {"id": str(i), "split": ("dev", "test")[i]} for i, row in enumerate(rows)]
        checkpoint = checkpoint or Checkpoint(folder)
        self.engine = start_engine(checkpoint, dtype, "cpu")
        self.items = align(self.engine.tokens, read_items(write_lines(tmp_path / "items.jsonl", named)), self.assay)
        self.sites = sites_of(checkpoint, self.assay, self.items[0])
        self.basis, ours = basis, None
        if basis is not None:
            save_file({"directions": basis}, tmp_path / "basis.safetensors")
            ours = read_basis(tmp_path / "basis.safetensors", "basis", 64)
        self.patcher = Patcher(self.engine, self.assay, self.items, ours)
        self.rows, self.reference = rows, Reference(folder)

    @staticmethod
    def prompt(text):
        return (2, *ids(text.replace("[[who:", "").replace("]]", "")))

    def tokens(self, text, site):
        length, position = len(self.prompt(text)), site.position or self.assay.positions_of(site.part)
        if position == "who":
            before, _, rest = text.partition("[[who:")
            through = self.prompt(before + rest.partition("]]")[0])
            first = len(self.prompt(before.rstrip()))
            lone_space = [through[first]] == ids(" ")  # it is no part of the span
            return range(first + lone_space, len(through))
        if position == "all":
            return range(1 if self.assay.intervention == "mean" else 0, length)
        return [length - 1 if position == "last" else int(position)]

    def values(self, row, site):
        def states(text):
            return self.reference.states(self.prompt(text), site.part, site.layer)

        recipient, donor = self.roles(row)
        ours = self.tokens(recipient, site)
        if self.assay.intervention == "zero":
            return dict.fromkeys(ours, 0 * states(recipient)[0])
        if self.assay.intervention == "mean":
            texts = [own[side] for own in self.rows for side in ("clean", "corrupt")]
            return dict.fromkeys(ours, torch.cat([states(t)[list(self.tokens(t, site))] for t in texts]).mean(0))
        return {i: states(donor)[j] for i, j in zip(ours[::-1], self.tokens(donor, site)[::-1], strict=False)}

    def roles(self, row):
        restores = self.assay.intervention == "clean-into-corrupt"
        return (row["corrupt"], row["clean"]) if restores else (row["clean"], row["corrupt"])

    def expected(self, row, sites):
        patch = {}
        for site in sites:
            patch.setdefault(site[:3], {}).update(self.values(row, site))
        prompt = self.prompt(self.roles(row)[0])
        return [self.reference.log_prob(prompt, ids(row[key]), patch, self.basis) for key in ("answer", "foil")]

    def check_sweep(self):
        moved = 0
        for row, swept in zip(self.rows, self.patcher.sweep(self.sites), strict=True):
            for side in ("clean", "corrupt"):
                margin = self.reference.margin(self.prompt(row[side]), ids(row["answer"]), ids(row["foil"]))
                assert swept[side] == pytest.approx(margin, abs=1e-4)
            for site in self.sites:
                answer, foil = self.expected(row, [site])
                assert swept["patched"][site.name] == pytest.approx(answer - foil, abs=1e-4), site.name
                moved += min(abs(answer - foil - swept[side]) for side in ("clean", "corrupt")) > 1e-3
        assert moved > len(self.sites) / 4


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "plain"])
def test_every_cell_equals_the_hook_references_in_each_family(base, tmp_path, family):
    folder = tiny.save(tmp_path / "m", "llama", rope_parameters=DYNAMIC_ROPE) if family == "plain" else base(family)
    case = Case(folder, tmp_path, EVEN, positions={"block": "each", "attn": "last", "mlp": "all", "head": "all"})
    assert bool(case.engine.plain) == (family == "plain")
    assert len(case.sites) == 4 * (len(case.prompt(EVEN[0]["clean"])) + 1 + 1 + 4)
    case.check_sweep()


@pytest.mark.parametrize(("family", "heads"), [("olmo2", 16), ("gpt_neox", 16), ("qwen3_moe", 16), ("qwen3_next", 8)])
def test_every_cell_equals_the_hook_references_in_other_layouts(tmp_path, family, heads):
    case = Case(every_family.save(tmp_path / "m", family), tmp_path, EVEN, positions="last")
    assert sum(site.part == "head" for site in case.sites) == heads
    case.check_sweep()


@pytest.mark.parametrize("intervention", ["clean-into-corrupt", "corrupt-into-clean", "mean", "zero"])
@pytest.mark.parametrize(("rows", "positions"), [(EVEN, "all"), (UNEVEN, "spans")], ids=["all", "spans"])
def test_every_cell_equals_the_hook_references_under_each_intervention(base, tmp_path, intervention, rows, positions):
    settings = {"sites": ["block", "head"], "positions": positions, "intervention": intervention}
    Case(base("llama", layers=2), tmp_path, rows, **settings).check_sweep()


def test_small_batches_give_the_same_cells(base, tmp_path):
    case = Case(base("gemma4_text"), tmp_path, EVEN, sites=["head"], positions="each")
    whole = case.patcher.sweep(case.sites)
    case.engine._batch_divisor = 256
    for one, other in zip(whole, case.patcher.sweep(case.sites), strict=True):
        assert one["patched"] == pytest.approx(other["patched"], abs=1e-4)


def test_a_patch_in_a_subspace_equals_the_projected_hook(base, tmp_path):
    torch.manual_seed(1)
    directions = torch.randn(20, 64)
    basis = torch.cat([directions, directions[:1] * 3])
    Case(base("gpt2"), tmp_path, EVEN, basis, sites=["block", "attn", "mlp"], positions="all").check_sweep()


def test_a_layers_heads_patched_in_a_subspace_equal_its_attention_write_patched_there(base, tmp_path):
    torch.manual_seed(1)
    case = Case(base("llama"), tmp_path, EVEN, torch.randn(20, 64), sites=["head"], positions="last")
    heads = [site for site in case.sites if site.layer == 1]
    for row, ours in zip(EVEN, case.patcher.evaluate(case.items, heads, {}), strict=True):
        assert ours["log_probs"]["together"] == pytest.approx(case.expected(row, [Site("attn", 1)]), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "plain"])
def test_sets_of_sites_equal_the_hook_references_and_noise_is_as_long_as_the_patch(base, tmp_path, family):
    folder = tiny.save(tmp_path / "m", "llama", rope_parameters=DYNAMIC_ROPE) if family == "plain" else base(family)
    case = Case(folder, tmp_path, UNEVEN, sites=["head", "mlp"], positions="spans")
    selected = list(map(Site.named, ["head.1.0@who", "head.1.3@who", "head.1.3@last", "mlp.2@last"]))
    others = {"random1": list(map(Site.named, ["head.0.2@last", "mlp.3@last"]))}
    for row, ours in zip(UNEVEN, case.patcher.evaluate(case.items, selected, others), strict=True):
        scores = ours["log_probs"]
        sets = {"unpatched": [], "identity": [], "together": selected, **others, **{s.name: [s] for s in selected}}
        for name, sites in sets.items():
            assert scores[name] == pytest.approx(case.expected(row, sites), abs=1e-4), name
        assert len({tuple(scores[name]) for name in ("unpatched", "together", "noise1", "noise2", "noise3")}) == 5
        assert ours["norms"] == pytest.approx(dict.fromkeys(ours["norms"], ours["norms"]["together"]), rel=1e-4)


def test_the_recorded_length_of_a_patch_is_the_distance_between_the_states(base, tmp_path):
    case = Case(base("llama"), tmp_path, EVEN, sites=["mlp"], positions="all")
    for row, ours in zip(EVEN, case.patcher.evaluate(case.items, [Site("mlp", 1)], {}), strict=True):
        clean, corrupt = (case.reference.states(case.prompt(row[side]), "mlp", 1) for side in ("clean", "corrupt"))
        assert ours["norms"]["together"] == pytest.approx(float((clean - corrupt).norm()), rel=1e-4)


@pytest.mark.parametrize("form", ["bfloat16", "nf4"])
def test_an_identity_patch_changes_nothing_in_low_precision(base, tmp_path, form):
    checkpoint = Checkpoint(base("gemma3_text"))
    checkpoint = converted(checkpoint) if form == "nf4" else checkpoint
    case = Case(base("gemma3_text"), tmp_path, EVEN, dtype="bfloat16", checkpoint=checkpoint, sites=["head"])
    assert len(case.patcher.sweep(case.sites)) == 2
    for row in case.patcher.evaluate(case.items, case.sites[:6], {}):
        assert row["log_probs"]["identity"] == row["log_probs"]["unpatched"] != row["log_probs"]["together"]
        assert row["norms"]["noise1"] == pytest.approx(row["norms"]["together"], rel=0.05)


def test_no_pass_grows_with_the_number_of_sites(base, tmp_path, monkeypatch):
    rows = [row | {side: row[side] + " and the" * 12 for side in ("clean", "corrupt")} for row in EVEN]
    case = Case(base("llama", layers=2), tmp_path, rows, sites=["head"], positions="each")
    real, sizes = Walk.start, []
    monkeypatch.setattr(Walk, "start", lambda walk: sizes.append(len(walk.nodes)) or real(walk))
    case.patcher.sweep(case.sites)
    assert sum(sizes) > 10 * case.engine.chunk_tokens
    assert max(sizes) < 2.2 * case.engine.chunk_tokens
