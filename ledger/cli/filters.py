"""The options that choose nodes, which `search`, `stats` and `export` share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ledger.inputs import parse_pairs
from ledger.log.events import KINDS, STATUSES

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--task", help="A task's id, or a unique prefix of it."),
    click.option("--name", help="The name of the tool, skill or step."),
    click.option("--kind", type=click.Choice(KINDS)),
    click.option("--agent"),
    click.option("--status", type=click.Choice(STATUSES)),
    click.option("--failed", is_flag=True, default=None, help="Any failure: failed, timeout or conflict."),
    click.option("--model", help="The model that was asked for, or one that answered."),
    click.option("--prompt", metavar="HASH", help="The start of the prompt's hash, or its whole text."),
    click.option("--version", help="The skill's declared version."),
    click.option("--score", metavar="TEST", help="Such as helpful, helpful=1 or 'helpful<0.5'."),
    click.option("--min-duration-ms", type=float, metavar="MS"),
    click.option("--max-duration-ms", type=float, metavar="MS"),
    click.option("--fingerprint", metavar="HEX", help="Of the input or the output."),
    click.option("--since", metavar="TIME", help="Such as 2026-03-01, 2026-03-01T12:00Z or 2h."),
    click.option("--until", metavar="TIME"),
    click.option(
        "--baggage",
        multiple=True,
        metavar="K=V",
        callback=lambda context, option, items: parse_pairs(items, "--baggage") or None,
        help="Of the node or its task. K may be a dotted path into JSON.",
    ),
)


def filter_options(command: Command) -> Command:
    """Add an option for each of `Filters`, under its name."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
