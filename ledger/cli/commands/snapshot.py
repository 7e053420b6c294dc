import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.values.display import counted, one_line


@click.command("snapshot")
@click.argument("task")
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.option("--parent", metavar="ID", help="Add it under this node instead of the current one.")
@click.option("-m", "--message", help="A note to keep with it.")
@json_option
@with_ledger(create=True)
async def command(
    led: Ledger, task: str, directory: str, parent: str | None, message: str | None, as_json: bool
) -> None:
    """Add a node that holds a directory's files. TASK is a whole id, and a new one starts a task."""
    trace = await led.trace(task)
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
