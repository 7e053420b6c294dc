import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table
from ledger.cli.support import json_option, with_ledger
from ledger.inputs import parse_pairs
from ledger.maintenance import Hold


def _subject(hold: Hold) -> str:
    return f"task {hold.task_id or hold.task}" if hold.task else f"baggage {', '.join(hold.baggage_keys)}"


@click.command("hold")
@click.option("--task", help="Hold a task: its id, or a unique prefix of it.")
@click.option("--baggage", multiple=True, metavar="K=V", help="Hold every task with this value, now or later.")
@click.option("--reason", default="", help="It stays in the log for good: name a case, not a person.")
@click.option("--release", metavar="HOLD", help="End the hold with this id.")
@click.option("--all", "released", is_flag=True, help="Also list the holds that have ended.")
@json_option
@with_ledger()
async def command(
    led: Ledger,
    task: str | None,
    baggage: tuple[str, ...],
    reason: str,
    release: str | None,
    released: bool,
    as_json: bool,
) -> None:
    """Place, release or list legal holds, which keep tasks from `erase` and from retention."""
    placing, values = task is not None or bool(baggage) or bool(reason), parse_pairs(baggage, "--baggage")
    if placing and release is not None:
        raise click.UsageError("Place or release one hold at a time.")
    if release is not None:
        hold = await led.release_hold(release)
        say_json(hold) if as_json else say(f"Released hold {hold.id} on {_subject(hold)}.")
    elif placing:
        hold = await led.hold(task, baggage=values or None, reason=reason)
        say_json(hold) if as_json else say(f"Placed hold {hold.id} on {_subject(hold)}.")
    elif as_json:
        say_json(await led.holds(released=released))
    elif holds := await led.holds(released=released):
        say_table(
            ("HOLD", "ON", "REASON", "PLACED", "RELEASED" if released else ""),
            (
                (h.id, _subject(h), h.reason, local_time(h.placed_at), h.released_at and local_time(h.released_at))
                for h in holds
            ),
        )
    else:
        say("No holds.")
