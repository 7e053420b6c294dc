"""The subcommand for a ledger's own masking rules."""

import asyncio
from contextlib import aclosing

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json, say_table
from ledger.cli.support import json_option, ledger_url, open_ledger, run_async, with_ledger
from ledger.inputs import parse_pairs
from ledger.values import MaskingRules


async def _list(led: Ledger, as_json: bool) -> None:
    rules = await led.masking_rules()
    if as_json:
        say_json([{"name": rule.name, "kind": rule.kind} for rule in rules])
    elif rules:
        say_table(("NAME", "KIND"), ((rule.name, rule.kind) for rule in rules))
    else:
        say("Only the built-in rules apply.")


@click.group("masking", invoke_without_command=True)
@json_option
def masking_command(as_json: bool) -> None:
    """List, add or remove the masking rules that every writer of this ledger applies."""

    async def show() -> None:
        async with open_ledger() as led:
            await _list(led, as_json)

    if click.get_current_context().invoked_subcommand is None:
        run_async(show)()


@masking_command.command("add")
@click.option("--pattern", multiple=True, metavar="NAME=REGEX", help="Mask what matches.")
@click.option("--field", multiple=True, metavar="NAME", help="Mask the values under this key.")
@json_option
@run_async
async def add_rules(pattern: tuple[str, ...], field: tuple[str, ...], as_json: bool) -> None:
    """Add rules, for what is written from now on. A pattern replaces one of the same name."""
    if not pattern and not field:
        raise click.UsageError("Give --pattern or --field.")
    rules = MaskingRules(parse_pairs(pattern, "--pattern"), field)
    async with aclosing(await Ledger.open(ledger_url(), masking=rules, reveal=False)) as led:
        await asyncio.to_thread(led.storage.rules.tell)
        await _list(led, as_json)


@masking_command.command("remove")
@click.argument("name")
@json_option
@with_ledger()
async def remove_rule(led: Ledger, name: str, as_json: bool) -> None:
    """Remove a rule. What it has masked stays masked."""
    await led.remove_masking_rule(name)
    await _list(led, as_json)
