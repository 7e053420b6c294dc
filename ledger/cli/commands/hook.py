import asyncio
import os
import re
import shlex
import sys
from contextlib import aclosing

import click

from ledger.cli.output import say_json, warn
from ledger.cli.support import ledger_url, open_ledger
from ledger.errors import InvalidInputError
from ledger.log.locations import resolve_url


def _report(problem: object, *, to_agent: bool) -> None:
    """Claude Code takes exit status 2 as an order to block, and hides standard error when the status is 0."""
    message = f"nodeledger hook did not record this event: {problem}"
    warn(message)
    if to_agent:
        say_json({"systemMessage": message})


class _NeverBlocking(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _report(error.format_message(), to_agent=not sys.stdin.isatty())
            ctx.exit(0)


@click.command("hook", cls=_NeverBlocking)
@click.option("--task", help="Record to this task. [default: the session's id]")
@click.option("--workspace", metavar="DIR", help="The directory whose files are recorded. [default: the project's]")
@click.option("--no-files", is_flag=True, help="Record the calls and no files.")
@click.option("--settings", is_flag=True, help="Print the hooks to put in .claude/settings.json, and record nothing.")
def command(task: str | None, workspace: str | None, no_files: bool, settings: bool) -> None:
    """Record one Claude Code hook event, read as JSON from standard input. The exit status is always 0."""
    from ledger.integrations.programs.claude_code import hook_settings, parse_hook, project_directory, record_hook

    if settings:
        root = click.get_current_context().find_root().params
        if re.search(r"://[^/]*:[^/]*@|[?&]password=", root["url"] or ""):
            raise InvalidInputError("settings files get shared, and this URL has a password: put it in NODELEDGER_URL")
        shared = [("--ledger", root["url"]), *(("--mask", rule) for rule in root["mask"])]
        shared += [("--mask-field", field) for field in root["mask_field"]]
        before, after = (
            [str(word) for pair in options if pair[1] for word in pair]
            for options in (shared, [("--task", task), ("--workspace", workspace)])
        )
        return say_json(hook_settings(shlex.join(["nodeledger", *before, "hook", *after, *["--no-files"] * no_files])))

    async def record() -> None:
        # Hooks run wherever the agent has moved to, and the record must not follow.
        project, url = project_directory(payload), resolve_url(ledger_url())
        url = url if "://" in url else os.path.join(project, os.path.expanduser(url))
        async with aclosing(await open_ledger(create=True, url=url)) as led:
            directory = workspace and os.path.join(project, os.path.expanduser(workspace))
            await record_hook(led, payload, task_id=task, workspace=directory, files=not no_files)

    try:
        if sys.stdin.isatty():
            raise InvalidInputError("it reads a hook's JSON from standard input; --settings shows how to set it up")
        payload = parse_hook(sys.stdin.buffer.read())
    except (InvalidInputError, OSError) as error:
        return _report(error, to_agent=False)
    try:
        return asyncio.run(record())
    except Exception as error:
        return _report(error, to_agent=True)
