import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger


@click.command("rebuild")
@json_option
@with_ledger()
async def command(led: Ledger, as_json: bool) -> None:
    """Recreate every projection from the log."""
    events = await led.rebuild()
    say_json({"events": events}) if as_json else say(f"Rebuilt the projections from {events:,} events.")
