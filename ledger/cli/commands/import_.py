import click

from ledger.api.ledger import Ledger
from ledger.cli.output import progress_bar, say, say_json, warn
from ledger.cli.support import json_option, with_ledger
from ledger.formats.importing import FileReport, ImportFailedError
from ledger.values.display import counted


def _summary(report: FileReport) -> str:
    if report.skipped:
        return f"{report.source}: skipped, not in a known format"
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
async def command(led: Ledger, files: tuple[str, ...], as_json: bool) -> int:
    """Import other tools' runs from files, folders or - (standard input).

    Recognises ATIF, Claude Code, Codex, SWE-agent, mini-swe-agent, OpenHands, OpenAI and Anthropic messages,
    tau-bench, OTLP, Tempo and Jaeger JSON, and AKG task folders. Importing again adds only what is new.
    """
    with progress_bar("Importing") as progress:
        try:
            reports = await led.import_files(*files, progress=progress)
        except ImportFailedError as error:
            reports = error.reports
    for report in reports:
        if not as_json and (report.tasks or not report.error):
            say(_summary(report))
        for warning in report.warnings:
            warn(f"warning: {report.source}: {warning}")
        if report.error:
            warn(f"error: {report.source}: {report.error}")
    if as_json:
        say_json(reports)
    return 2 if any(report.error for report in reports) else 0
