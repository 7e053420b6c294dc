"""What subcommands share: their options, and an open ledger."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any

import click

from ledger.api.ledger import Ledger
from ledger.inputs import parse_pairs
from ledger.values import MaskingRules

AsyncCommand = Callable[..., Coroutine[Any, Any, int | None]]
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
note_file = click.File(encoding="utf-8", errors="replace")
"""The type of an option that names a signed note: a checkpoint or an erasure receipt."""


def ledger_url() -> str | None:
    url: str | None = click.get_current_context().find_root().params["url"]
    return url


@asynccontextmanager
async def open_ledger(*, create: bool = False, url: str | None = None) -> AsyncIterator[Ledger]:
    """Open the ledger that the global options name. Its reads give mask tokens, never originals."""
    options = click.get_current_context().find_root().params
    masking = MaskingRules(parse_pairs(options["mask"], "--mask"), options["mask_field"])
    async with aclosing(await Ledger.open(url or options["url"], masking=masking, reveal=False, create=create)) as led:
        yield led


def run_async(body: AsyncCommand) -> Callable[..., None]:
    """Let click call an async subcommand, which may return an exit status."""

    @functools.wraps(body)
    def command(**options: Any) -> None:
        click.get_current_context().exit(asyncio.run(body(**options)) or 0)

    return command


def with_ledger(*, create: bool = False) -> Callable[[AsyncCommand], Callable[..., None]]:
    """Like `run_async`, and pass the open ledger as the subcommand's first argument."""

    def decorate(body: AsyncCommand) -> Callable[..., None]:
        @functools.wraps(body)
        async def command(**options: Any) -> int | None:
            async with open_ledger(create=create) as led:
                return await body(led, **options)

        return run_async(command)

    return decorate
