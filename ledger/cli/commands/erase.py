import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table, warn
from ledger.cli.support import json_option, note_file, with_ledger
from ledger.errors import InvalidInputError
from ledger.inputs import parse_pairs
from ledger.maintenance import Erasure, LegalHoldError, open_receipt
from ledger.maintenance.erasure import OUT_OF_REACH
from ledger.maintenance.selection import SelectedTask
from ledger.values.display import counted

_SHOWN = 50


def say_tasks(heading: str, tasks: Sequence[SelectedTask]) -> None:
    say(heading)
    say_table(
        ("TASK", "EVENTS", "UPDATED", "UUID", "HOLDS" if tasks[0].holds else ""),
        ((t.task_id, t.events, local_time(t.updated_at), t.id, ", ".join(t.holds)) for t in tasks[:_SHOWN]),
    )
    say_rest(tasks)


def say_rest(items: Sequence[object]) -> None:
    say(f"… and {len(items) - _SHOWN:,} more; --json lists them all.\n" if len(items) > _SHOWN else "")


def _say_erasure(result: Erasure, task: str | None, receipt: Path | None) -> None:
    if result.tasks:
        verb = "Would erase" if result.dry_run else "Erased"
        say_tasks(f"{verb} {counted(len(result.tasks), 'task')}, {counted(result.events, 'event')}:", result.tasks)
    elif not result.held:
        say("No task matches.")
    if result.held:
        say_tasks(f"Kept by a legal hold, {counted(len(result.held), 'task')}:", result.held)
    if not result.tasks:
        for line in result.out_of_reach[: -len(OUT_OF_REACH)]:
            say(f"Out of reach: {line}")
        return
    if holders := result.still_held_by:
        say("Other tasks keep values or files that these also had, or used their output:")
        say_table(("TASK", "SHARED", "USES"), ((h.task_id, h.shared or "", h.uses or "") for h in holders[:_SHOWN]))
        say_rest(holders)
    say("Out of reach:")
    for line in result.out_of_reach:
        say(f"  - {line}")
    if result.dry_run:
        name = result.tasks[-1].task_id
        whole = f" and the whole id, {name}" if task and name != task and name.startswith(task) else ""
        say(f"\nNothing was erased. To erase for good, repeat this with --yes{whole}.")
        return
    if not result.purged:
        say("\nSome of their bytes are still stored, until `nodeledger compact` removes them.")
    say(f"\nThe signed receipt is in {receipt}." if receipt else f"\n{result.receipt or ''}".rstrip("\n"))


async def _say_history(led: Ledger, as_json: bool) -> None:
    records = await led.erasures()
    if as_json:
        say_json(records)
    elif not records:
        say("Nothing has been erased.")
    else:
        say_table(
            ("UUID", "EVENTS", "CAUSE", "ERASED"),
            ((r.task, r.events, r.cause, local_time(r.erased_at)) for r in records),
        )


@with_ledger()
async def _erase(
    led: Ledger,
    task: str | None,
    baggage: tuple[str, ...],
    older_than: str | None,
    yes: bool,
    defer: bool,
    receipt: Path | None,
    history: bool,
    check: str | None,
    as_json: bool,
) -> int:
    if history:
        await _say_history(led, as_json)
        return 0
    if check is not None:
        say_json(await led.check_receipt(check))
        return 0
    values = parse_pairs(baggage, "--baggage")
    if receipt and (receipt.exists() or not os.access(receipt.parent, os.W_OK)):
        raise InvalidInputError(f"--receipt needs a new file in a writable folder, not {receipt}")
    try:
        result = await led.erase(task, baggage=values or None, older_than=older_than, dry_run=not yes, defer=defer)
    except LegalHoldError as error:
        warn(f"error: {error}")
        return 1
    if receipt and result.receipt:
        receipt.write_text(result.receipt, "utf-8")
    say_json(result) if as_json else _say_erasure(result, task, receipt)
    return 1 if result.held else 0


@click.command("erase")
@click.option("--task", help="A task's whole id, or its UUID. Its earlier, replaced trees go too.")
@click.option(
    "--baggage", multiple=True, metavar="K=V", help="Tasks with this value. K may be a dotted path into JSON."
)
@click.option("--older-than", metavar="AGE", help="Tasks with no event since then, such as 30d or 2026-03-01.")
@click.option("--yes", is_flag=True, help="Erase for good. Without it, only preview.")
@click.option("--defer", is_flag=True, help="Leave the blobs to the next `compact`, which is much faster.")
@click.option("--receipt", type=click.Path(path_type=Path), metavar="FILE", help="Write the signed receipt here.")
@click.option("--list", "history", is_flag=True, help="List past erasures.")
@click.option("--check", type=note_file, help="Check a receipt, and print it.")
@click.option("--key", metavar="VKEY", help="With --check: a verifier key that you trust. No ledger is needed.")
@json_option
def command(check: TextIO | None, key: str | None, **options: Any) -> None:
    """Erase whole tasks, leaving a log that still verifies.

    A task must pass every test given. Exits with 1 if a legal hold keeps one.
    """
    selects = options["task"] is not None or options["baggage"] or options["older_than"] is not None
    if bool(selects) + options["history"] + bool(check) != 1 or (key and not check):
        raise click.UsageError("Give --task, --baggage or --older-than; or --list; or --check, with or without --key.")
    if check and key:
        say_json(open_receipt(check.read(), key))
    else:
        _erase(check=check.read() if check else None, **options)
