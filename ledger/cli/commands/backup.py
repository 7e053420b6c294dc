import asyncio

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, ledger_url, with_ledger
from ledger.maintenance.backup import KEY_FILE


@with_ledger()
async def _back_up(led: Ledger, directory: str, include_key: bool, verify: bool, as_json: bool) -> None:
    with progress_bar("Backing up") as progress:
        backup = await led.backup(directory, include_key=include_key, verify=verify, progress=progress)
    if as_json:
        return say_json(backup)
    say(f"Backed up {backup.events:,} events to {backup.path}{', and verified them' * backup.verified}.")
    if backup.includes_key:
        say(f"It INCLUDES the key, in {KEY_FILE}: whoever has the backup can unmask it and sign as this ledger.")
    else:
        say("It does NOT include the key. Keep the output of `nodeledger keys export` elsewhere, or add --include-key.")
    return None


@click.command("backup")
@click.argument("directory")
@click.option("--include-key", is_flag=True, help="Also store the secret key in the backup.")
@click.option("--verify/--no-verify", default=True, help="Verify the backup afterwards. [default: verify]")
@click.option("--restore", is_flag=True, help="Go the other way: make the ledger from the backup in DIRECTORY.")
@json_option
def command(directory: str, include_key: bool, verify: bool, restore: bool, as_json: bool) -> None:
    """Back up the ledger to DIRECTORY while it is in use, or update the backup there.

    With --restore, verify that backup, copy it to where --ledger says, and adopt it. It never overwrites a ledger.
    """
    if not restore:
        return _back_up(directory=directory, include_key=include_key, verify=verify, as_json=as_json)
    if include_key or not verify:
        raise click.UsageError("--restore takes neither --include-key nor --no-verify.")
    backup = asyncio.run(Ledger.restore_backup(directory, ledger_url()))
    if as_json:
        return say_json(backup)
    say(f"Restored {backup.events:,} events under a new origin, which `verify` will report.")
    say("Tasks that were erased after the backup was made are back: erase them again.")
    return None
