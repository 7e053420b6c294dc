import sys
from pathlib import Path

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, say_table, warn
from ledger.cli.support import json_option, with_ledger


@click.command("locate")
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--value", metavar="TEXT", help="Text or JSON to find, in place of FILE.")
@click.option("-i", "--loose", is_flag=True, help="Also ignore case and white space.")
@click.option("--task", help="A task's id, or a unique prefix of it.")
@click.option("--limit", type=int, default=50, metavar="N", show_default=True, help="The N newest; 0 is all.")
@json_option
@with_ledger()
async def command(
    led: Ledger, file: str | None, value: str | None, loose: bool, task: str | None, limit: int, as_json: bool
) -> None:
    """Find the nodes that produced or consumed FILE's content, whatever its JSON key order or spacing."""
    if (file is None) == (value is None):
        raise click.UsageError("Give either FILE or --value.")
    given = (value or "").encode(errors="surrogateescape")
    sought = given if file is None else sys.stdin.buffer.read() if file == "-" else Path(file)
    found = await led.locate(sought, loose=loose, task=task, limit=limit)
    if as_json:
        say_json(found)
    elif not found:
        say("No node holds it." + " To ignore case and white space, add --loose." * (not loose))
    else:
        rows = ((each.node.reference, each.node.name, each.role, each.where, each.match) for each in found)
        say_table(("NODE", "NAME", "ROLE", "WHERE", "MATCH"), rows)
        if len(found) == limit:
            warn(f"These are the newest {limit}. For all, add --limit 0.")
