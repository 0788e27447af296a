"""One base's scores, replies and patches, against stock transformers and PEFT on one sequence at a time."""

import random

import numpy as np
import torch
from peft import PeftModel

import tiny
from editledger.adapters.factors import Factors, zeros_like
from editledger.adapters.lora import lora_files, write_folder
from editledger.execution.local import Local
from editledger.experiments.npz.patches import Npz
from editledger.experiments.npz.schema import Assay
from editledger.formats.families import CONDITIONS, read_families
from editledger.models.tokens import Request
from lab import ROOT
from references import ids

_OTHER_PUNCTUATION = {condition: CONDITIONS[i ^ 1] for i, condition in enumerate(CONDITIONS)}


def random_edit(checkpoint, kinds=("attn", "mlp", "experts"), size=0.1):
    """On every writer after the first block."""
    chance, edit = np.random.default_rng(0), {}
    for writer in checkpoint.writers(range(1, checkpoint.layers), kinds)[0]:
        out, width = checkpoint.matrix(writer.path).shape
        a, b = (chance.normal(0, size, shape).astype(np.float32) for shape in ((2, width), (out, 2)))
        edit[writer.path] = Factors(a, b)
    return edit


def branching_texts():
    """Of unlike lengths, on both sides of a window of 6."""
    chance = random.Random(0)
    stem = [2, *chance.choices(range(5, tiny.VOCABULARY), k=11)]
    return [
        stem[:shared] + chance.choices(range(5, tiny.VOCABULARY), k=own) for shared, own in [(12, 3), (8, 2), (2, 2)]
    ]


def stock_scores(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)


def stage_gaps(engine, folder, edit=None):
    """In nats: the largest error of a choice's score, and the most by which a generated token falls short of best."""
    checkpoint, texts = engine.checkpoint, branching_texts()
    edit = edit or random_edit(checkpoint)
    arms = {"reference": zeros_like(edit), "edit": edit}
    local = Local(engine, {}, arms)
    scores = local.score(list(arms), [(tokens, 1) for tokens in texts])
    replies = local.generate(list(arms), [Request(tokens, 3 + i) for i, tokens in enumerate(texts)], 0)
    assert np.abs(scores[0][1] - scores[0][0]).max() > 1e-3, "the edit changes nothing"

    write_folder(folder, lora_files(edit, "tiny", checkpoint))
    models = tiny.plain(checkpoint.folder), PeftModel.from_pretrained(tiny.plain(checkpoint.folder), folder)
    choice, generation = [], []
    for arm, model in enumerate(models):
        for tokens, score, reply in zip(texts, scores, replies, strict=True):
            expected = stock_scores(model, tokens + reply[arm][:-1])
            choice.append(np.abs(score[arm] - expected[range(len(tokens) - 1), tokens[1:]].numpy()).max())
            generated = expected[len(tokens) - 1 :]
            generation.append((generated.amax(1) - generated[range(len(generated)), reply[arm]]).max())
    return float(max(choice)), float(max(generation))


def assay_gap(engine, site="block"):
    """In nats: the largest error of a completion's score in the sweep of one family of sentences."""
    family = read_families(ROOT / "materials/npz-families.csv")[0]
    model, gaps = tiny.plain(engine.checkpoint.folder), []

    def run(condition, block, donated=None):
        head, seen = [2, *ids(family.prefixes[condition])], []
        whole = [2, *ids(family.prefixes[condition] + family.main)]

        def hook(_module, _args, output):
            states = (output if isinstance(output, torch.Tensor) else output[0]).view(len(whole), -1)
            seen.append(states[len(head) - 1].clone())
            if donated is not None:
                states[len(head) - 1] = donated

        with model.get_submodule(engine.architecture.site(block, site)).register_forward_hook(hook):
            scores = stock_scores(model, whole)
        return float(scores[range(len(head) - 1, len(whole) - 1), whole[len(head) :]].double().sum()), seen[0]

    for row in Npz(engine, Assay(kind="npz", materials="-", site=site)).sweep([family]):
        block, condition = row["block"] or 0, row["condition"]
        donated = run(_OTHER_PUNCTUATION[condition], block)[1] if row["intervention"] == "cross" else None
        gaps.append(abs(row["main_logp"] - run(condition, block, donated)[0]))
    return max(gaps)


def unexplained_share(checkpoint, layer):
    """Of a block's output, what no weighted sum of its input and its two sites' outputs explains."""
    model, seen = tiny.plain(checkpoint.folder), {}
    for site in "block", "attn", "mlp":

        def note(_module, args, output, site=site):
            seen[site] = (output if isinstance(output, torch.Tensor) else output[0]).flatten().double()
            if site == "block":
                seen["input"] = args[0].flatten().double()

        model.get_submodule(checkpoint.architecture.site(layer, site)).register_forward_hook(note)
    stock_scores(model, branching_texts()[0])
    parts = torch.stack([seen["input"], seen["attn"], seen["mlp"]], 1)
    explained = parts @ torch.linalg.lstsq(parts, seen["block"]).solution
    return float((seen["block"] - explained).norm() / seen["block"].norm())
