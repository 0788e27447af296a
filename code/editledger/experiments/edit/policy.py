"""From policy.toml to its event, and an entry held to the terms that the event has fixed."""

from editledger.errors import BadInput, CheckFailed
from editledger.experiments.edit.harness_files import files_of, foreign_scripts
from editledger.experiments.edit.schema import EditEntry
from editledger.experiments.experiment import Experiment
from editledger.experiments.freezing import refuse_keys_in
from editledger.experiments.registry import live_policy
from editledger.formats.toml import read_toml
from editledger.record.events import Freeze, PolicyChange
from editledger.record.files import sha256, sha256_file, sha256_json
from editledger.record.log import Record, records
from editledger.record.policy import POLICY_FILE, policy_record, recorded_policy
from editledger.record.values import Term
from editledger.record.workspace import Workspace
from editledger.schema.policy import Policy
from editledger.schema.stage import Guardrail, Stage


def record_policy(workspace: Workspace) -> PolicyChange:
    """The policy in force. A change of its file enters the record here, before anything is done under it."""
    with workspace.lock():
        record = policy_record(workspace)
        record.require_intact()
        recorded = recorded_policy(record)
        if recorded:
            return recorded
        change, files = unrecorded_policy(record), {}
        if change.file:
            refuse_keys_in(workspace.path(POLICY_FILE), POLICY_FILE)
            files = dict([workspace.snapshot(workspace.path(POLICY_FILE).read_bytes(), POLICY_FILE)])
        workspace.instruct_git()
        return record.append(change, files)


def unrecorded_policy(record: Record) -> PolicyChange:
    workspace = record.workspace
    path = workspace.path(POLICY_FILE)
    if not path.exists():
        return PolicyChange()
    digest = sha256(path.read_bytes())
    policy = read_toml(path, Policy)
    terms = _terms(workspace, policy)
    _require_sets_kept(record, terms)
    return PolicyChange(
        sha256=digest,
        file=workspace.snapshot_path(digest, POLICY_FILE),
        terms=terms,
        base=policy.base,
        sets={"screen": policy.champion.screen, "confirm": policy.champion.confirm},
        placebos=policy.champion.placebos,
        accept=list(dict.fromkeys(["confirmed", *policy.champion.accept])),
        allow=list(policy.champion.allow),
        batch=policy.queue.batch,
        promote=policy.queue.promote,
        private={name: own.tasks for name, own in policy.set.items() if own.private},
    )


def _tables(policy: Policy) -> dict[str, Stage | Guardrail]:
    tables: dict[str, Stage | Guardrail] = {f"set {name}": own for name, own in policy.set.items()}
    return tables | {f"guardrail {own.name}": own for own in policy.guardrail}


def _terms(workspace: Workspace, policy: Policy) -> dict[str, Term]:
    return {name: _term(workspace, table) for name, table in _tables(policy).items()}


def _term(workspace: Workspace, table: Stage | Guardrail) -> Term:
    paths, foreign = table.material_paths, {}
    if isinstance(table, Stage) and table.harness:
        paths += files_of(workspace, table.harness)
        foreign = foreign_scripts(workspace, table.harness)
    settings = sha256_json(table.model_dump(mode="json", exclude_unset=True, exclude={"private"}))
    return Term(settings=settings, files={path: sha256_file(workspace.material(path)) for path in paths} | foreign)


def _difference(was: Term, now: Term) -> str | None:
    if was["settings"] != now["settings"]:
        return "its table"
    paths = {**was["files"], **now["files"]}
    return next((path for path in paths if was["files"].get(path) != now["files"].get(path)), None)


def _require_sets_kept(record: Record, terms: dict[str, Term]) -> None:
    """Gains are set side by side under a set's name, so a name that an entry has taken keeps its meaning."""
    taken = {
        (name, digest)
        for own in records(record.workspace, [Freeze]).values()
        for freeze in own.all(Freeze)
        for name, digest in freeze.terms.items()
    }
    earlier = {
        name: term
        for change in record.all(PolicyChange)
        for name, term in change.terms.items()
        if (name, sha256_json(term)) in taken
    }
    for name, term in terms.items():
        changed = _difference(earlier[name], term) if name in earlier else None
        # A guardrail's table is the operator's to change. Its files could be anyone's doing.
        if changed and (name.startswith("set ") or earlier[name]["files"] != term["files"]):
            raise BadInput(
                f"Entries are frozen on the {name}, and {changed} has changed. "
                f"Restore it, or give it a new name in {POLICY_FILE}."
            )


def _require_as_fixed(change: PolicyChange, name: str, term: Term) -> None:
    changed = _difference(change.terms[name], term)
    if changed:
        raise CheckFailed(
            f"{changed} has changed since the policy fixed the {name}. Restore it. "
            f"Only the operator changes the terms, and then names them anew in {POLICY_FILE}."
        )


def checked_policy(workspace: Workspace) -> PolicyChange:
    """The policy in force, with all the files that it names as it fixed them."""
    change = record_policy(workspace)
    for name, term in _terms(workspace, live_policy(workspace)).items():
        _require_as_fixed(change, name, term)
    return change


def terms_taken(experiment: Experiment[EditEntry], change: PolicyChange) -> dict[str, str]:
    """The policy's guardrails and the sets that a draft names, each with its hash."""
    sets = [f"set {stage.set}" for stage in experiment.entry.stage if stage.set]
    taken = {}
    for name, table in _tables(experiment.policy).items():
        if name not in sets and not isinstance(table, Guardrail):
            continue
        _require_as_fixed(change, name, _term(experiment.workspace, table))
        taken[name] = sha256_json(change.terms[name])
    for stage in experiment.entry.stage:
        counts = experiment.protocol(experiment.entry.protocol_of(stage)).count
        if stage.set and not stage.protocol and stage.metric in counts:
            raise BadInput(
                f"This entry's protocol counts {stage.metric!r}, the metric of {stage.set}. Rename the count."
            )
    return taken
