import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.values.display import counted


@click.command("retention")
@click.argument("period", required=False)
@json_option
@with_ledger()
async def command(led: Ledger, period: str | None, as_json: bool) -> None:
    """Show or set how long tasks are kept after their last event: such as 90d, or `off`.

    The policy is recorded in the log. `compact` applies it.
    """
    kept = await (led.retention() if period is None else led.set_retention(None if period == "off" else period))
    if as_json:
        say_json({"seconds": kept and int(kept.total_seconds())})
    elif kept is None:
        say("Tasks are kept for good.")
    else:
        seconds = int(kept.total_seconds())
        size, unit = next(pair for pair in ((86400, "day"), (3600, "hour"), (1, "second")) if seconds % pair[0] == 0)
        say(f"`compact` erases each task that has had no event for {counted(seconds // size, unit)}.")
