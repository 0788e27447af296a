"""The command line: parse, call the function of the same name, and show what it returns."""

import atexit
import gc
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import editledger as api
from editledger.errors import LedgerError
from editledger.formats.functions import any_loaded
from editledger.models.memory import own_process

app = typer.Typer(
    name="editledger",
    help="Change a language model's weights by calculation, and know whether it helped.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_where = Path()


def _entry_names(incomplete: str) -> list[str]:
    return [path.parent.name for path in Path("ledger").glob(f"{incomplete}*/entry.toml")]


Name = Annotated[str, Argument(metavar="ENTRY", autocompletion=_entry_names)]
Names = Annotated[list[str], Argument(metavar="ENTRY...", autocompletion=_entry_names)]
AsJson = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:1. CUDA where there is one.")]
Metric = Annotated[str | None, Option(help="A numeric column, an lm-eval metric or an Inspect scorer.")]
Filter = Annotated[str | None, Option("--filter", help="The lm-eval filter, if there are several.")]


class Format(StrEnum):
    peft = "peft"
    gguf = "gguf"
    control_vector = "control-vector"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("editledger"))
        raise typer.Exit


@app.callback()
def _options(
    workspace: Annotated[
        Path, Option("-C", metavar="WORKSPACE", help="Use that workspace. File arguments stay relative to here.")
    ] = Path(),
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    global _where
    _where = workspace


def _show(value: Any, as_json: bool, printer: str) -> None:
    with suppress(BrokenPipeError, SystemExit):  # a reader that leaves early has failed no check
        if as_json:
            print(json.dumps(value, default=lambda v: str(v) if isinstance(v, Path) else vars(v), allow_nan=False))
        else:
            from editledger import terminal

            getattr(terminal, printer)(value)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)

        def tell(what: str, done: int, total: int) -> None:
            nonlocal task
            if bar.tasks[0].description != escape(what):
                bar.remove_task(task)
                task = bar.add_task(escape(what), total=total or None)
            bar.update(task, completed=done)

        yield tell


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _share(written: str | None) -> float | None:
    try:
        return None if written is None else float(written.removesuffix("%")) / (100 if written.endswith("%") else 1)
    except ValueError:
        raise api.BadInput(f"{written!r} is no share. Write it as 0.05 or 5%.") from None


def _arm(files: str) -> list[str]:
    return [files] if Path(files).exists() else _split([files])


@app.command()
def init(folder: Annotated[Path, Argument(metavar="[DIR]")] = Path(), as_json: AsJson = False) -> None:
    """Make a workspace."""
    _show({"workspace": api.init(_where / folder)}, as_json, "initialised")


@app.command()
def new(
    name: str,
    template: Annotated[str | None, Option(help="writer-subspace if left out. A wrong name lists them all.")] = None,
    source: Annotated[
        str | None, Option("--from", metavar="ENTRY", help="Start from it, on the current champion.")
    ] = None,
    model: Annotated[str | None, Option(help="Another base than the template's.")] = None,
    author: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Start a draft entry."""
    _show(
        api.new(name, template=template, source=source, model=model, author=author, workspace=_where),
        as_json,
        "created",
    )


@app.command()
def fit(entry: Name, device: Device = None, as_json: AsJson = False) -> None:
    """Fit a draft's directions."""
    with _progress() as progress:
        fitted = api.fit(entry, workspace=_where, device=device, progress=progress)
    _show(fitted, as_json, "fitted")


@app.command()
def pretest(entry: Name, device: Device = None, as_json: AsJson = False) -> None:
    """Look for damage at decision points, before the freeze."""
    with _progress() as progress:
        result = api.pretest(entry, workspace=_where, device=device, progress=progress)
    _show(result, as_json, "pretested")


@app.command()
def sweep(
    entry: Name,
    size: Annotated[list[str] | None, Option(help="As 0.25%,0.5%,1%.")] = None,
    sign: Annotated[list[str] | None, Option(help="As 1,-1.")] = None,
    rank: Annotated[list[str] | None, Option(help="As 1,2,4.")] = None,
    layers: Annotated[list[str] | None, Option(help="As 5-29,20-29.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Pre-test variants of a draft: target effect against damage."""
    try:
        sizes = [value if value.endswith("%") else float(value) for value in _split(size)]
        signs, ranks = ([int(value) for value in _split(values)] for values in (sign, rank))
    except ValueError as error:
        raise api.BadInput(f"Sizes, signs and ranks are numbers: {error}.") from None
    with _progress() as progress:
        swept = api.sweep(
            entry,
            sizes=sizes,
            signs=signs,
            ranks=ranks,
            layers=_split(layers),
            workspace=_where,
            device=device,
            progress=progress,
        )
    _show(swept, as_json, "swept")


@app.command()
def search(
    entry: Name,
    trials: Annotated[int, Option(help="In all: those already made count.")] = 32,
    write: Annotated[bool, Option("--write", help="Put the recommended settings in the draft.")] = False,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Look for a draft's best settings on development tasks: gain against dose."""
    with _progress() as progress:
        searched = api.search(entry, trials=trials, write=write, workspace=_where, device=device, progress=progress)
    _show(searched, as_json, "searched")


@app.command()
def build(
    entries: Annotated[list[str] | None, Argument(metavar="[ENTRY...]", autocompletion=_entry_names)] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write DIR/edits and DIR/controls.")] = None,
    as_json: AsJson = False,
) -> None:
    """Build adapters, and compare them with the frozen hashes."""
    with _progress() as progress:
        built = api.build(entries or (), out=out, workspace=_where, progress=progress)
    _show(built, as_json, "built")


@app.command()
def freeze(entries: Names, device: Device = None, as_json: AsJson = False) -> None:
    """Fit and build if needed, check, and lock."""
    with _progress() as progress:
        frozen = api.freeze(entries, workspace=_where, device=device, progress=progress)
    _show(frozen, as_json, "frozen")


@app.command()
def run(
    entries: Annotated[list[str] | None, Argument(metavar="[ENTRY...]", autocompletion=_entry_names)] = None,
    queue: Annotated[bool, Option("--queue", help="Run all that is due, in batches.")] = False,
    watch: Annotated[bool, Option("--watch", help="With --queue: go on taking entries as they arrive.")] = False,
    stage: Annotated[str | None, Option(help="The one that is due, if left out.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the cost and the tasks, and run nothing.")] = False,
    replicate: Annotated[bool, Option("--replicate", help="Record a repeat beside a finished stage.")] = False,
    server: Annotated[str | None, Option(metavar="URL", help="For a stage with [stage.server].")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the shards on this Dask cluster.")] = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Run or resume the next stage. Entries named together share a batch."""
    if queue:
        if entries or stage or replicate or dry_run:
            raise api.BadInput("--queue takes whatever is due, which `editledger status` shows. Give it no entries.")
        _run_queue(watch, as_json, device=device, server=server, scheduler=scheduler)
        return
    if watch or not entries:
        raise api.BadInput("Name the entries to run, or give --queue. Only the queue can --watch.")
    if dry_run:
        _show(api.dry_run(entries, stage=stage, replicate=replicate, workspace=_where), as_json, "costs")
        return
    with _progress() as progress:
        views = api.run(
            entries,
            stage=stage,
            replicate=replicate,
            workspace=_where,
            device=device,
            server=server,
            scheduler=scheduler,
            progress=progress,
        )
    _show(views, as_json, "ran")


def _run_queue(watch: bool, as_json: bool, **machines: str | None) -> None:
    with _progress() as progress:
        if watch:
            for step in api.watch_queue(workspace=_where, progress=progress, **machines):
                _show([step], as_json, "queued")
                sys.stdout.flush()
        steps = api.run_queue(workspace=_where, progress=progress, **machines)
    _show(steps, as_json, "queued")
    raise typer.Exit(int(any(step.action == "failed" and len(step.entries) < 2 for step in steps)))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show the champion, the queue, the fresh tasks and what was tried."""
    _show(api.status(workspace=_where), as_json, "surveyed")


@app.command()
def policy(as_json: AsJson = False) -> None:
    """Check policy.toml, and put it on record."""
    _show(api.policy(workspace=_where), as_json, "policy_recorded")


@app.command()
def transcripts(entry: Name, stage: str = "screen", arm: str = "reference", as_json: AsJson = False) -> None:
    """Gather a harness's transcripts into a material."""
    _show(api.transcripts(entry, stage=stage, arm=arm, workspace=_where), as_json, "gathered")


@app.command("server")
def server_command(
    entries: Names,
    stage: Annotated[str | None, Option(help="The one that is due, if left out.")] = None,
    gguf: Annotated[Path | None, Option(metavar="FILE", help="The base, for llama.cpp.")] = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    cards: Annotated[int | None, Option(min=1, help="GPUs for vLLM. As many as it needs here, if left out.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the command that starts a server for the entries' arms."""
    command = api.server_command(entries, stage=stage, gguf=gguf, host=host, port=port, cards=cards, workspace=_where)
    if "bitsandbytes" in command:
        print("For an NF4 base, vLLM needs: pip install vllm-bnb-plugin", file=sys.stderr)
    print(json.dumps(command) if as_json else shlex.join(command))


@app.command("import")
def import_outcomes(
    entry: Name,
    files: Annotated[list[str], Argument(metavar="FILE...")],
    stage: Annotated[str, Option()],
    batch: Annotated[str, Option(help="Your name for the run that all the arms came from.")],
    arm: Annotated[str, Option(help="reference, reference2, edit, control1, placebo1, ...")],
    retrospective: Annotated[bool, Option("--retrospective", help="The outcomes predate the freeze.")] = False,
    guardrail: Annotated[str | None, Option(metavar="NAME", help="The outcomes are of this guardrail's tasks.")] = None,
    metric: Metric = None,
    filter_: Filter = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Take one arm's outcomes from another harness."""
    view = api.import_outcomes(
        entry,
        [file for written in files for file in _arm(written)],
        stage=stage,
        batch=batch,
        arm=arm,
        retrospective=retrospective,
        metric=metric,
        filter=filter_,
        guardrail=guardrail,
        device=device,
        workspace=_where,
    )
    _show(view, as_json, "imported")


@app.command()
def compare(
    reference: Annotated[list[str], Option(metavar="FILE[,FILE]", help="Once or twice.")],
    edit: Annotated[list[str], Option(metavar="FILE[,FILE]")],
    control: Annotated[list[str] | None, Option(metavar="FILE[,FILE]")] = None,
    metric: Metric = None,
    filter_: Filter = None,
    lower_is_better: Annotated[bool, Option("--lower-is-better", help="Less of the metric is a gain.")] = False,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Break the gain down by this column.")] = None,
    as_json: AsJson = False,
) -> None:
    """The same statistics on outcome files, with no ledger."""
    if len(edit) > 1:
        raise api.BadInput("Give --edit once. An arm that is split over files is written a.json,b.json.")
    references, controls = ([_arm(files) for files in arms or ()] for arms in (reference, control))
    _show(
        api.compare(
            references=references,
            edit=_arm(edit[0]),
            controls=controls,
            metric=metric,
            filter=filter_,
            lower_is_better=lower_is_better,
            by=by or None,
        ),
        as_json,
        "compared",
    )


@app.command()
def tasks(
    file: Path,
    scorer: Annotated[str | None, Option(help="A built-in one, or scorer.py:score.")] = None,
    replies: Annotated[str | None, Option(metavar="COLUMN", help="Mark the replies in this column.")] = None,
    column: Annotated[list[str] | None, Option(metavar="OURS=THEIRS", help="As prompt=Question.")] = None,
    shape: Annotated[str | None, Option(help="As a stage's, in place of the one that the columns suggest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a task file is read, and how replies would be marked."""
    columns = {ours.strip(): theirs for ours, _, theirs in (pair.partition("=") for pair in column or ())}
    _show(api.tasks(file, scorer=scorer, replies=replies, columns=columns, shape=shape), as_json, "tasks_read")


@app.command()
def show(
    entry: Name,
    markdown: Annotated[bool, Option("--markdown", help="For a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tell an entry's story."""
    _show(api.show(entry, workspace=_where), as_json, "markdown" if markdown else "shown")


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List every entry with its state and verdict."""
    _show(api.list_entries(workspace=_where), as_json, "listed")


@app.command()
def site(
    entry: Annotated[str | None, Argument(help="Only this entry, as one file to send.")] = None,
    out: Annotated[Path | None, Option(metavar="PATH", help="site/ if left out, or ENTRY.html.")] = None,
    source: Annotated[str, Option(metavar="URL", help="Where readers can get the workspace.")] = "",
    as_json: AsJson = False,
) -> None:
    """Render the verdict pages."""
    _show(api.site(entry, out=out, source=source, workspace=_where), as_json, "rendered")


@app.command()
def verify(
    head: Annotated[str | None, Option(metavar="HASH", help="A head printed earlier, and kept elsewhere.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every hash, and recompute every verdict."""
    _show(result := api.verify(head=head, workspace=_where), as_json, "verified")
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def note(
    entry: Name,
    text: str,
    author: str | None = None,
    correction: Annotated[bool, Option("--correction", help="It corrects the frozen text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a dated remark to an entry."""
    _show(api.note(entry, text, author=author, correction=correction, workspace=_where), as_json, "noted")


@app.command()
def withdraw(entry: Name, reason: Annotated[str, Argument()] = "No reason given.", as_json: AsJson = False) -> None:
    """Abandon an entry. Its record stays."""
    _show(api.withdraw(entry, reason, workspace=_where), as_json, "withdrawn")


@app.command()
def promote(entry: Name, as_json: AsJson = False) -> None:
    """Make a confirmed edit the next champion of its base."""
    _show(api.promote(entry, workspace=_where), as_json, "promoted")


@app.command()
def power(
    entry: Annotated[str | None, Argument(metavar="[ENTRY]", autocompletion=_entry_names)] = None,
    tasks: int | None = None,
    disagreement: Annotated[str | None, Option(help="The share of tasks on which identical arms differ.")] = None,
    gain: Annotated[str | None, Option(help="A share of the tasks: how many would it take to find?")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what the rules can detect."""
    _show(
        api.power(entry, tasks=tasks, disagreement=_share(disagreement), gain=_share(gain), workspace=_where),
        as_json,
        "powers",
    )


@app.command()
def export(
    entry: Name,
    out: Annotated[Path, Option(help="A new folder for PEFT, or a new file for GGUF.")],
    format_: Annotated[Format | None, Option("--format", help="gguf if OUT ends so, or else peft.")] = None,
    merged: Annotated[bool, Option("--merged", help="A whole model, with the edit added to its weights.")] = False,
    arm: str = "edit",
    alone: Annotated[bool, Option("--alone", help="Leave out the champions beneath it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Hand an adapter or a whole model on, with its model card."""
    chosen = format_ or (Format.gguf if out.suffix == ".gguf" else Format.peft)
    _show(
        api.export(entry, out, format=chosen.value, merged=merged, arm=arm, alone=alone, workspace=_where),
        as_json,
        "exported",
    )


@app.command()
def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of entry.toml."""
    from editledger.experiments.registry import entry_schema

    print(json.dumps(entry_schema(), indent=None if as_json else 2))


def _skip_the_last_collection() -> None:
    """Searching torch's and transformers' objects for cycles at the exit takes most of a second."""
    # An author's code may leave a file open, which only the collection at the exit would flush.
    atexit.register(lambda: None if any_loaded() else gc.freeze())


def main() -> None:
    _skip_the_last_collection()
    own_process()
    try:
        app()
    except LedgerError as error:
        _fail(str(error), error.exit_status)
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        _fail(f"{error.strerror}: {error.filename}. Name another path.", 2)
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        _fail(f"{cause}. Mend that, and repeat the command.", 1)
    except SystemExit as stop:
        if stop.code == 130:
            _fail("Interrupted. What was finished is kept, and the same command resumes from there.", 130)
        if stop.code == 2 and stop.__context__ and "--json" in sys.argv:
            misuse: Any = stop.__context__  # it is on standard error already
            print(json.dumps({"error": misuse.format_message(), "status": 2}))
        raise
    except Exception as error:
        if "--json" in sys.argv:
            print(json.dumps({"error": f"A fault in editledger. {type(error).__name__}: {error}", "status": 1}))
        raise


def _fail(message: str, status: int) -> None:
    from editledger.pages.blocks import visible

    print(f"editledger: {visible(message)}", file=sys.stderr)
    if "--json" in sys.argv:
        with suppress(OSError):
            print(json.dumps({"error": message, "status": status}))
    sys.exit(status)
