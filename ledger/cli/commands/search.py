from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table, warn
from ledger.cli.support import json_option, pairs, with_ledger
from ledger.log.events import KINDS, STATUSES


@click.command("search")
@click.option("--task", help="A task's id, or a unique prefix of it.")
@click.option("--name", help="The name of the tool, skill or step.")
@click.option("--kind", type=click.Choice(KINDS))
@click.option("--agent")
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--version", help="The skill's declared version.")
@click.option("--fingerprint", metavar="HEX", help="Of the input or the output.")
@click.option("--since", metavar="TIME", help="Such as 2026-03-01, 2026-03-01T12:00Z or 2h.")
@click.option("--until", metavar="TIME")
@click.option("--baggage", multiple=True, metavar="K=V", help="K may be a dotted path into JSON.")
@click.option("--limit", type=int, default=50, metavar="N", show_default=True, help="The N newest; 0 is all.")
@click.option("--before", type=int, metavar="CURSOR", help="The page before this one.")
@json_option
@with_ledger()
async def command(led: Ledger, baggage: tuple[str, ...], limit: int, as_json: bool, **filters: Any) -> None:
    """Find nodes, oldest first."""
    nodes = await led.search(baggage=pairs(baggage, "--baggage"), limit=limit, **filters)
    if as_json:
        say_json(nodes)
    elif not nodes:
        say("No nodes match.")
    else:
        say_table(
            ("NODE", "NAME", "KIND", "STATUS", "AGENT", "STARTED"),
            (
                (
                    f"{n.task_id}:{n.node_id}" if n.node_id else n.id,
                    n.name,
                    n.kind,
                    n.status,
                    n.agent,
                    local_time(n.started_at),
                )
                for n in nodes
            ),
        )
        if len(nodes) == limit:
            warn(
                f"These are the newest {limit}. For earlier ones add --before {nodes[0].cursor}, or --limit 0 for all."
            )
