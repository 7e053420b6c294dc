import asyncio
from contextlib import aclosing

import click

from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, open_ledger
from ledger.maintenance.copying import CopyReport


@click.command("copy")
@click.argument("source")
@click.argument("destination")
@click.option("--blobs", metavar="URL", help="An empty directory or s3://bucket/prefix for the copy's packs.")
@click.option("--hand-over", is_flag=True, help="Make DESTINATION the ledger that is written, and stop SOURCE.")
@json_option
def command(source: str, destination: str, blobs: str | None, hand_over: bool, as_json: bool) -> None:
    """Copy a ledger, even one in use, to a directory or a postgresql:// URL.

    The copy has the same root hash. Run the command again to resume it, or to bring it up to date.
    One key must not sign two histories, so only one of the two can be written: SOURCE, unless you hand over.
    """

    async def run() -> CopyReport:
        async with aclosing(await open_ledger(url=source)) as led:
            with progress_bar("Copying") as progress:
                return await led.copy_to(destination, blobs=blobs, hand_over=hand_over, progress=progress)

    report = asyncio.run(run())
    if as_json:
        return say_json(report)
    say(f"The copy has {report.events:,} events and {report.packs:,} packs. Its root hash is {report.root}.")
    if report.handed_over:
        say("Write to the destination from now on: the source refuses writes. Other hosts need NODELEDGER_KEY,")
        say("which `nodeledger keys export` prints.")
    else:
        say("It can be read and verified. To move the ledger there, run this again with --hand-over.")
    return None
