from typing import TextIO

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, note_file, with_ledger
from ledger.values.display import counted


@click.command("bundle")
@click.argument("tasks", nargs=-1, required=True, metavar="TASK...")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The zip file to write.")
@click.option("--no-lineage", is_flag=True, help="Leave out the nodes of other tasks that these use.")
@click.option("--checkpoint", type=note_file, help="Also prove that the log extends this checkpoint.")
@json_option
@with_ledger()
async def command(
    led: Ledger, tasks: tuple[str, ...], output: str, no_lineage: bool, checkpoint: TextIO | None, as_json: bool
) -> None:
    """Write a task's events, values, files and proofs to one file that can be verified offline."""
    made = await led.bundle(tasks, output, lineage=not no_lineage, checkpoint=checkpoint.read() if checkpoint else None)
    if as_json:
        say_json(made)
        return
    say(f"Wrote {output}: {made.events:,} events of {', '.join(made.tasks)}, and {made.blobs:,} blobs.")
    if made.lineage_nodes:
        say(f"It discloses {counted(made.lineage_nodes, 'used node')} of other tasks.")
    say(f"Check it with `nodeledger verify FILE --key VKEY`. Send the key by another route:\n{made.key}")
