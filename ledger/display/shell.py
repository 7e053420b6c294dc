"""An interactive prompt on one task."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial

import anyio.to_thread
from prompt_toolkit import PromptSession
from rich.text import Text

from ledger.display.command import trace_command_async
from ledger.display.completion import TraceCompleter
from ledger.display.phrases import clip
from ledger.display.request import COMMAND_NAMES, FORMS
from ledger.display.terminal import show, terminal_width
from ledger.errors import IntegrityError, InvalidInputError, LedgerError
from ledger.tasks.trace import TreeTrace
from ledger.values.display import one_line, printable

_COMMANDS = {"/help": "list the commands", "/quit": "leave; so does Ctrl-D"}
_HELP = {
    "/trace [ID] [-n DEPTH]": "the tree around a node, by default the current one; /t for short",
    **{f"/trace {usage}": meaning for usage, meaning in FORMS.values()},
    **_COMMANDS,
}


async def run_shell(trace: TreeTrace) -> LedgerError | None:
    """Run lines until the input ends. If they came from a pipe, return the most serious error among them."""
    interactive = sys.stdin.isatty()
    read = _prompt(trace) if interactive else _read_piped
    failure: LedgerError | None = None
    if interactive:
        await _run_line(trace, COMMAND_NAMES[0])
        show(Text("Tab completes, /help lists the commands, and Ctrl-D leaves.\n", "dim"))
    while True:
        try:
            line = (await read()).strip()
            if line.removeprefix("/") in ("quit", "exit", "q"):
                return failure
            if line:
                await _run_line(trace, line)
        except EOFError:
            return failure
        except KeyboardInterrupt:
            continue
        except LedgerError as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            if not interactive and not isinstance(failure, IntegrityError):
                failure = error


async def _run_line(trace: TreeTrace, line: str) -> None:
    name = line.split()[0]
    if name in COMMAND_NAMES:
        show(await trace_command_async(trace, line, width=terminal_width()) + "\n")
    elif name in ("/help", "help", "?"):
        width = max(map(len, _HELP)) + 2
        show(Text().join(Text.assemble((usage.ljust(width), "bold"), f"{does}\n") for usage, does in _HELP.items()))
    else:
        raise InvalidInputError(f"there is no command {name!r}; /help lists them")


def _prompt(trace: TreeTrace) -> Callable[[], Awaitable[str]]:
    session: PromptSession[str] = PromptSession(completer=TraceCompleter(trace, _COMMANDS))
    return partial(session.prompt_async, f"{clip(one_line(trace.task_id), 30)}> ")


async def _read_piped() -> str:
    if line := await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True):
        return line.removeprefix("\ufeff")
    raise EOFError
