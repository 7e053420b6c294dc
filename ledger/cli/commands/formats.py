"""Subcommands that read and write other tools' formats."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from ledger.api.ledger import Ledger
from ledger.api.usage import ROW_FORMATS
from ledger.cli.filters import filter_options
from ledger.cli.output import progress_bar, say, say_bytes, say_json, warn
from ledger.cli.support import json_option, open_ledger, run_async, with_ledger
from ledger.formats import EXPORT_FORMATS
from ledger.search.filters import Filters
from ledger.values.display import counted

if TYPE_CHECKING:
    from ledger.formats.importing import FileReport


def _import_summary(report: "FileReport") -> str:
    if report.skipped:
        return f"{report.source}: skipped, {report.reason}"
    tasks = f"task {report.tasks[0]}" if len(report.tasks) == 1 else counted(len(report.tasks), "task")
    if not (report.added or report.updated or report.new_tasks):
        return f"{report.source} ({report.format}): nothing new for {tasks}"
    updated = f", updated {report.updated:,}" if report.updated else ""
    added = f"{counted(report.added, 'node')} ({counted(report.tool_calls, 'tool call')})"
    return f"{report.source} ({report.format}): added {added} to {tasks}{updated}"


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True))
@json_option
@with_ledger(create=True)
async def import_command(led: Ledger, files: tuple[str, ...], as_json: bool) -> int:
    """Import other tools' runs from files, folders or - (standard input).

    Recognises ATIF, Claude Code, Codex, Gemini CLI, Cursor, SWE-agent, mini-swe-agent, OpenHands, OpenAI and
    Anthropic messages, tau-bench, OTLP, Tempo and Jaeger JSON, and AKG task folders. Files may be compressed with
    zstd. What a folder holds besides is listed as skipped. Importing again adds only what is new.
    """
    from ledger.formats.importing import ImportFailedError

    with progress_bar("Importing") as progress:
        try:
            reports = await led.import_files(*files, progress=progress)
        except ImportFailedError as error:
            reports = error.reports
    for report in reports:
        if not as_json and (report.tasks or not report.error):
            say(_import_summary(report))
        for warning in report.warnings:
            warn(f"warning: {report.source}: {warning}")
        if report.error:
            warn(f"error: {report.source}: {report.error}")
    if as_json:
        say_json(reports)
    return 2 if any(report.error for report in reports) else 0


@click.command("export")
@click.argument("name_of_task", metavar="[TASK]", required=False)
@click.option(
    "-f",
    "--format",
    required=True,
    type=click.Choice([*EXPORT_FORMATS, "dot", *ROW_FORMATS], case_sensitive=False),
)
@click.option("-o", "--output", metavar="OUT", default="-", help="A file, or a folder for akg. [default: print it]")
@click.option("--at", metavar="ID", help="The node to end at, in place of the current one.")
@click.option("--values", is_flag=True, help="For csv and rows: add each node's input and output.")
@click.option("--text", help="For csv and rows, as are the filters below: words that a node must hold.")
@filter_options
@json_option
@with_ledger()
async def export_command(
    led: Ledger, name_of_task: str | None, format: str, output: str, at: str | None, as_json: bool, **chosen: Any
) -> None:
    """Write a task in another tool's format, or the nodes of many as flat rows. Masked text stays masked.

    csv and rows (JSON Lines) take the filters of `search`, and need no TASK.
    """
    from ledger.formats.exporting import export_text, write_text

    format, task = "graphviz" if format == "dot" else format, name_of_task or chosen["task"]
    if format in ROW_FORMATS and at is None:
        text, values = chosen.pop("text"), chosen.pop("values")
        parts = led.row_lines(format, text, values, cast(Filters, chosen | {"task": task}))
    elif format in ROW_FORMATS:
        raise click.UsageError(f"--at does not go with {format}.")
    elif task is None or any(value not in (None, False) for name, value in chosen.items() if name != "task"):
        raise click.UsageError(f"{format} takes one TASK and no filters. For many tasks, use -f rows or -f csv.")
    else:
        parts = export_text(led.storage, task, format, at)
    if output == "-":
        async for part in parts:
            say_bytes(part.encode())
        return
    await (led.export_to(task, format, output, at=at) if format == "akg" else write_text(parts, Path(output)))
    say_json({"format": format, "output": output}) if as_json else say(f"Wrote {output}")


@click.command("migrate")
@click.argument("database", type=click.Path(exists=True, dir_okay=False))
@json_option
@run_async
async def migrate_command(database: str, as_json: bool) -> None:
    """Copy the threads of a LangGraph SqliteSaver database in. Running it again adds only what is new."""
    # Imported before the ledger is made, in case the extra is missing.
    from ledger.integrations.langgraph import LedgerSaver, migrate

    async with open_ledger(create=True) as led:
        with progress_bar("Copying") as progress:
            done = migrate(database, LedgerSaver(led), progress=progress)
    if as_json:
        say_json(asdict(done))
    else:
        say(f"added {done.checkpoints:,} checkpoints and {done.writes:,} writes to {done.threads:,} threads")
        if done.present:
            say(f"{done.present:,} checkpoints were there already")
