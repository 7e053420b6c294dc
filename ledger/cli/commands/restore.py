import shlex

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.files.snapshots import RestoreReport
from ledger.values.display import one_line

_LISTED = 50


def print_restore(report: RestoreReport, task: str, *, preview: bool = False) -> None:
    groups = {"added": report.added, "changed": report.changed, "deleted": report.deleted}
    unsaved = set(report.unsaved)
    for change, paths in groups.items():
        for path in paths if preview or len(paths) <= _LISTED else ():
            say(f"{change:8}{one_line(path, 1024)}{' (has unsaved edits)' * (path in unsaved)}")
    for path, reason in report.blocked.items():
        say(f"blocked {one_line(path, 1024)} (what is there stays: {reason})")
    counts = ", ".join(f"{len(paths):,} {change}" for change, paths in groups.items())
    say(f"{'Would restore' if preview else 'Restored'} {report.node_id} into {report.directory}: {counts}")
    if report.undo:
        say(f"To undo: {shlex.join(['nodeledger', 'restore', task, report.undo, report.directory])}")


@click.command("restore")
@click.argument("task")
@click.argument("node", metavar="ID")
@click.argument("directory", metavar="DIR")
@click.option("-n", "--preview", "--dry-run", is_flag=True, help="Only list what would change.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, node: str, directory: str, preview: bool, as_json: bool) -> int:
    """Give a directory a node's files.

    Unknown and ignored files stay, and unsaved edits go into a node first. Exits 1 if a path is blocked.
    """
    trace = await led.find_trace(task)
    report = await trace.restore(node, directory, preview=preview)
    if as_json:
        say_json(report)
    else:
        print_restore(report, trace.task_id, preview=preview)
    return int(bool(report.blocked))
