from dataclasses import asdict
from importlib import import_module

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, with_ledger


@click.command("migrate")
@click.argument("database", type=click.Path(exists=True, dir_okay=False))
@json_option
def command(database: str, as_json: bool) -> None:
    """Copy the threads of a LangGraph SqliteSaver database in. Running it again adds only what is new."""
    import_module("ledger.integrations.langgraph")  # Before the ledger is made, in case the extra is missing.
    _migrate(database=database, as_json=as_json)


@with_ledger(create=True)
async def _migrate(led: Ledger, database: str, as_json: bool) -> None:
    from ledger.integrations.langgraph import LedgerSaver, migrate

    with progress_bar("Copying") as progress:
        done = migrate(database, LedgerSaver(led), progress=progress)
    if as_json:
        say_json(asdict(done))
    else:
        say(f"added {done.checkpoints:,} checkpoints and {done.writes:,} writes to {done.threads:,} threads")
        if done.present:
            say(f"{done.present:,} checkpoints were there already")
