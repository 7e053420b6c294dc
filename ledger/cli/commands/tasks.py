import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table
from ledger.cli.support import json_option, with_ledger


@click.command("tasks")
@click.argument("prefix", default="")
@click.option("--limit", type=int, default=0, metavar="N", help="Only the N newest.")
@json_option
@with_ledger()
async def command(led: Ledger, prefix: str, limit: int, as_json: bool) -> None:
    """List the tasks, oldest first."""
    tasks = await led.tasks(prefix, limit=limit)
    if as_json:
        say_json(tasks)
    elif not tasks:
        say("No tasks.")
    else:
        say_table(
            ("TASK", "NODES", "CURRENT", "FAULTS", "TOKENS", "AGENT", "UPDATED"),
            (
                (t.task_id, t.nodes, t.current_node, t.faults or "", t.tokens or "", t.agent, local_time(t.updated_at))
                for t in tasks
            ),
        )
