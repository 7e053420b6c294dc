"""What subcommands share: their options, and an open ledger."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.inputs import parse_pairs
from ledger.values import MaskingRules

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
note_file = click.File(encoding="utf-8", errors="replace")
"""A checkpoint or a receipt."""


def ledger_url() -> str | None:
    url: str | None = click.get_current_context().find_root().params["url"]
    return url


async def open_ledger(*, create: bool = False, url: str | None = None) -> Ledger:
    """Open the ledger that the global options name. Its reads give mask tokens, never originals."""
    options = click.get_current_context().find_root().params
    masking = MaskingRules(parse_pairs(options["mask"], "--mask"), options["mask_field"])
    return await Ledger.open(url or options["url"], masking=masking, reveal=False, create=create)


def with_ledger(
    *, create: bool = False
) -> Callable[[Callable[..., Coroutine[Any, Any, int | None]]], Callable[..., None]]:
    """Run an async subcommand with the open ledger as its first argument. It may return an exit status."""

    def decorate(body: Callable[..., Coroutine[Any, Any, int | None]]) -> Callable[..., None]:
        async def run(options: dict[str, Any]) -> int | None:
            async with aclosing(await open_ledger(create=create)) as led:
                return await body(led, **options)

        @functools.wraps(body)
        def command(**options: Any) -> None:
            click.get_current_context().exit(asyncio.run(run(options)) or 0)

        return command

    return decorate
