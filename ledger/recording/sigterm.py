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
        _run_aside(_flush, _PAUSE)
        return
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not flushes:
        _end()
    # The interrupted code may hold a lock that the flush needs, so after a pause that code is allowed to go on.
    _run_aside(_flush_and_end, _PAUSE)


def _run_aside(work: Callable[[], None], seconds: float) -> None:
    """Run `work` on a new thread, and wait for at most so long."""
    with suppress(RuntimeError):  # The interpreter is exiting, and so is flushing already.
        (thread := threading.Thread(target=work, name="nodeledger-sigterm", daemon=False)).start()
        thread.join(seconds)


def _flush() -> None:
    for flush in flushes:
        flush()


def _flush_and_end() -> None:
    _run_aside(_flush, DEADLINE)
    _end()


def _end() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process is not ended by a signal that it does not handle.
