import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_bytes, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.formats import EXPORT_FORMATS
from ledger.formats.exporting import export_text


@click.command("export")
@click.argument("task")
@click.option("-f", "--format", required=True, type=click.Choice([*EXPORT_FORMATS, "dot"], case_sensitive=False))
@click.option("-o", "--output", metavar="OUT", default="-", help="A file, or a folder for akg. [default: print it]")
@click.option("--at", metavar="ID", help="The node to end at, in place of the current one.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, format: str, output: str, at: str | None, as_json: bool) -> None:
    """Write a task in another tool's format. Masked text stays masked."""
    format = "graphviz" if format == "dot" else format
    if output == "-":
        async for part in export_text(led.storage, task, format, at):
            say_bytes(part.encode())
        return
    await led.export_to(task, format, output, at=at)
    say_json({"format": format, "output": output}) if as_json else say(f"Wrote {output}")
