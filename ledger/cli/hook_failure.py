"""How `nodeledger hook` fails: with a warning and exit status 0, because Claude Code takes 2 as an order to block."""

import sys

from ledger.cli.output import say_json, warn


def report_hook_failure(problem: object, *, to_agent: bool = True) -> None:
    """Warn, and with `to_agent` tell Claude Code in JSON too, because it hides standard error after exit status 0."""
    message = f"nodeledger hook did not record this event: {problem}"
    warn(message)
    if to_agent and not sys.stdin.isatty():
        say_json({"systemMessage": message})
