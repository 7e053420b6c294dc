import click

from ledger.api.ledger import Ledger
from ledger.cli.support import with_ledger
from ledger.errors import IntegrityError


@click.command("shell")
@click.argument("task")
@with_ledger()
async def command(led: Ledger, task: str) -> int:
    """Explore a task at a prompt, with /trace and completion."""
    from ledger.display.shell import run_shell

    failure = await run_shell(await led.find_trace(task))
    return 0 if failure is None else 1 if isinstance(failure, IntegrityError) else 2
