"""Running a command so that its output is both shown and kept."""

import os
import selectors
import signal
import subprocess
import sys
import termios
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

KEPT = 8 * 2**20
"""Bytes that are kept of each end of a stream."""
_POLL = 0.05
_LAST_READS = 64


class _Output:
    """Keeps the command's stdout or stderr, and copies it to `echo`.

    If `echo` is a terminal, the command gets a pseudo-terminal, so that it behaves as it would unrecorded.
    """

    def __init__(self, echo: BinaryIO | None) -> None:
        self._echo, self._head, self._tail, self._size = echo, bytearray(), bytearray(), 0
        self._is_terminal = echo is not None and echo.isatty()
        ours, theirs = os.openpty() if self._is_terminal else os.pipe()
        self.ours, self.theirs = os.fdopen(ours, "rb", buffering=0), os.fdopen(theirs, "wb", buffering=0)
        if self._is_terminal:
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST  # The real terminal turns LF into CRLF.
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            self.resize()

    def resize(self) -> None:
        if self._is_terminal and self._echo and not self.ours.closed:
            termios.tcsetwinsize(self.ours, termios.tcgetwinsize(self._echo))

    def pass_on(self) -> bool:
        """Keep and echo what can be read. Return False at the end of the stream, or if nobody reads the echo."""
        try:
            data = self.ours.read(2**16)
            self._keep(data)
            if self._echo:
                self._echo.write(data)
                self._echo.flush()
        except OSError:
            return False
        return bool(data)

    def _keep(self, data: bytes) -> None:
        room = KEPT - len(self._head)
        self._size += len(data)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-KEPT]

    def text(self) -> str:
        head, tail = bytes(self._head), bytes(self._tail)
        if self._size > len(head) + len(tail):
            # Cut at spaces, or half of a key could be kept that masking no longer recognises.
            head, tail = head[: max(map(head.rfind, b" \n")) + 1], b"".join(tail.split(maxsplit=1)[1:])
            head += b"\n[%d bytes left out]\n" % (self._size - len(head) - len(tail))
        return (head + tail).decode("utf-8", "backslashreplace")


def _has_terminal() -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


@contextmanager
def _passing_signals(process: "subprocess.Popen[bytes]", streams: Sequence[_Output]) -> Iterator[None]:
    """Pass signals on to the command, so that they end it and not the recording."""

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGWINCH:
            for stream in streams:
                stream.resize()
        elif number in (signal.SIGINT, signal.SIGQUIT) and _has_terminal():
            return  # The terminal sent it to the command too.
        process.send_signal(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH):
                restore.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def run_process(command: Sequence[str], directory: str | None, *, echo: bool) -> tuple[int, str, str]:
    """Return the exit status, negative for a signal, and the two outputs. Raises `OSError` if it cannot start."""
    streams = [_Output(target.buffer if echo else None) for target in (sys.stdout, sys.stderr)]
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for stream in streams:
            selector.register(stack.enter_context(stream.ours), selectors.EVENT_READ, stream)
        with streams[0].theirs as out, streams[1].theirs as errors:
            process = subprocess.Popen(command, cwd=directory, stdout=out, stderr=errors)
        stack.enter_context(_passing_signals(process, streams))
        # A server that the command left running may hold the streams open for ever.
        last_reads = _LAST_READS
        while selector.get_map() and last_reads > 0:
            has_ended = process.poll() is not None
            ready = selector.select(_POLL)
            if has_ended:
                last_reads = last_reads - 1 if ready else 0
            for key, _ in ready:
                if not key.data.pass_on():
                    selector.unregister(key.fileobj)
                    key.data.ours.close()
        status = process.wait()
    return status, streams[0].text(), streams[1].text()
