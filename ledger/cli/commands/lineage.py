import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, warn
from ledger.cli.support import json_option, with_ledger


@click.command("lineage")
@click.argument("node")
@click.option("--down", is_flag=True, help="Show what came of it: callees, and consumers of its output.")
@click.option("-n", "--depth", type=int, metavar="DEPTH", help="Stop this many edges away.")
@click.option("--limit", type=int, default=200, metavar="N", show_default=True, help="The N nearest nodes; 0 is all.")
@json_option
@with_ledger()
async def command(led: Ledger, node: str, down: bool, depth: int | None, limit: int, as_json: bool) -> None:
    """Show the callers and data behind NODE, a UUID or TASK:ID."""
    from ledger.lineage.wording import lineage_lines

    lineage = await led.lineage(node, down=down, depth=depth, limit=limit)
    if as_json:
        say_json(lineage)
        return
    say("\n".join(lineage_lines(lineage)))
    if lineage.truncated:
        warn("There is more: raise -n or --limit.")
