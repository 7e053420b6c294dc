"""Subcommands for the witnesses that cosign the ledger's checkpoints."""

from collections.abc import Sequence

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, warn
from ledger.cli.support import json_option, with_ledger
from ledger.errors import InvalidInputError
from ledger.values.display import counted
from ledger.verify.witnesses.roster import Witness

_NONE = "The ledger has no witness. Name one with `nodeledger witness add URL --key VKEY`."


def _say_witnesses(witnesses: Sequence[Witness]) -> None:
    for witness in witnesses:  # A table would cut the keys short.
        cosigned = (
            f"{counted(witness.events, 'event')} at {local_time(witness.time)}" if witness.time else "nothing yet"
        )
        say(f"{witness.url} has cosigned {cosigned}\n  {witness.key}")


@click.group("witness")
def witness_command() -> None:
    """Have third parties cosign the log, so that not even the key's holder can rewrite it unnoticed."""


@witness_command.command("add")
@click.argument("url")
@click.option("--key", required=True, metavar="VKEY", help="The witness's verifier key, from its operator.")
@json_option
@with_ledger()
async def add_witness(led: Ledger, url: str, key: str, as_json: bool) -> None:
    """Name the C2SP witness at URL. Its operator needs the output of `keys show`."""
    added = await led.add_witness(url, key=key)
    next_step = "`nodeledger serve` sends it checkpoints by itself; `nodeledger witness sync` sends one now."
    say_json(added) if as_json else say(f"Added {added.url}. {next_step}")


@witness_command.command("remove")
@click.argument("witness")
@json_option
@with_ledger()
async def remove_witness(led: Ledger, witness: str, as_json: bool) -> None:
    """Stop sending checkpoints to WITNESS, which is a URL or a key."""
    removed = await led.remove_witness(witness)
    say_json(removed) if as_json else say(f"Removed {', '.join(each.key for each in removed)}.")


@witness_command.command("list")
@json_option
@with_ledger()
async def list_witnesses(led: Ledger, as_json: bool) -> None:
    """List the witnesses, with how many events each has cosigned, and when."""
    witnesses = await led.witnesses()
    if as_json:
        say_json(witnesses)
    else:
        _say_witnesses(witnesses) if witnesses else say(_NONE)


@witness_command.command("sync")
@json_option
@with_ledger()
async def sync_witnesses(led: Ledger, as_json: bool) -> int:
    """Have each witness cosign the newest checkpoint. Exits with 1 if one does not."""
    if not (witnesses := await led.sync_witnesses()):
        raise InvalidInputError(_NONE)
    say_json(witnesses) if as_json else _say_witnesses(witnesses)
    for witness in witnesses:
        if witness.error:
            warn(f"error: {witness.url} did not cosign: {witness.error}")
    return int(any(witness.error for witness in witnesses))
