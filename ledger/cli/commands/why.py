import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger


@click.command("why")
@click.argument("node")
@click.option("--against", metavar="NODE", help="The same node of a good run: find the first node that differs.")
@json_option
@with_ledger()
async def command(led: Ledger, node: str, against: str | None, as_json: bool) -> None:
    """Find where a failure began. NODE is a UUID, TASK:ID, or a task for its current node."""
    from ledger.lineage.wording import explanation_lines

    explanation = await led.why(node, against=against)
    say_json(explanation) if as_json else say("\n".join(explanation_lines(explanation)))
