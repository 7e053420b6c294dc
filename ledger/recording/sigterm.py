"""Writing queued work when the process is told to stop, as a container is."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

DEADLINE = 20.0
"""Seconds after which the process ends, whatever is left. Kubernetes waits for 30."""
_PAUSE = 3.0

flushes: list[Callable[[], None]] = []
"""One for each queue that this process has used."""
os.register_at_fork(after_in_child=flushes.clear)


def watch_for_sigterm() -> None:
    """Handle SIGTERM, unless the program does. One that ends by itself is flushed at exit."""
    with suppress(ValueError):  # Only the main thread may set a handler.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(*_: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        # The program's handler passed the signal on to the one it replaced. When to end is still its decision.
        _in_thread(_flush).join(_PAUSE)
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not flushes:
        _end()
    # The interrupted code may hold a lock that the flush needs. So that runs elsewhere, and the code may go on at last.
    _in_thread(_flush_and_end).join(_PAUSE)


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="nodeledger-sigterm", daemon=False)
    thread.start()
    return thread


def _flush() -> None:
    for flush in flushes:
        flush()


def _flush_and_end() -> None:
    try:
        _in_thread(_flush).join(DEADLINE)
    finally:
        _end()


def _end() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process is not ended by a signal that it does not handle.
