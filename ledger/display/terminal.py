"""Asking and printing on the process's own terminal, or on the pipes that stand in for it."""

import shutil
import sys

import anyio.to_thread
from rich.text import Text

from ledger.display.phrases import DEFAULT_WIDTH


def terminal_width() -> int:
    return shutil.get_terminal_size((DEFAULT_WIDTH, 0)).columns


def show(text: Text) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(text, soft_wrap=True)
    else:
        print(text.plain, flush=True)


def ask_user(question: str) -> str | None:
    """Return the next line of input, or None at its end. Standard output is left to the command's result."""
    print(question, file=sys.stderr, flush=True)
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n") or None
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("answer> ", output=create_output(always_prefer_tty=True))
    try:
        # The prompt gets its own thread, because the caller may be inside a running event loop.
        return session.prompt(in_thread=True)
    except EOFError:
        return None


async def ask_user_async(question: str) -> str | None:
    return await anyio.to_thread.run_sync(ask_user, question, abandon_on_cancel=True)
