"""The model card that travels with an export."""

from editledger.experiments.edit.page import EditTeller
from editledger.pages.blocks import Block, Code, Facts, Items, Line, Prose, Section, Text, spans
from editledger.pages.markdown import fragment
from editledger.pages.runs import TITLES
from editledger.pages.words import LABELS, code, labelled
from editledger.record.view import View


def model_card(view: View, *, arm: str, library: str, facts: list[tuple[str, Line]], hashes: dict[str, str]) -> bytes:
    """`facts` and `hashes` are of the export itself."""
    from huggingface_hub import ModelCardData

    base, freeze, teller = view.spec["base"], view.freeze or {}, EditTeller()
    on_hub = bool(base["revision"]) and not freeze["base"]["absolute"]
    relation = "finetune" if library == "transformers" else "adapter"
    about = ModelCardData(
        base_model=base["model"] if on_hub else None,
        base_model_relation=relation if on_hub else None,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["editledger", "model-editing"],
    )
    blocks: list[Block] = [Text(["Verdict: ", *spans(labelled(view.verdict or "not measured", view.labels))])]
    if arm != "edit":
        blocks.insert(0, Text(f"This is {arm}, which the edit was set against. It is not the edit.", "alarm"))
    if view.doubts:
        blocks += [Text("This entry is undermined.", "alarm"), Items(view.doubts)]
    blocks += [Items([LABELS[label] for label in view.labels if label in LABELS]), Prose(view.spec["hypothesis"])]
    for run in filter(None, map(view.decisive, ("confirm", "screen"))):
        blocks.append(Section(TITLES[run.stage], teller.judgement(run)))
    rebuild = f"editledger verify\neditledger build {view.name}"
    blocks += [
        Section("Using it", [Facts([*facts, *_conventions(view)])]),
        Section("Checking it", [Facts(_hashes(view, hashes)), Text("In a copy of its ledger:"), Code(rebuild)]),
    ]
    return f"---\n{about.to_yaml()}\n---\n\n{fragment(view.title, blocks)}\n".encode()


def _conventions(view: View) -> list[tuple[str, Line]]:
    """How text was put to the model when it was measured."""
    base = view.spec["base"]
    chat = any(stage["chat"] for stage in view.spec["stage"])
    rows: list[tuple[str, Line]] = [
        ("Base", ", ".join(filter(None, [view.model, base["quantize"]]))),
        ("Revision", base["revision"] or "none: a local folder"),
        ("Measured in", base["dtype"]),
        ("Prompts", "in the base's chat template, if it has one" if chat else "raw text"),
        ("Raw text and choices", "start with the tokenizer's BOS, if it has one" if base["bos"] else "have no BOS"),
    ]
    rows += [(f"Template option {name}", code(value)) for name, value in base["template"].items()]
    return [*rows, ("Template's date", base["date"])] if base["date"] else rows


def _hashes(view: View, own: dict[str, str]) -> list[tuple[str, Line]]:
    freeze = view.freeze or {}
    rows: list[tuple[str, Line]] = [(f"SHA256 of {name}", code(digest)) for name, digest in own.items()]
    whole = (view.build or {}).get("checkpoint")
    if whole:
        rows.append((f"SHA256 of the tensors of {whole['name']}", code(whole["sha256"])))
    return [*rows, ("SHA256 of the base's tensors", code(freeze["base"]["sha256"])), ("Frozen", freeze["time"])]
