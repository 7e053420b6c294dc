import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, warn
from ledger.cli.support import json_option, with_ledger


def _say_key(key: str, as_json: bool) -> None:
    say_json({"key": key}) if as_json else say(key)


@click.group("keys")
def command() -> None:
    """Show, export or rotate the ledger's key."""


@command.command()
@json_option
@with_ledger()
async def show(led: Ledger, as_json: bool) -> None:
    """Print the public verifier key."""
    _say_key(await led.verifier_key(), as_json)


@command.command()
@json_option
@with_ledger()
async def export(led: Ledger, as_json: bool) -> None:
    """Print the secret, as NODELEDGER_KEY takes it."""
    _say_key(await led.export_key(), as_json)


@command.command()
@json_option
@with_ledger()
async def rotate(led: Ledger, as_json: bool) -> None:
    """Change the signing key. Both keys sign the change, so the first key still verifies the ledger."""
    _say_key(await led.rotate_key(), as_json)
    warn("Wherever NODELEDGER_KEY is set, replace it with the output of `nodeledger keys export`.")
