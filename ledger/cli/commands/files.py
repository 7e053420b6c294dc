"""Subcommands that record, restore and compare the files of a task's nodes."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_bytes, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger
from ledger.errors import InvalidInputError, TraceNotInitializedError
from ledger.tasks.models import ResumeInfo
from ledger.values.display import counted, one_line

if TYPE_CHECKING:
    from ledger.files.authors import BlameLine, FileVersion
    from ledger.files.snapshots import RestoreReport
    from ledger.search.checkout_blame import CheckoutLine

_MOST_PATHS = 50


@click.command("snapshot")
@click.argument("task")
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.option("--parent", metavar="ID", help="Add it under this node instead of the current one.")
@click.option("-m", "--message", help="A note to keep with it.")
@click.option("--new", is_flag=True, help="Start a task of this id, even if another's begins with it.")
@json_option
@with_ledger(create=True)
async def snapshot_command(
    led: Ledger, task: str, directory: str, parent: str | None, message: str | None, new: bool, as_json: bool
) -> None:
    """Add a node that holds a directory's files. A TASK that matches none starts a task."""
    try:
        trace = await (led.trace(task, exist_ok=False) if new else led.find_trace(task))
    except TraceNotInitializedError:
        if parent not in (None, "root"):
            raise
        trace = await led.trace(task)
    if trace.task_id != task and trace.task_id.startswith(task):
        if task[-1:].isdigit() and trace.task_id.removeprefix(task).isdigit():  # Such as run-1 for run-12.
            raise InvalidInputError(
                f"{task} could be a new task or the start of {trace.task_id}: pass --new, or give the whole id"
            )
        warn(f"note: {task} stands for the task {trace.task_id}. To start a task called {task}, pass --new.")
    node = await trace.get_node(await trace.snapshot(directory, parent=parent, message=message))
    if as_json:
        say_json({"task_id": node.task_id, "node_id": node.node_id, "id": node.id, **node.result})
        return
    say(f"{one_line(node.task_id)} {node.node_id}: {counted(node.result['files'], 'file')}")
    for item in node.result["skipped"]:
        if item["reason"] not in ("ignored", "git", "ledger"):
            hint = "; name it in .traceconfig to include it" if item["reason"] in ("too large", "generated") else ""
            say(f"  skipped {one_line(item['path'], 1024)} ({item['reason']}{hint})")
    if skipped := node.result["skipped_count"]:
        say(f"  {skipped:,} skipped in all; --json lists them")


def _say_restore(report: "RestoreReport", task: str, *, preview: bool = False) -> None:
    groups = {"added": report.added, "changed": report.changed, "deleted": report.deleted}
    unsaved = set(report.unsaved)
    for change, paths in groups.items():
        for path in paths if preview or len(paths) <= _MOST_PATHS else ():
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
async def restore_command(led: Ledger, task: str, node: str, directory: str, preview: bool, as_json: bool) -> int:
    """Give a directory a node's files.

    Unknown and ignored files stay, and unsaved edits go into a node first. Exits 1 if a path is blocked.
    """
    trace = await led.find_trace(task)
    report = await trace.restore(node, directory, preview=preview)
    if as_json:
        say_json(report)
    else:
        _say_restore(report, trace.task_id, preview=preview)
    return int(bool(report.blocked))


@click.command("resume")
@click.argument("task")
@click.option("--at", metavar="ID", help="A node other than the current one. Nothing is moved.")
@click.option("--into", metavar="DIR", help="Also restore the node's files into this directory.")
@json_option
@with_ledger()
async def resume_command(led: Ledger, task: str, at: str | None, into: str | None, as_json: bool) -> int:
    """Show what is needed to carry on from a node. --json has every value in full."""
    trace = await led.find_trace(task)
    info = await trace.get_resume_info(at)
    report = None if into is None else await trace.restore(info["current_node"], into)
    if as_json:
        say_json({**info, "restored": report} if report else info)
    else:
        _say_resume_info(info)
        if report:
            say()
            _say_restore(report, trace.task_id)
    return int(bool(report and report.blocked))


def _say_resume_info(info: ResumeInfo) -> None:
    history = info["action_history"]
    say(f"{one_line(info['task_id'])} at {info['current_node']}: {len(history)} actions from the root\n")
    say_table(
        ("ACTION", "NAME", "ARGUMENTS", "RESULT"),
        (
            (a.action_id, a.tool_name, one_line(a.arguments), "" if a.result is None else one_line(a.result))
            for a in history
        ),
    )
    for heading, value in (("State", info["state_snapshot"]), ("Thinking", info["thinking"])):
        if value is not None:
            say(f"\n{heading}: {one_line(value, 400)}")
    for tool in info["pending_tools"]:
        call = " ".join(one_line(part) for part in (tool.tool_name, tool.arguments, tool.tool_call_id))
        say(f"\nPending, outcome unknown: {call}")
    if info["overlapped"]:
        say("\nOther calls were running at this node, so its files may include part of their work.")


@click.command("diff")
@click.argument("task")
@click.argument("a")
@click.argument("b", required=False)
@click.option("--names", is_flag=True, help="Only list the files that differ.")
@json_option
@with_ledger()
async def diff_command(led: Ledger, task: str, a: str, b: str | None, names: bool, as_json: bool) -> None:
    """Print the patch from node A's files to node B's, for `git apply`.

    With A alone, print the changes that it made. Credentials stay masked.
    """
    from ledger.files.comparing import changed_files, diff_sections

    trace = await led.find_trace(task)
    old, new = (None, a) if b is None else (a, b)
    if as_json:
        files = await changed_files(trace.task, old, new)
        say_json({"files": files} if names else {"files": files, "patch": await trace.diff_nodes(a, b)})
    elif names:
        for item in await changed_files(trace.task, old, new):
            paths = " -> ".join(one_line(item[key], 1024) for key in ("old_path", "path") if key in item)
            say(f"{item['change']:9}{paths}")
    else:
        async for section in diff_sections(trace.task, old, new):
            say_bytes(section.encode())


@click.command("merge")
@click.argument("task")
@click.argument("a")
@click.argument("b")
@click.option("--ours", is_flag=True, help="Settle each conflict for A.")
@click.option("--theirs", is_flag=True, help="Settle each conflict for B.")
@json_option
@with_ledger()
async def merge_command(led: Ledger, task: str, a: str, b: str, ours: bool, theirs: bool, as_json: bool) -> int:
    """Add a child of node A that also has node B's file changes. Exits 1 if they conflict."""
    if ours and theirs:
        raise click.UsageError("give --ours or --theirs, not both")
    trace = await led.find_trace(task)
    label = await trace.merge_nodes(a, b, strategy="ours" if ours else "theirs" if theirs else None)
    node = await trace.get_node(label)
    if as_json:
        say_json(
            {"task_id": node.task_id, "node_id": node.node_id, "id": node.id, "status": node.status, **node.result}
        )
    else:
        say(f"{node.node_id}: merged {node.merged_from} into {node.parent_id}, from {node.result['base']}")
        for path, kind in node.result["conflict_kinds"].items():
            say(f"  conflict ({kind}): {one_line(path, 1024)}")
    return int(node.status == "conflict")


@click.command("blame")
@click.argument("first", metavar="[TASK]")
@click.argument("second", metavar="PATH", required=False)
@click.option("--at", metavar="ID", help="With TASK: a node other than the current one.")
@click.option("--history", is_flag=True, help="With TASK: list the nodes that changed the file instead.")
@json_option
@with_ledger()
async def blame_command(
    led: Ledger, first: str, second: str | None, at: str | None, history: bool, as_json: bool
) -> None:
    """Show the call and the model that wrote each line of a file.

    PATH alone is a file on disk, and is looked for in all tasks. After a TASK, it starts at that task's workspace.
    """
    from rich.cells import cell_len, set_cell_size

    items: Sequence[BlameLine | CheckoutLine | FileVersion]
    if second is None and (at or history):
        raise click.UsageError("--at and --history need a task: nodeledger blame TASK PATH")
    if second is None:
        items = await led.blame(first)
    else:
        trace = await led.find_trace(first)
        items = await (trace.file_history if history else trace.blame_file)(
            at or await trace.get_current_node(), second
        )
    if as_json:
        say_json(items)
        return
    rows = [_blame_row(item, len(str(len(items)))) for item in items]
    width = max(map(cell_len, {author for author, _ in rows}), default=0)
    for author, text in rows:
        say(f"{set_cell_size(author, width)}  {text}")
    if any(item.overlapped for item in items):
        say("\n* Other calls were running at this node, so one of them may have made the change.")


def _blame_row(item: "BlameLine | CheckoutLine | FileVersion", digits: int) -> tuple[str, str]:
    from ledger.files.authors import FileVersion

    task = getattr(item, "task_id", None)
    node = f"{one_line(task, 64) + ':' if task else ''}{item.node_id or '-'}{'*' * item.overlapped}"
    parts = [node, *(one_line(part, 32) for part in (item.action, item.agent, item.model) if part)]
    if isinstance(item, FileVersion):
        return " ".join(parts), f"{item.change:9}{one_line(item.path, 1024)}"
    if item.model_node_id not in (None, item.node_id):
        parts.append(f"(from {item.model_node_id})")
    if item.touched_by:
        parts.append(f"(touched by {one_line(item.touched_by, 80)})")
    return " ".join(parts), f"{item.line:{digits}}  {item.text}"
