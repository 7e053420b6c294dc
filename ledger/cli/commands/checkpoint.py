from base64 import b64encode
from typing import TextIO

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_bytes, say_json
from ledger.cli.support import json_option, note_file, with_ledger
from ledger.log.signed_notes import unchecked_checkpoint


@click.command("checkpoint")
@click.option("--since", type=note_file, help="Print a proof that the log extends this earlier checkpoint.")
@json_option
@with_ledger()
async def command(led: Ledger, since: TextIO | None, as_json: bool) -> None:
    """Print the newest signed checkpoint, to keep elsewhere."""
    if since:
        proof = await led.prove_consistency(since.read())
        say_json({"proof": proof}) if as_json else say_bytes(proof.encode())
        return
    note = await led.checkpoint()
    if as_json:
        origin, size, root = unchecked_checkpoint(note)
        say_json({"origin": origin, "size": size, "root": b64encode(root).decode(), "note": note})
    else:
        say_bytes(note.encode())
