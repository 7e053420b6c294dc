"""Subcommands for questions that wait for a person, and calls of unknown outcome."""

import click
from msgspec import DecodeError, json

from ledger.api.ledger import Ledger
from ledger.cli.output import local_time, say, say_json, say_table
from ledger.cli.support import json_option, with_ledger
from ledger.errors import InvalidInputError
from ledger.tasks.questions import arguments_of_calls
from ledger.values.display import one_line


@click.command("waiting")
@json_option
@with_ledger()
async def waiting_command(led: Ledger, as_json: bool) -> None:
    """List the open questions and the calls of unknown outcome, oldest first."""
    calls = await led.waiting()
    if as_json:
        say_json(calls)
    elif not calls:
        say("Nothing is waiting.")
    else:
        arguments = await arguments_of_calls(led.storage, [call.id for call in calls])
        rows = (
            (
                call.reference,
                call.task_id,
                call.name,
                "an answer" if call.status == "waiting" else "its outcome",
                local_time(call.started_at),
                one_line(given) if given else "",
            )
            for call, given in zip(calls, arguments, strict=True)
        )
        say_table(("NODE", "TASK", "NAME", "NEEDS", "STARTED", "ARGUMENTS"), rows)


@click.command("answer", context_settings={"ignore_unknown_options": True})  # VALUE may be a negative number.
@click.argument("node")
@click.argument("value")
@click.option("--by", metavar="NAME", help="Who answers. [default: your user name]")
@click.option("--fork", is_flag=True, help="Give another answer, on a new branch.")
@click.option("--parse", is_flag=True, help="Read VALUE as JSON, for a skill with no return annotation.")
@json_option
@with_ledger()
async def answer_command(
    led: Ledger, node: str, value: str, by: str | None, fork: bool, parse: bool, as_json: bool
) -> None:
    """Answer a question, or give the result of a call that did happen. NODE is a UUID or TASK:ID."""
    if value.startswith("--"):
        raise click.UsageError(f"No such option: {value}. To give it as the answer, quote it as JSON with --parse.")
    try:
        given = json.decode(value.encode(errors="replace")) if parse else value
    except (DecodeError, RecursionError) as error:
        raise InvalidInputError(f"with --parse, VALUE must be JSON: {error}") from error
    answered = await led.answer(node, given, by=by, fork=fork)
    if as_json:
        say_json(answered)
    else:
        say(f"{answered.task_id}:{answered.node_id} has the result {one_line(answered.result)}. Now resume the run.")
