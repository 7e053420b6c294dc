from base64 import b64encode

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_bytes, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.log.notes import unchecked_checkpoint


@click.command("checkpoint")
@json_option
@with_ledger()
async def command(led: Ledger, as_json: bool) -> None:
    """Print the newest signed checkpoint, to keep elsewhere."""
    note = await led.checkpoint()
    if as_json:
        origin, size, root = unchecked_checkpoint(note)
        say_json({"origin": origin, "size": size, "root": b64encode(root).decode(), "note": note})
    else:
        say_bytes(note.encode())
