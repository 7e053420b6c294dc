import click

from ledger.api.ledger import Ledger
from ledger.cli.commands.restore import print_restore
from ledger.cli.output import say, say_json, say_table
from ledger.cli.support import json_option, with_ledger
from ledger.tasks.models import ResumeInfo
from ledger.values.display import one_line


@click.command("resume")
@click.argument("task")
@click.option("--at", metavar="ID", help="A node other than the current one. Nothing is moved.")
@click.option("--into", metavar="DIR", help="Also restore the node's files into this directory.")
@json_option
@with_ledger()
async def command(led: Ledger, task: str, at: str | None, into: str | None, as_json: bool) -> int:
    """Show what is needed to carry on from a node. --json has every value in full."""
    trace = await led.find_trace(task)
    info = await trace.get_resume_info(at)
    report = None if into is None else await trace.restore(info["current_node"], into)
    if as_json:
        say_json({**info, "restored": report} if report else info)
    else:
        _print_info(info)
        if report:
            say()
            print_restore(report, trace.task_id)
    return int(bool(report and report.blocked))


def _print_info(info: ResumeInfo) -> None:
    history = info["action_history"]
    say(f"{one_line(info['task_id'])} at {info['current_node']}: {len(history)} actions from the root\n")
    say_table(
        ("ACTION", "NAME", "ARGUMENTS", "RESULT"),
        (
            (a.action_id, a.tool_name, one_line(a.arguments), "" if a.result is None else one_line(a.result))
            for a in history
        ),
    )
    for heading, value in (("State", info["state_snapshot"]), ("Thinking", info["thinking"])):
        if value is not None:
            say(f"\n{heading}: {one_line(value, 400)}")
    for tool in info["pending_tools"]:
        call = " ".join(one_line(part) for part in (tool.tool_name, tool.arguments, tool.tool_call_id))
        say(f"\nPending, outcome unknown: {call}")
    if info["overlapped"]:
        say("\nOther calls were running at this node, so its files may include part of their work.")
