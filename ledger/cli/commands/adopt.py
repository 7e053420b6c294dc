import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger


@click.command("adopt")
@json_option
@with_ledger()
async def command(led: Ledger, as_json: bool) -> None:
    """Carry on a copy, a restored backup, or a ledger whose key is lost.

    It gets a new origin and key, and `verify` reports the adoption from then on.
    """
    key = await led.adopt()
    say_json({"key": key}) if as_json else say(f"Adopted. The verifier key is now {key}")
