import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_bytes, say_json
from ledger.cli.support import json_option, with_ledger


@click.command("prove")
@click.argument("node")
@json_option
@with_ledger()
async def command(led: Ledger, node: str, as_json: bool) -> None:
    """Print a C2SP tlog-proof that NODE, a UUID or TASK:ID, is in the log."""
    proof = await led.prove(node)
    say_json({"proof": proof}) if as_json else say_bytes(proof.encode())
