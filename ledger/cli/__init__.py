"""The `nodeledger` command. Each module in `commands` is one subcommand, imported only when it is used."""

import logging
import os
import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from ledger.cli import commands
from ledger.errors import IntegrityError, LedgerError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in pkgutil.iter_modules(commands.__path__):
            if module.name.rstrip("_") == cmd_name:
                command: click.Command = import_module(f"{commands.__name__}.{module.name}").command
                return command
        return None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (LedgerError, OSError) as error:
            from ledger.cli.output import warn

            warn(f"error: {error}")
            ctx.exit(1 if isinstance(error, IntegrityError) else 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--ledger", "url", metavar="URL", help="A directory or postgresql:// URL. [env: NODELEDGER_URL; default: .ledger]"
)
@click.option(
    "--mask", multiple=True, metavar="NAME=REGEX", help="Also mask what matches, in what is written or sought."
)
@click.option("--mask-field", multiple=True, metavar="NAME", help="Also mask the values under this key.")
@click.version_option(package_name="nodeledger")
def cli(url: str | None, mask: tuple[str, ...], mask_field: tuple[str, ...]) -> None:
    """A signed ledger of what AI agents did. Start with `nodeledger demo`.

    Exit status: 0 for success, 1 for a failed check or a conflict, 2 for bad usage or input.
    """


def main() -> None:
    level = (os.environ.get("NODELEDGER_LOG") or "WARNING").upper()
    if level not in logging.getLevelNamesMapping():
        print(f"error: NODELEDGER_LOG is debug, info, warning or error, not {level!r}", file=sys.stderr)
        sys.exit(2)
    logging.basicConfig(format="%(message)s", level=level)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    cli(prog_name="nodeledger")
