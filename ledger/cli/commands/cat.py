import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_bytes
from ledger.cli.support import with_ledger


@click.command("cat")
@click.argument("digest")
@with_ledger()
async def command(led: Ledger, digest: str) -> None:
    """Print a blob as it is stored. Its BLAKE3 is DIGEST."""
    async for part in led.cat(digest):
        say_bytes(part)
