from collections.abc import Sequence

import click
from rich.cells import cell_len, set_cell_size

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.files.authors import BlameLine, FileVersion
from ledger.values.display import one_line


@click.command("blame")
@click.argument("task")
@click.argument("file")
@click.option("--at", metavar="ID", help="A node other than the current one.")
@click.option("--history", is_flag=True, help="List the nodes that changed the file instead.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, file: str, at: str | None, history: bool, as_json: bool) -> None:
    """Show the node that introduced each line of a file."""
    trace = await led.find_trace(task)
    node = at or await trace.get_current_node()
    items: Sequence[BlameLine | FileVersion]
    if history:
        items = versions = await trace.file_history(node, file)
        texts = [f"{version.change:9}{one_line(version.path, 1024)}" for version in versions]
    else:
        items = lines = await trace.blame_file(node, file)
        texts = [f"{line.line:{len(str(len(lines)))}}  {line.text}" for line in lines]
    if as_json:
        say_json(items)
        return
    authors = {item.node_id: _author(item) for item in items}
    width = max(map(cell_len, authors.values()), default=0)
    for label, text in zip([item.node_id for item in items], texts, strict=True):
        say(f"{set_cell_size(authors[label], width)}  {text}")
    if any(item.overlapped for item in items):
        say("\n* Other calls were running at this node, so one of them may have made the change.")


def _author(item: BlameLine | FileVersion) -> str:
    parts = (item.node_id + "*" * item.overlapped, item.action, item.agent, item.model)
    return " ".join(one_line(part, 32) for part in parts if part)
