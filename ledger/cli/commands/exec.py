from dataclasses import asdict

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say_json, warn
from ledger.cli.support import json_option, with_ledger


@click.command("exec")
@click.argument("task")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--workspace",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Run the command in this directory, and record what it changes there.",
)
@click.option("--name", help="The node's name. [default: the program's]")
@click.option("--agent", help="The agent to credit.")
@json_option
@with_ledger(create=True)
async def command(
    led: Ledger,
    task: str,
    words: tuple[str, ...],
    workspace: str | None,
    name: str | None,
    agent: str | None,
    as_json: bool,
) -> int:
    """Run a command, record its output, exit status and file changes, and exit with its status.

    TASK is a whole id, and a new one starts a task. With --json the command's own output is recorded and not shown.
    """
    from ledger.integrations.programs.execution import execute

    done = execute(led, task, words, workspace=workspace, name=name, agent=agent, echo=not as_json)
    if as_json:
        say_json(asdict(done))
    elif not done.started:
        warn(f"error: {done.error}")
    return done.exit_code
