import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, warn
from ledger.cli.support import json_option, with_ledger
from ledger.errors import InvalidInputError, TraceNotInitializedError
from ledger.values.display import counted, one_line


@click.command("snapshot")
@click.argument("task")
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.option("--parent", metavar="ID", help="Add it under this node instead of the current one.")
@click.option("-m", "--message", help="A note to keep with it.")
@click.option("--new", is_flag=True, help="Start a task of this id, even if another's begins with it.")
@json_option
@with_ledger(create=True)
async def command(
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
        if task[-1:].isdigit() and trace.task_id.removeprefix(task).isdigit():  # As likely the next in a series.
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
