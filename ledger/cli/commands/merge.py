import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.values.display import one_line


@click.command("merge")
@click.argument("task")
@click.argument("a")
@click.argument("b")
@click.option("--ours", is_flag=True, help="Settle each conflict for A.")
@click.option("--theirs", is_flag=True, help="Settle each conflict for B.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, a: str, b: str, ours: bool, theirs: bool, as_json: bool) -> int:
    """Add a child of node A that also has node B's file changes. Exits 1 if they conflict."""
    if ours and theirs:
        raise click.UsageError("give --ours or --theirs, not both")
    trace = await led.find_trace(task)
    node = await trace.get_node(
        await trace.merge_nodes(a, b, strategy="ours" if ours else "theirs" if theirs else None)
    )
    if as_json:
        say_json(
            {"task_id": node.task_id, "node_id": node.node_id, "id": node.id, "status": node.status, **node.result}
        )
    else:
        say(f"{node.node_id}: merged {node.merged_from} into {node.parent_id}, from {node.result['base']}")
        for path, kind in node.result["conflict_kinds"].items():
            say(f"  conflict ({kind}): {one_line(path, 1024)}")
    return int(node.status == "conflict")
