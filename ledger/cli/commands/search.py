from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger
from ledger.inputs import parse_pairs
from ledger.log.events import KINDS, STATUSES


@click.command("search")
@click.argument("words", nargs=-1, metavar="[TEXT]")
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
@click.option("--scan", is_flag=True, help="Read every value, with no index, and look inside words too.")
@json_option
@with_ledger()
async def command(
    led: Ledger, words: tuple[str, ...], baggage: tuple[str, ...], limit: int, as_json: bool, **filters: Any
) -> None:
    """Find nodes, oldest first. Each word of TEXT, or '"quoted phrase"', must be in the input or the output."""
    nodes = await led.search(" ".join(words), baggage=parse_pairs(baggage, "--baggage"), limit=limit, **filters)
    if as_json:
        say_json(nodes)
    elif not nodes:
        say("No nodes match.")
    elif nodes[0].excerpt:
        say_table(("NODE", "NAME", "STATUS", "MATCH"), ((n.reference, n.name, n.status, n.excerpt) for n in nodes))
    else:
        say_table(
            ("NODE", "NAME", "KIND", "STATUS", "AGENT", "STARTED"),
            ((n.reference, n.name, n.kind, n.status, n.agent, local_time(n.started_at)) for n in nodes),
        )
    if nodes and len(nodes) == limit and not as_json:
        warn(f"These are the newest {limit}. For earlier ones add --before {nodes[0].cursor}, or --limit 0 for all.")
