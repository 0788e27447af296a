"""Second moments of matrices' inputs, over the user's text or the base's own samples, cached for each base."""

import math
from collections.abc import Sequence
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from editledger.engine.decode import decode
from editledger.engine.moments import second_moments
from editledger.fitting.sources import of_tasks
from editledger.fitting.study import Study
from editledger.formats.tasks import read_passages
from editledger.models import facts
from editledger.models.tokens import Ids, Request
from editledger.record.files import sha256, sha256_json, write_atomic

_SAMPLE_TOKENS = 96
_WINDOW = 512


def moments_of(study: Study, paths: Sequence[str], text: str | None, tokens: int) -> dict[str, Tensor]:
    """By matrix, the mean of x xᵀ over all of the material `text`, or else over so many sampled tokens."""
    sequences = _windows(study, text) if text else own_samples(study, tokens)
    key = [_state(study), sha256_json(sequences)]
    files = {path: facts.place("moments", [key, path]).with_suffix(".safetensors") for path in paths}
    found: dict[str, Tensor] = {}
    for file in files.values():
        with suppress(OSError, SafetensorError):
            found |= load_file(file)
    missing = study.with_layers(path for path in paths if path not in found)
    if missing:
        engine = study.engine
        found |= engine.within_memory(lambda: second_moments(engine, study.champion, sequences, missing))
    for path in missing:
        with suppress(OSError):  # without a cache, the next fit is only slower
            write_atomic(files[path], save({path: found[path]}))
    return found


def _state(study: Study) -> list[object]:
    """All that decides the activations."""
    champion = {path: sha256(own.a.tobytes() + own.b.tobytes()) for path, own in study.beneath.items()}
    return [study.checkpoint.digest, str(study.engine.dtype), champion]


def _windows(study: Study, text: str) -> list[Ids]:
    passages = read_passages(study.sources.material(text))
    study.read.update(of_tasks(passages))
    tokens = study.engine.tokens
    encoded = tokens.encode([passage.continuation or "" for passage in passages])
    return [tokens.bos + ids[at : at + _WINDOW] for ids in encoded for at in range(0, len(ids), _WINDOW)]


def own_samples(study: Study, wanted: int) -> list[Ids]:
    """At least so many tokens of what the base writes unprompted."""
    engine = study.engine
    opening = engine.tokens.bos or sorted(engine.tokens.stops)[:1] or engine.tokens.encode(["The"])[0]

    def sample() -> list[Ids]:
        samples: list[Ids] = []
        while (lacking := wanted - sum(map(len, samples))) > 0:
            seeds = range(len(samples), len(samples) + math.ceil(lacking / _SAMPLE_TOKENS))
            samples += replies([Request(opening, _SAMPLE_TOKENS, [seed]) for seed in seeds])
        return samples

    def replies(requests: list[Request]) -> list[Ids]:
        decoded = engine.within_memory(lambda: decode(engine, study.champion, requests, temperature=1))
        return [opening + reply for [reply] in decoded]

    file = facts.place("samples", [_state(study), opening, wanted])
    return list(facts.remembered(file, lambda: {"samples": sample()})["samples"])
