"""server: the command that starts a server for an entry's arms."""

from collections.abc import Sequence
from pathlib import Path

from editledger.adapters.factors import stack
from editledger.errors import BadInput
from editledger.execution import llama_cpp, vllm
from editledger.execution.adapter_cache import AdapterCache
from editledger.record.workspace import Where
from editledger.workflow.batches import stage_due
from editledger.workflow.bench import Bench
from editledger.workflow.experiment import Experiment
from editledger.workflow.venues import trial_of


def server_command(
    entries: str | Sequence[str],
    *,
    stage: str | None = None,
    gguf: Where | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    workspace: Where = ".",
) -> list[str]:
    """For the stage that is due, or the one named. llama.cpp needs `gguf`, the base in its own format."""
    bench = Bench(workspace)
    batch = [Experiment(bench, name) for name in dict.fromkeys([entries] if isinstance(entries, str) else entries)]
    caches, kinds = [], set()
    for experiment in batch:
        experiment.require_frozen()
        name = stage or stage_due(experiment, None)
        if not (own := next((s for s in experiment.entry.stage if s.name == name), None)) or not own.server:
            raise BadInput(f"{experiment.name} has no {name} with a [stage.server] table.")
        # Each entry brings references too, since a resumed batch may have lost its first.
        trial = trial_of([experiment], own, 0)
        caches.append(AdapterCache(experiment.checkpoint, experiment.model_name, trial.champion, trial.increments))
        kinds.add((own.server.kind, experiment.checkpoint.digest))
    if len(kinds) != 1:
        raise BadInput("Name entries that share one base and one kind of server.")
    command = _vllm(batch[0], caches) if kinds.pop()[0] == "vllm" else _llama_cpp(gguf, caches)
    return [*command, "--host", host, "--port", str(port)]


def _vllm(experiment: Experiment, caches: list[AdapterCache]) -> list[str]:
    base, checkpoint = experiment.base, experiment.checkpoint
    if checkpoint.config.get("model_type") == "gpt2":
        raise BadInput('vLLM has no adapters for GPT-2. Use kind = "llama.cpp", or run locally.')
    # Our copy of a hub model lacks the processor files that vLLM wants of a multimodal one.
    on_hub = checkpoint.folder.name == base.revision
    model = [base.model, "--revision", checkpoint.folder.name] if on_hub else [str(checkpoint.folder)]
    arms = [stack([cache.champion, increment]) for cache in caches for increment in cache.increments.values()]
    return vllm.command(model, base.dtype, max(f.rank for arm in arms for f in arm.values()), len(arms))


def _llama_cpp(gguf: Where | None, caches: list[AdapterCache]) -> list[str]:
    if not gguf or not Path(gguf).is_file():
        raise BadInput("Give the base as a GGUF file with --gguf. llama.cpp's convert_hf_to_gguf.py makes one.")
    adapters = [
        cache.path(arm, gguf=True, amplified=amplified)
        for cache in caches
        for arm in cache.increments
        for amplified in ([False] if arm.startswith("reference") else [False, True])
    ]
    return llama_cpp.command(Path(gguf).resolve(), dict.fromkeys(adapters))
