import click

from ledger.api.ledger import Ledger
from ledger.cli.output import say, say_bytes, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.files.comparing import changed_files, diff_sections
from ledger.values.display import one_line


@click.command("diff")
@click.argument("task")
@click.argument("a")
@click.argument("b")
@click.option("--names", is_flag=True, help="Only list the files that differ.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, a: str, b: str, names: bool, as_json: bool) -> None:
    """Print the patch from node A's files to node B's, for `git apply`. Credentials stay masked."""
    trace = await led.find_trace(task)
    if as_json:
        files = await changed_files(trace.task, a, b)
        say_json({"files": files} if names else {"files": files, "patch": await trace.diff_nodes(a, b)})
    elif names:
        for item in await changed_files(trace.task, a, b):
            paths = " -> ".join(one_line(item[key], 1024) for key in ("old_path", "path") if key in item)
            say(f"{item['change']:9}{paths}")
    else:
        async for section in diff_sections(trace.task, a, b):
            say_bytes(section.encode())
